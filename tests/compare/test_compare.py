import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from official.compare import divergence, layouts, report
from official.compare.runs import Run
from official.errors import UserError
from official.outputs.timing import Timing
from tests.support import ROOT, processes, run
from tests.support.processes import PYTHON
from tests.support.release import COMMITS
from tests.support.toy import regression, source, toy


def write_run(name, losses, accuracies=(), speed=10.0, weights="a", **settings):
    """A step has 20 examples, and an evaluation follows every second one."""
    folder = Path(name)
    folder.mkdir()
    data = {"train": "t", "eval": "e", "facts": {}}
    config = {"format_version": 2, "model": "toy", "settings": settings, "data": data}
    (folder / "config.json").write_text(json.dumps(config))
    records = [
        {"split": "train", "step": step, "epoch": step / 2, "examples": 20, "loss": loss}
        for step, loss in enumerate(losses, 1)
    ]
    evaluations = [
        {"split": "eval", "step": 2 * n, "epoch": n, "examples": 5, "loss": 1, "accuracy": value}
        for n, value in enumerate(accuracies, 1)
    ]
    lines = [json.dumps(record) for record in (*records, *evaluations)]
    (folder / "metrics.jsonl").write_text("\n".join([*lines, "a note", '{"split": "tr']))
    results = {
        "strategy": "one_device",
        "device": "CPU",
        "num_replicas": 1,
        "step": len(losses),
        "train_examples_per_second": speed,
        "weights_sha256": weights,
        "eval": {"loss": 1, "accuracy": accuracies[-1]} if accuracies else None,
    }
    (folder / "results.json").write_text(json.dumps(results))
    return Run.read(folder)


def rows_of(text):
    return [re.split(r"\s{3,}", line.strip()) for line in text.splitlines()]


def test_settings_results_speed_and_the_time_to_one_quality():
    slow = write_run("slow", [1] * 6, [0.5, 0.8, 0.7], speed=10, seed=0, batch_size=20)
    fast = write_run("fast", [1] * 6, [0.8, 0.85, 0.9], speed=40, seed=1, batch_size=20, new=3)
    metric = report.choose_metric([slow, fast], None)
    rows = rows_of(report.describe([slow, fast], metric))
    assert rows[1:4] == [["Settings that differ"], ["--seed", "0", "1"], ["Results"]]
    assert ["accuracy", "0.7000", "0.9000"] in rows
    assert ["over the first", "1.00", "4.00"] in rows
    start = rows.index(["To reach accuracy 0.8000"])
    assert rows[start + 1 : start + 3] == [
        ["step", "4", "2"],
        ["seconds of training", "8.0", "1.0"],
    ]
    with pytest.raises(UserError, match="all runs have only: loss, accuracy"):
        report.choose_metric([slow, fast], "dice")


def test_a_metric_whose_name_ends_in_loss_is_better_when_lower():
    write_run("a", [1] * 4, [0.5, 0.2])
    path = Path("a/metrics.jsonl")
    path.write_text(path.read_text().replace("accuracy", "box_loss"))
    assert "To reach box_loss 0.2000" in report.describe([Run.read(path.parent)], "box_loss")


@pytest.mark.parametrize(
    ("losses", "weights", "words"),
    [
        (
            [3, 2, 1],
            "a",
            "is the same at every logged step, up to 3; its last weights are the same",
        ),
        ([3, 2, 1], "b", "is the same at every logged step, up to 3; its last weights differ"),
        ([3, 2], "b", "is the same at every logged step, up to 2$"),
        (
            [3, 2.0000001, 1],
            "b",
            "is the same up to step 1, and differs from step 2 on, but only by",
        ),
        (
            [3, 2.0000001, 1.5],
            "b",
            ".* by rounding from step 2 on; it parts at step 3: train loss 1.5",
        ),
        ([4, 2, 1], "b", "parts at step 1: train loss 4 against 3"),
    ],
)
def test_where_runs_part(losses, weights, words):
    first, other = write_run("first", [3, 2, 1]), write_run("other", losses, weights=weights)
    assert re.match(words, divergence.describe(first, other))


def test_real_runs_agree_across_a_resume_and_part_where_a_setting_changed():
    """A stop cuts a record in two, which must not be taken for a difference."""
    task = toy(regression, source(x=np.arange(32)), source(x=[1, 2]))
    flags = "-lr 0.1 --log_every_steps 2 --model_dir"
    run(task, flags, "whole")
    for name, change in (("resumed", ""), ("changed", "-lr 0.2")):
        run(task, flags, name, "--max_train_steps 3")
        run(task, "--model_dir", name, change)
    whole, resumed, changed = (Run.read(Path(name)) for name in ("whole", "resumed", "changed"))
    assert divergence.describe(whole, resumed).endswith(
        "up to 8; its last weights are the same, bit for bit"
    )
    assert divergence.describe(whole, changed).startswith(
        "is the same up to step 2, and parts at step 6"
    )


def test_the_command_takes_stored_and_unfinished_runs_and_names_as_text():
    write_run("$\\bad{$\x1b[2J", [3, 2, 1], [0.5])
    Path("$\\bad{$\x1b[2J/results.json").unlink()
    stored = [ROOT / "tests/released" / version / "mnist/run" for version in COMMITS]
    done = processes.finish(
        PYTHON, "-m official.compare --output_dir out", *stored, "$\\bad{$\x1b[2J"
    )
    assert done.status == 0, done.output
    assert "\x1b" not in done.output and "unfinished" in done.output
    assert ["model", *["mnist"] * len(stored), "toy"] in rows_of(done.output)
    assert len(Image.open("out/curves.png").getcolors(1 << 16)) > 100

    done = processes.finish(PYTHON, "-m official.compare out")
    assert (done.status, done.output.count("\n")) == (
        2,
        1,
    ) and "out has no config.json" in done.output


def test_a_layouts_row():
    one = Timing("GPU", 1, 64, 3.0, examples_per_second=100, input_part=0, all_reduce_part=0)
    four = Timing("GPU", 4, 64, 5.0, examples_per_second=300, input_part=0.05, all_reduce_part=0.2)
    assert layouts._cells(four, one) == ["300.0", "3.00", "75%", "75%", "20%", "5%", "5.0 s"]


@pytest.mark.slow
def test_layouts_are_timed_and_leave_nothing_behind():
    flags = (
        "--seconds 0.2 --strategies multi_worker_mirrored --layouts tests.verify.faulty -te 9999"
    )
    done = processes.finish(PYTHON, "-m official.compare", flags)
    assert done.status == 0, done.output
    [row] = [row for row in rows_of(done.output) if row[0] == "multi_worker_mirrored, 2"]
    computing, all_reduce, reading = (int(cell.rstrip("%")) for cell in row[4:7])
    assert all_reduce > 0 and computing + all_reduce + reading == pytest.approx(100, abs=2)
    assert not list(Path().iterdir())
