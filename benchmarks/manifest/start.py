"""Prints how many seconds a ResNet's run takes to get its data: `start.py DATA_DIR MODEL_DIR`.

It works with 0.3.0 too. If MODEL_DIR holds what an earlier call stored, this is a resume.
"""

import gc
import importlib.util
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

from official.command.job import Job
from official.outputs.config import RunConfig
from official.resnet.settings import ResNetSettings
from official.resnet.task import ResNetTask

IS_RELEASE = importlib.util.find_spec("official.distribute.team") is not None


def _find(today: str, in_release: str) -> Any:
    return pkgutil.resolve_name(f"official.{in_release if IS_RELEASE else today}")


bad_examples = _find("command.data.bad_examples", "command.bad_examples")
config = _find("run.config", "outputs.config")
loading = _find("command.data.loading", "command.loading")
ProcessGroup = _find("distribute.process_group.ProcessGroup", "distribute.team.Team")


def seconds_to_start(data_dir: str, folder: Path) -> float:
    path = folder / "config.json"
    stored = config.read_file(path) if path.exists() else None
    settings = ResNetSettings.create({"data_dir": data_dir})
    unused: Any = None
    process_group = ProcessGroup(tf.distribute.get_strategy())
    job = Job(ResNetTask, settings, folder, stored, unused, process_group, unused, 1)

    # That would read evaluation files for three seconds, however many there are.
    with mock.patch.object(bad_examples, "look_ahead"):
        started = time.perf_counter()
        loaded = loading.load_data(job)
        if not IS_RELEASE:
            loading.store_manifest(job, loaded)
        seconds = time.perf_counter() - started
    write = _find("run.config.write", "outputs.config.RunConfig.write")
    write(RunConfig(settings.model, {"data_dir": data_dir}, loaded.identity), folder)
    return seconds


if __name__ == "__main__":
    gc.set_threshold(100_000)  # As the command line does.
    print(seconds_to_start(sys.argv[1], Path(sys.argv[2])))
