"""A later command keeps what an earlier one wrote, and deletes nothing that it does not know."""

import errno
import json
import os
from pathlib import Path

import pytest
import tensorflow as tf

from official import files
from official.errors import UserError
from official.run.checkpoints import Checkpoints
from tests.outputs.support import contents, write_inputs, writer
from tests.support import run

PREDICT = "--mode predict --inputs inputs"


@pytest.fixture(autouse=True)
def trained(clean_slate):
    write_inputs()
    run(writer(), "--model_dir run -te 3 -lr 0.5 --max_train_steps 2")


def earlier(name):
    return [path.read_bytes() for path in Path("run/earlier").glob(f"*/{name}")]


def test_an_evaluation_on_other_data_keeps_the_results():
    before = Path("run/results.json").read_bytes()
    run(writer(held_out=[5, 6, 7]), "--model_dir run --mode eval")
    assert json.loads(Path("run/results.json").read_text())["eval"]["examples"] == 3
    assert earlier("results.json") == [before]


def test_a_resume_keeps_the_settings():
    before = Path("run/config.json").read_bytes()
    run(writer(), "--model_dir run -lr 0.25")
    assert json.loads(Path("run/config.json").read_text())["settings"]["learning_rate"] == 0.25
    assert earlier("config.json") == [before]


def test_a_second_prediction_keeps_the_first_unless_it_is_the_same():
    names = ["predictions.json", "predictions/a.txt.grey.png"]
    run(writer(), "--model_dir run", PREDICT)
    run(writer(), "--model_dir run", PREDICT)
    first = [[Path("run", name).read_bytes()] for name in names]
    assert list(map(earlier, names)) == [[], []]
    run(writer(), "--model_dir run")
    run(writer(), "--model_dir run", PREDICT)
    assert list(map(earlier, names)) == first


def test_a_run_that_may_not_be_written_to_is_used_into_another_folder(monkeypatch):
    access = os.access  # Root may write anywhere.
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != "run" and access(path, mode))
    Path("run/.lock").unlink()
    before = contents("run")
    for flags in ("--mode eval", PREDICT):
        with pytest.raises(UserError, match=r"run may not be written to\. Give --output_dir"):
            run(writer(), "--model_dir run", flags)
        run(writer(), "--model_dir run --output_dir out", flags)
    assert contents("run") == before
    assert sorted(os.listdir("out")) == ["predictions", "predictions.json", "results.json"]
    for prediction in json.loads(Path("out/predictions.json").read_text()):
        assert Path(prediction["picture"]).parent.samefile("out/predictions")
        assert Path(prediction["picture"]).is_file()


def test_a_checkpoint_that_may_not_be_read_is_an_error_and_stays(monkeypatch):
    run(writer(), "--model_dir run --max_train_steps 3")
    before, newest, read_bytes = contents("run"), Checkpoints(Path("run")).path(3), files.read_bytes

    def read_unless_newest(path):
        if path == newest:
            raise OSError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "read_bytes", read_unless_newest)
        with pytest.raises(UserError, match=f"{newest} cannot be read: Permission denied"):
            run(writer(), "--model_dir run")
    assert contents("run") == before


def test_damaged_checkpoints_and_other_files_are_not_pruned():
    folder = Path("run/checkpoints")
    others = {"step-00000009.safetensors": b"cut", "step-1.safetensors": b"mine", "notes": b"!"}
    for name, content in others.items():
        (folder / name).write_bytes(content)
    run(writer(), "--model_dir run --keep_checkpoints 1")
    assert set(others.values()) <= set(contents(folder).values())
    assert Checkpoints(Path("run")).steps()[-1] == 6


@pytest.mark.parametrize("name", ["assets/notes.txt", "variables/variables.bak"])
def test_an_export_replaces_nothing_but_an_export(name):
    export = "--model_dir run --mode export --export_dir saved"
    run(writer(), export)
    Path("saved/assets").mkdir(exist_ok=True)
    Path("saved", name).write_text("mine")
    before = contents("saved")
    with pytest.raises(UserError, match=f"such as {name}"):
        run(writer(), export)
    assert contents("saved") == before


def test_a_saved_model_that_is_not_ours_is_kept():
    tf.saved_model.save(tf.Module(), "saved")
    theirs = contents("saved")
    for _ in range(2):
        run(writer(), "--model_dir run --mode export --export_dir saved")
    assert list(map(contents, Path().glob("saved.earlier-*"))) == [theirs]


def test_foreign_lines_in_the_history_stay():
    foreign = b'# my note\n[1]\n{"step": "two"}\n\xff\nwith no end'
    with Path("run/metrics.jsonl").open("ab") as file:
        file.write(foreign)
    assert run(writer(), "--model_dir run")["step"] == 6
    assert foreign in Path("run/metrics.jsonl").read_bytes()
