"""A model's folder that was copied from 0.3.0 works on today's core, unchanged."""

import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

import keras
import pytest

from official.errors import UserError
from tests.released.store import examples_in
from tests.support import classes_of, run

pytestmark = pytest.mark.slow
STORED = Path(__file__).with_name("0.3.0")


@pytest.mark.parametrize("model", ["mnist", "resnet", "unet", "detr"])
def test_it_resumes_its_run_and_starts_and_evaluates_a_new_one(model, release, monkeypatch):
    shutil.copytree(STORED / model, ".", dirs_exist_ok=True)
    shutil.copytree(release("0.3.0") / "official" / model, f"old_{model}")
    monkeypatch.syspath_prepend(Path.cwd())
    with mock.patch.dict(keras.saving.get_custom_objects()):  # The copy registers its own layers.
        main = importlib.import_module(f"old_{model}.__main__")
        classes = getattr(main, classes_of(model)[0].__name__), main.load_task()
        assert classes[1].__module__ == f"old_{model}.task"
        run(classes, "--model_dir run --data_dir data --audit")
        assert examples_in(model, "run") == json.loads(Path("examples.json").read_text())

        trained = run(classes, "--config run --model_dir new --max_train_steps 1")
        assert run(classes, "--mode eval --model_dir new")["eval"] == trained["eval"]

        for mode in ("predict --inputs input.png", "export --export_dir saved"):
            with pytest.raises(UserError, match=r'"Serving" under "Upgrading".*CHANGELOG'):
                run(classes, "--model_dir new --mode", mode)
