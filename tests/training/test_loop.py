"""Schedules, stopping, checkpoints and resuming, on a model of one weight."""

import collections
import json
import os
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.engine.optimizer import learning_rate
from official.errors import RunError, UserError
from official.run import checkpoints, model_dir
from official.run.checkpoints import Checkpoints
from official.training.task import Data
from tests.distribute.scenarios import TWELVE_STEPS, squares
from tests.support import records, run, snapshot
from tests.support.toy import Scalar, ToySettings, regression, slope, source, toy


def overshooting():
    """w goes 1, 2, 3, ... with each epoch, and the evaluation loss is least at 2."""

    def loss(model, batch):
        return batch["train"] * -model.w + (1 - batch["train"]) * (model.w - 2) ** 2

    return toy(loss, source(train=[1]), source(train=[0]))


@pytest.mark.parametrize(
    ("flags", "start", "rate"),
    [
        ({"lr_schedule": "cosine"}, 5, 0.5),
        ({"lr_schedule": "linear"}, 8, 0.2),
        ({"lr_schedule": "step"}, 4.9, 1),
        ({"lr_schedule": "step"}, 5, 0.1),
        ({"lr_schedule": "step"}, 8, 0.01),
        ({"warmup_epochs": 2}, 0, 0.05),
    ],
)
def test_schedules(flags, start, rate):
    assert learning_rate(
        ToySettings(train_epochs=10, **flags), start, start + 0.1
    ) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("flags", "stock"),
    [
        ("momentum", lambda: keras.optimizers.SGD(0.1, 0.9)),
        ("nesterov", lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True)),
        ("adamw --weight_decay 0.5", lambda: keras.optimizers.AdamW(0.1, 0.5)),
    ],
)
def test_fused_optimizers_take_the_steps_of_those_of_keras(flags, stock):
    classes = toy(regression, source(x=[3]), decays=lambda *_: True)
    run(classes, "-te 4 -lr 0.1 --optimizer", flags)
    w, optimizer = keras.Variable(0.0), stock()
    for _ in range(4):
        optimizer.apply([w - 3], [w])
    assert classes[1].last.model.w.numpy() == pytest.approx(w.numpy(), rel=1e-5)


@pytest.mark.parametrize(("optimizer", "after"), [("sgd", 1.8), ("adamw", 1.8), ("adam", 1.0)])
def test_weight_decay_is_a_penalty_except_for_adamw(optimizer, after):
    classes = toy(slope, source(x=[0, 0]), model=lambda: Scalar(2), decays=lambda *_: True)
    run(classes, "-ng 2 --weight_decay 0.1 --optimizer", optimizer)
    assert classes[1].last.model.w.numpy() == pytest.approx(after, rel=1e-4)


@pytest.mark.parametrize(("stop", "replicas"), [(4, 2), (6, 3), (8, 4)])
def test_a_stop_and_another_layout_change_nothing(stop, replicas):
    whole = run(squares(), TWELVE_STEPS, "--model_dir whole --log_every_steps 1")
    run(squares(), TWELVE_STEPS, "--model_dir parts --log_every_steps 1 --max_train_steps", stop)
    resumed = run(squares(), "--model_dir parts -ng", replicas)
    assert (resumed["step"], resumed["weights_sha256"]) == (12, whole["weights_sha256"])
    assert records("parts", "train") == records("whole", "train")
    assert [record["step"] for record in records("parts", "eval")] == sorted({4, 8, 12, stop})


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-9] + b"x" + b[-8:]]
)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(damage, capsys):
    whole = run(squares(), TWELVE_STEPS, "--model_dir run")
    newest = Checkpoints(Path("run")).path(12)
    newest.write_bytes(damage(newest.read_bytes()))
    assert run(squares(), "--model_dir run")["weights_sha256"] == whole["weights_sha256"]
    assert "Using step 8" in capsys.readouterr().err
    assert [record["step"] for record in records("run", "eval")] == [4, 8, 12]


def test_of_an_error_the_lowest_is_the_best():
    """From 0, steps of a half take the weight to 4, 6 and 7. The evaluation wants 6."""
    task = toy(
        regression,
        source(x=[8] * 4),
        source(x=[6]),
        metrics=lambda model, batch: {"abs_error": tf.reduce_sum(abs(model.w - batch["x"]))},
        monitor="abs_error",
    )
    run(task, "--model_dir run -lr 0.5 -te 3")
    best = run(task, "--model_dir run --mode eval --checkpoint best")
    assert (best["step"], best["eval"]["abs_error"]) == (2, 0)


def test_early_stopping_keeps_the_best_and_prunes_the_rest():
    results = run(overshooting(), "-te 20 --early_stopping_patience 3 --model_dir run")
    assert (results["step"], results["eval"]["loss"]) == (5, 9)
    assert Checkpoints(Path("run")).steps() == [2, 4, 5]
    best = run(overshooting(), "--mode eval --checkpoint best --model_dir run")
    assert (best["step"], best["eval"]["loss"]) == (2, 0)
    assert json.loads(Path("run/results.json").read_text())["step"] == 5


def test_stop_threshold():
    assert run(overshooting(), "-te 20 --stop_threshold 0.5")["step"] == 2


