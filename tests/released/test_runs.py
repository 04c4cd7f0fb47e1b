"""Runs that 0.2.0 stored, and model folders that were copied from it, work with today's code.

Never write the runs in `0.2.0/` anew. Each is `python -m official.MODEL` with the flags in
`flags.txt`, stopped at step 2. `resumed.json` is what that release reached by resuming it.
"""

import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

from official.command import flags
from official.outputs.checkpoints import Checkpoints, decode
from official.training.task import Data
from tests.support import classes_of, records, run

STORED = Path(__file__).with_name("0.2.0")


@pytest.fixture(params=["mnist", "resnet", "unet", "detr"])
def model(request):
    """The model's name. Its stored run is now in `run`, and its data in `data`."""
    shutil.copytree(STORED / request.param, ".", dirs_exist_ok=True)
    return request.param


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_evaluates_alike(results, expected):
    """Another processor may round otherwise."""
    scalars = {name: value for name, value in expected["eval"].items() if isinstance(value, float)}
    assert results["step"] == expected["step"]
    assert results["eval"]["examples"] == expected["eval"]["examples"]
    assert {name: results["eval"][name] for name in scalars} == pytest.approx(scalars, rel=1e-3)


@pytest.mark.slow
def test_a_stored_run_evaluates_alike(model):
    stored = read_json("run/results.json")
    results = run(model, "--mode eval --model_dir run --data_dir data")
    assert results["weights_sha256"] == stored["weights_sha256"]
    assert results.keys() >= stored.keys() - {"format_version"}
    assert_evaluates_alike(results, stored)


@pytest.mark.slow
def test_a_stored_run_resumes(model):
    earlier = records("run", "eval")
    assert_evaluates_alike(run(model, "--model_dir run --data_dir data"), read_json("resumed.json"))
    assert records("run", "eval")[:-1] == earlier


def test_stored_keras_weights_load(model):
    config, (settings_class, task_class) = read_json("run/config.json"), classes_of(model)
    keras.backend.clear_session(free_memory=False)
    settings = settings_class.create({}, config["settings"])
    network = task_class(settings, Data(facts=config["data"]["facts"])).model
    network.load_weights("run/model.weights.h5")
    arrays, _ = decode(Checkpoints(Path("run")).read())
    expected = {name: array for name, array in arrays.items() if name.startswith("model/")}
    np.testing.assert_equal({f"model/{w.path}": w.numpy() for w in network.weights}, expected)


def test_released_flags_keep_their_defaults(model):
    stored, (settings_class, _) = read_json("run/config.json")["settings"], classes_of(model)
    overrides = flags.parse(settings_class, Path("flags.txt").read_text().split())
    overrides |= {name: stored[name] for name in ("data_dir", "model_dir", "max_train_steps")}
    settings = settings_class.create(overrides)
    assert json.loads(json.dumps({name: getattr(settings, name) for name in stored})) == stored


@pytest.mark.slow
def test_a_copied_folder_trains_as_the_model_of_today_does(model, release, monkeypatch):
    shutil.copytree(release / "official" / model, f"old_{model}")
    monkeypatch.syspath_prepend(Path.cwd())
    arguments = (Path("flags.txt").read_text(), "--data_dir data --max_train_steps 2")
    expected = run(model, *arguments, "--always_top5" if model == "resnet" else "")
    with mock.patch.dict(keras.saving.get_custom_objects()):  # The copy registers its own layers.
        main = importlib.import_module(f"old_{model}.__main__")
        classes = getattr(main, classes_of(model)[0].__name__), main.load_task()
        results = run(classes, *arguments)
    assert classes[1].__module__ == f"old_{model}.task"
    assert results["weights_sha256"] == expected["weights_sha256"]
    assert results["eval"].items() <= expected["eval"].items()
