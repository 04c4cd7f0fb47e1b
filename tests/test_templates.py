"""A model folder, copied elsewhere under another name, is a model of its own."""

import importlib
import re
import shutil

import pytest

from official.training.settings import Settings
from tests.support import ROOT, processes, run
from tests.support.processes import PYTHON

MODELS = ["mnist", "resnet", "unet", "detr"]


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


def test_a_copy_trains_under_the_profiler_on_two_ranks_as_the_original_does_alone(tmp_path):
    processes.require_horovod()
    shutil.copytree(ROOT / "official/mnist", tmp_path / "digits")
    flags = "--deterministic --max_train_steps 3"
    done = processes.finish(PYTHON, "-m digits -ds horovod -ng 2 --profile_steps 2,3", flags)
    assert done.status == 0, done.output
    assert list(tmp_path.glob("runs/*/tensorboard/plugins/profile/*/*.xplane.pb"))
    assert "ALLREDUCE" in next(tmp_path.glob("runs/*/timeline.json")).read_text()
    assert f"Weights {run('mnist', flags)['weights_sha256'][:16]}" in done.output
