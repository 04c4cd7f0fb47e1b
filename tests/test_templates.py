"""A model folder, copied elsewhere under another name, is a model of its own."""

import importlib
import importlib.metadata
import json
import re
import shutil
import textwrap
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from scipy.special import softmax

from official import api
from official.errors import UserError
from official.training.settings import Settings
from tests.support import ROOT, classes_of, processes, run
from tests.support.pages import examples
from tests.support.processes import PYTHON

MODELS = ["mnist", "resnet", "unet", "detr"]
STORED = ROOT / "tests/released/0.2.0"


@pytest.mark.parametrize("model", MODELS)
def test_a_copy_imports_only_its_own_files(model, tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "official" / model, tmp_path / f"my_{model}")
    skeleton = {"__main__.py", "settings.py", "model.py", "data.py", "task.py", "README.md"}
    assert skeleton <= {path.name for path in copy.iterdir()}
    for path in copy.glob("*.py"):
        assert not re.search(rf"(from|import) official\.{model}", path.read_text()), path
    monkeypatch.syspath_prepend(tmp_path)
    main = importlib.import_module(f"my_{model}.__main__")
    [settings] = [v for v in vars(main).values() if isinstance(v, type) and issubclass(v, Settings)]
    assert (settings.__module__, main.load_task().__module__) == (
        f"my_{model}.settings",
        f"my_{model}.task",
    )


@pytest.mark.slow
def test_a_copy_trains_under_the_profiler_on_two_ranks_as_the_original_does_alone(tmp_path):
    processes.require_horovod()
    shutil.copytree(ROOT / "official/mnist", tmp_path / "digits")
    flags = "--deterministic --max_train_steps 3"
    done = processes.finish(PYTHON, "-m digits -ds horovod -ng 2 --profile_steps 2,3", flags)
    assert done.status == 0, done.output
    assert list(tmp_path.glob("runs/*/tensorboard/plugins/profile/*/*.xplane.pb"))
    assert "ALLREDUCE" in next(tmp_path.glob("runs/*/timeline.json")).read_text()
    assert f"Weights {run('mnist', flags)['weights_sha256'][:16]}" in done.output


@pytest.fixture(params=["today", "release"])
def renamed(request, monkeypatch):
    """`renamed(model)` gives the classes of a copy whose `model` is changed, as the manual says."""
    origin = ROOT if request.param == "today" else request.getfixturevalue("release")("0.3.0")

    def copy(model):
        name = f"{request.param}_{model}"
        settings = shutil.copytree(origin / "official" / model, Path(name)) / "settings.py"
        text = settings.read_text()
        settings.write_text(text.replace(f'model = "{model}"', f'model = "my_{model}"'))
        monkeypatch.syspath_prepend(Path.cwd())
        main = importlib.import_module(f"{name}.__main__")
        settings_class = getattr(main, classes_of(model)[0].__name__)
        assert settings_class.model == f"my_{model}"
        return settings_class, main.load_task()

    with mock.patch.dict(keras.saving.get_custom_objects()):
        yield copy


@pytest.mark.slow
def test_a_renamed_resnet_takes_the_weights_of_a_resnet_and_no_others(renamed):
    classes, stored = renamed("resnet"), STORED / "resnet"
    flags = ("--mode eval --data_dir", stored / "data", "--pretrained")
    expected = json.loads((stored / "run/results.json").read_text())
    assert run(classes, *flags, stored / "run")["weights_sha256"] == expected["weights_sha256"]
    with pytest.raises(UserError, match="holds detr, not my_resnet"):
        run(classes, *flags, STORED / "detr/run")
    Path("published").mkdir()
    published = {"model_type": "resnet", "depths": [2, 2, 2, 2], "layer_type": "basic"}
    Path("published/config.json").write_text(json.dumps(published))
    assert classes[0].create({"pretrained": "published"}).resnet_size == 18


@pytest.mark.slow
def test_a_renamed_detr_takes_the_weights_of_a_detr_or_of_a_renamed_resnet(renamed):
    classes, stored = renamed("detr"), STORED / "detr"
    results = run(
        classes, "--mode eval --data_dir", stored / "data", "--pretrained", stored / "run"
    )
    expected = json.loads((stored / "run/results.json").read_text())
    assert results["weights_sha256"] == expected["weights_sha256"]
    config = shutil.copytree(STORED / "resnet/run", Path("backbone")) / "config.json"
    config.write_text(config.read_text().replace('"model": "resnet"', '"model": "my_resnet"'))
    assert classes[0].create({"pretrained": "backbone"}).batch_size == 64  # Not fine-tuning's 2.


@pytest.mark.slow
def test_a_copy_logs_as_the_models_do(tmp_path):
    task = shutil.copytree(ROOT / "official/mnist", tmp_path / "digits") / "task.py"
    speak = "import logging\nlog = logging.getLogger(__name__)\n"
    speak += "log.info('Noted.')\nlog.warning('Mind!')"
    marker = "        return data.load(settings, known)"
    task.write_text(
        task.read_text().replace(marker, textwrap.indent(speak, " " * 8) + "\n" + marker)
    )
    done = processes.finish(PYTHON, "-m digits --num_workers 2 --max_train_steps 0")
    assert done.status == 0, done.output
    assert re.findall(".*(?:Noted|Mind).*", done.output) == ["Noted.", "Warning: Mind!"]


def test_windows_is_told_of_wsl():
    program = "import sys; sys.modules['fcntl'] = None; import official.mnist.__main__"
    Path("on_windows.py").write_text(program)
    done = processes.finish(PYTHON, "on_windows.py")
    assert (done.status, done.output) == (1, "Samestep needs Linux. On Windows, use WSL 2.\n")


@pytest.mark.parametrize("command", [*MODELS, "verify", "compare"])
def test_version(command):
    done = processes.finish(PYTHON, f"-m official.{command} --version")
    assert (done.status, done.output) == (0, f"Samestep {importlib.metadata.version('samestep')}\n")


@pytest.mark.slow
def test_the_manuals_loss_term_is_one_edit_to_a_copy_of_the_unet(monkeypatch):
    """Its value is checked against NumPy, over tiles and over micro-batches of unlike counts."""
    term, _ = examples(ROOT / "docs/own-model.md", "py")
    with (shutil.copytree(ROOT / "official/unet", Path("missing")) / "losses.py").open("a") as file:
        file.write(term)
    monkeypatch.syspath_prepend(Path.cwd())
    with mock.patch.dict(keras.saving.get_custom_objects()):
        main = importlib.import_module("missing.__main__")
        flags = "--use_synthetic_data --crop_size 16 --tile_size 8 --depth 1 --max_train_steps 1"
        scores = run((main.UNetSettings, main.load_task()), flags, "-ng 2 --model_dir run")["eval"]
        model = api.load("run", main.load_task()).model

    data = importlib.import_module("missing.builtin_data").noise(side=16)
    found = list(data.samples(4))
    images, masks = (np.stack([example[name] for example in found]) for name in ("image", "mask"))
    normalized = (images - np.array(data.facts["mean"])) / data.facts["std"]
    background = softmax(model(normalized), axis=-1)[..., 0]
    assert scores["loss_missed"] == pytest.approx(background[masks > 0].mean(), rel=1e-5)
    others = scores["loss_cross_entropy"] + scores["loss_dice"]
    assert scores["loss"] == pytest.approx(others + 0.5 * scores["loss_missed"])
