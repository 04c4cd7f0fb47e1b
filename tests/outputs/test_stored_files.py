"""A stored file that was damaged or edited gives a message with its name and the field."""

import functools
import json
import operator
import re
import shutil
from pathlib import Path

import pytest

from official.errors import UserError
from official.run import checkpoints
from tests.distribute.scenarios import squares
from tests.support import ROOT, run


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        ("mnist", "format_version", "one"),
        ("mnist", "settings", []),
        ("mnist", "settings.batch_size", "6"),
        ("mnist", "settings.batch_size", 0),
        ("mnist", "settings.lr_steps", 3),
        ("mnist", "settings.optimizer", "best"),
        ("mnist", "versions", 3),
        ("mnist", "data.train", 20),
        ("mnist", "data.facts.image_shape", [4, 4]),
        ("resnet", "data.facts.class_names", "cat"),
        ("unet", "data.facts.coding.values", None),
        ("detr", "data.facts.category_ids", {}),
    ],
)
def test_a_wrong_field_in_the_config_is_named(model, field, value):
    shutil.copytree(ROOT / f"tests/released/0.2.0/{model}/run", "run")
    config = json.loads(Path("run/config.json").read_text())
    *parents, key = field.split(".")
    functools.reduce(operator.getitem, parents, config)[key] = value
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=re.escape(f"run/config.json is damaged at {field}:")):
        run(model, "--model_dir run --mode export --export_dir saved")


@pytest.mark.parametrize(
    ("field", "value"), [("step", 1), ("loss_scale", -1), ("position", -1), ("scores", 1)]
)
def test_a_wrong_field_in_a_checkpoint_is_named(field, value):
    run(squares(), "--model_dir run -lr 0.1")
    path = checkpoints.Checkpoints(Path("run")).path(4)
    arrays, progress = checkpoints.decode(path.read_bytes())
    path.write_bytes(checkpoints.encode(arrays, progress | {field: value}))
    with pytest.raises(UserError, match=re.escape(f"{path} is damaged at progress.{field}:")):
        run(squares(), "--model_dir run")


def test_numbers_that_only_0_2_took_do_not_lock_its_runs():
    shutil.copytree(ROOT / "tests/training/stored/format-1", "run")
    config = json.loads(Path("run/config.json").read_text())
    config["settings"] |= {"checkpoint_every_steps": 10**20, "stop_threshold": float("nan")}
    Path("run/config.json").write_text(json.dumps(config))
    assert run(squares(), "--model_dir run")["step"] == 12


def test_a_flag_takes_the_place_of_a_wrong_setting():
    run(squares(), "--model_dir run -lr 0.1 --max_train_steps 1")
    config = json.loads(Path("run/config.json").read_text())
    config["settings"]["learning_rate"] = float("nan")
    Path("run/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="or be given as --learning_rate"):
        run(squares(), "--model_dir run")
    assert run(squares(), "--model_dir run --learning_rate 0.1")["step"] == 4