@pytest.mark.parametrize("flags", ["", "--deterministic", "--dtype fp16"])
def test_a_loss_that_is_not_finite_stops_the_run(flags):
    classes = toy(slope, source(x=[1, np.inf]), model=lambda: Scalar(1))
    with pytest.raises(RunError, match="At step 1, the loss term 'toy' is not finite"):
        run(classes, "-ng 2", flags)
    assert classes[1].last.model.w.numpy() == 1


def test_a_gradient_may_be_huge_as_long_as_its_norm_is_finite():
    flags = "--deterministic -bs 4 --micro_batch_size 1 -ng 2"
    for size in (2.0**30, 2.0**50):
        classes = toy(slope, source(x=[size] * 4))
        run(classes, flags)
        assert classes[1].last.model.w.numpy() == -size
    with pytest.raises(RunError, match="the gradient is not finite, or too large"):
        run(toy(slope, source(x=[2.0**65] * 4)), flags)


def test_idle_replicas_get_a_warning(capsys):
    run(squares(), "-ng 3 -bs 2 --max_train_steps 1")
    assert "1 of 3 replicas will be idle" in capsys.readouterr().err


def test_a_resume_refuses_another_seed_other_data_and_newer_formats(monkeypatch):
    run(squares(), "--model_dir run --max_train_steps 1")
    before = snapshot("run")
    with pytest.raises(UserError, match="--seed is 5, but this run was made with 0"):
        run(squares(), "--model_dir run --seed 5")
    with pytest.raises(UserError, match="cannot resume, since its training data has changed"):
        run(toy(regression, source(x=range(15))), "--model_dir run")
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="Upgrade"):
        run(squares(), "--model_dir run")
    assert snapshot("run") == before


def test_a_second_stage_goes_on_at_the_same_example(capsys):
    seen = toy(slope, source(x=2 ** np.arange(10)), metrics=lambda _, b: {"x": b["x"][0]})
    run(seen, "-bs 3 --max_train_steps 2 --model_dir run")
    results = run(seen, "-bs 2 -te 2 -lr 0.5 -ng 2 --model_dir run --log_every_steps 1")
    assert results["step"] == 2 + 2 + 5
    assert sum(sums["x"] for sums in seen[1].sums[:3]) == 2**10 - 1  # Each example once.
    assert "--batch_size changes from 3 to 2" in capsys.readouterr().out


def test_a_run_outlives_the_reader_of_its_output(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", broken)
        assert run(squares(), TWELVE_STEPS)["step"] == 12


def test_two_runs_cannot_write_one_folder():
    with model_dir.locked(Path("run")), pytest.raises(UserError, match="Another run is writing"):
        run(squares(), "--model_dir run")


@pytest.mark.slow
def test_a_full_disk_loses_no_checkpoint():
    Path("disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", "disk"]
    if os.geteuid() or subprocess.run(mount, timeout=30).returncode:
        pytest.skip("a small disk can be mounted by root only")
    try:
        run(squares(), TWELVE_STEPS, "--model_dir disk/run --max_train_steps 5")

        def fill(_):
            with pytest.raises(OSError, match="No space"):
                Path("disk/filler").write_bytes(bytes(1 << 20))
            return {}

        classes = squares()
        classes[1].pictures = fill  # This runs just before the next save.
        with pytest.raises(UserError, match=r"step-00000008\.safetensors: No space left"):
            run(classes, "--model_dir disk/run")
        assert 5 in Checkpoints(Path("disk/run")).steps()
        Path("disk/filler").unlink()
        resumed = run(squares(), "--model_dir disk/run")
        assert resumed["weights_sha256"] == run(squares(), TWELVE_STEPS)["weights_sha256"]
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True, timeout=30)


def test_a_normalizer_may_have_the_shape_of_its_losses():
    """The slope is the sum of the values, 10, over the 4 that are not masked."""
    rows = source(x=[[1, 2, 0], [3, 0, 0], [4, 0, 0]])
    _, task = classes = toy(slope, rows, normalizers=lambda _, batch: {"toy": batch["x"] > 0})
    run(classes)
    assert float(task.last.model.w) == -2.5


def test_facts_and_metrics_may_be_any_kind_of_dict():
    counts = collections.Counter("aab")
    facts = {"counts": counts, "by_letter": collections.defaultdict(list, a=[1])}
    data = Data(source(x=[1]), source(x=[1]), "a toy", facts)
    classes = toy(
        slope,
        train=None,
        load_data=classmethod(lambda cls, settings, known: data),
        summarize=lambda self, metrics, examples, records: {"counts": counts},
    )
    assert run(classes, "--model_dir run")["eval"]["counts"] == {"a": 2, "b": 1}
    stored = json.loads(Path("run/config.json").read_text())["data"]["facts"]
    assert stored == {"counts": {"a": 2, "b": 1}, "by_letter": {"a": [1]}}


@pytest.mark.parametrize("value", [[0.5, 1], {"cat": 0.5}, {3: {"recall": 0.5}}, 7])
def test_a_summary_may_hold_anything_under_the_names_that_our_models_use(value):
    summary = {"per_class": value, "worst_mistakes": value}
    examples = source(x=[1, 2, 3, 4])
    classes = toy(slope, examples, examples, summarize=lambda *_: summary)
    evaluation = run(classes, "--model_dir run")["eval"]
    assert json.dumps({name: evaluation[name] for name in summary}) == json.dumps(summary)
