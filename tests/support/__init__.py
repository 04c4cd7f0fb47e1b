"""What tests share: ways to run a model, and pretrained weights."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from official.command import cli
from official.errors import UserError
from official.settings import flags
from official.training.pretrained import Pretrained
from official.training.settings import Settings

ROOT = Path(__file__).parents[2]


def require(condition, reason):
    """Skips for want of a tool or a download, but never in CI, which has them all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def classes_of(model):
    main = importlib.import_module(f"official.{model}.__main__")
    [settings] = [v for v in vars(main).values() if isinstance(v, type) and issubclass(v, Settings)]
    return settings, main.load_task()


def words(*parts):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [w for part in parts for w in (part.split() if isinstance(part, str) else [str(part)])]


def run(model, *arguments):
    """Runs a command in this process. `model` is a name, or a settings class and a task class."""
    settings, task = classes_of(model) if isinstance(model, str) else model
    arguments = words(*arguments)
    command = [sys.executable, "-m", f"official.{settings.model}", *arguments]
    return cli.run(settings, lambda: task, flags.parse(settings, arguments), command)


def records(folder, split):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["split"] == split]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def hub_model(name):
    """Returns `name` once its weights are cached. Outside CI, a machine may be unable to."""
    try:
        Pretrained.find(name, "detr", "resnet")
    except UserError as error:
        require(False, str(error))
    return name
