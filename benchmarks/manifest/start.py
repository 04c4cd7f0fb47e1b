"""Prints how many seconds a ResNet's run takes to get its data: `start.py DATA_DIR MODEL_DIR`.

It works with 0.3.0 too. If MODEL_DIR holds what an earlier call stored, this is a resume.
"""

import gc
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

from official.command import bad_examples, loading
from official.command.job import Job
from official.distribute.team import Team
from official.outputs import config
from official.resnet.settings import ResNetSettings
from official.resnet.task import ResNetTask


def seconds_to_start(data_dir: str, folder: Path) -> float:
    path = folder / "config.json"
    stored = config.read_file(path) if path.exists() else None
    settings = ResNetSettings.create({"data_dir": data_dir})
    unused: Any = None
    team = Team(tf.distribute.get_strategy())
    job = Job(ResNetTask, settings, folder, stored, unused, team, unused, 1)

    # That would read evaluation files for three seconds, however many there are.
    with mock.patch.object(bad_examples, "look_ahead"):
        started = time.perf_counter()
        loaded = loading.load_data(job)
        if hasattr(loading, "store_manifest"):
            loading.store_manifest(job, loaded)
        seconds = time.perf_counter() - started
    config.RunConfig(settings.model, {"data_dir": data_dir}, loaded.identity).write(folder)
    return seconds


if __name__ == "__main__":
    gc.set_threshold(100_000)  # As the command line does.
    print(seconds_to_start(sys.argv[1], Path(sys.argv[2])))
