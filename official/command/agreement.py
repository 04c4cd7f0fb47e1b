"""Checks at the start that all workers are about to do the same thing."""

import json
import platform
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import PIL
import tensorflow as tf

from official.distribute.process_group import ProcessGroup
from official.errors import UserError, agreed
from official.training.settings import Settings
from official.version import version

# Like paths, these may differ from host to host. The data itself is compared.
_PER_HOST = ("task_index", "model_dir", "output_dir", "pretrained", "verbose")
# Raise it when the workers' messages change, so that two checkouts of one version cannot mix.
_PROTOCOL = 9


def versions() -> dict[str, str]:
    return {
        "samestep": version(),
        "python": ".".join(platform.python_version_tuple()[:2]),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": np.__version__,
        "pillow": PIL.__version__,
    }


def changed_versions(before: Mapping[str, str]) -> list[str]:
    now = versions()
    return [
        f"{name} {old} to {now[name]}" for name, old in before.items() if now.get(name, old) != old
    ]


def shared_flags(settings: Settings) -> dict[str, Any]:
    names = [n for n, about in settings.about().items() if not (about.is_path or n in _PER_HOST)]
    return {f"--{name}": getattr(settings, name) for name in names}


def check_versions(process_group: ProcessGroup) -> None:
    own = versions() | {"Samestep's protocol": str(_PROTOCOL)}
    check_same(process_group, own, "Install the same versions everywhere.")


def check_same(process_group: ProcessGroup, local: Mapping[str, Any], advice: str) -> None:
    """Names the first entry in which a worker differs from the chief, on every worker."""
    chief = process_group.value_of(0, dict(local))
    own = json.loads(json.dumps(dict(local)))  # As the chief's has come.
    fault = None
    if differing := [name for name in chief | own if chief.get(name) != own.get(name)]:
        name, index = differing[0], process_group.index
        values = f"worker 0 has {chief.get(name)}, and worker {index} has {own.get(name)}"
        fault = f"The workers differ in {name}: {values}."
    if faults := list(filter(None, process_group.gather(fault))):
        raise agreed(UserError(faults[0], advice=advice))
