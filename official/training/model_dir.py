"""A run's folder: its name, its lock, and `config.json`, from which a later command goes on."""

import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from official import files
from official.errors import UserError
from official.training.checkpoints import Checkpoints
from official.training.flags import show
from official.training.settings import OnResume, Settings

FORMAT_VERSION = 1
S = TypeVar("S", bound=Settings)
Config = dict[str, Any]
log = logging.getLogger(__name__)

_OUTPUTS = ("checkpoints", "results.json", "metrics.jsonl", "model.weights.h5")


def new_name(model: str) -> Path:
    """The random part keeps apart the runs of a sweep, which start in the same second."""
    return Path(f"runs/{model}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


def read_config(folder: str | Path | None, model: str) -> Config | None:
    """Returns the config of the run in `folder`, or None if it holds no trained weights yet."""
    if folder is None:
        return None
    folder, mend = Path(folder), "Give --model_dir a new folder."
    if os.path.isfile(folder):
        raise UserError(f"{folder} is a file. {mend}")
    path = folder / "config.json"
    if not os.path.exists(path):
        if foreign := [name for name in _OUTPUTS if os.path.exists(folder / name)]:
            raise UserError(f"{folder} holds {foreign[0]}, but no run's config.json. {mend}")
        return None
    try:
        config = dict(json.loads(path.read_bytes()))
        version, owner = int(config["format_version"]), config["model"]
        config["settings"], config["data"] = dict(config["settings"]), dict(config["data"])
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or is not the config of a run. {mend}") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which is newer. Upgrade Samestep.")
    if owner != model:
        raise UserError(f"{folder} holds a run of {owner}, not of {model}. {mend}")
    if Checkpoints(folder).steps():
        return config
    if (folder / "model.weights.h5").exists():
        raise UserError(f"{folder} holds a finished run whose checkpoints are gone. {mend}")
    return None


def resolve(kind: type[S], given: Mapping[str, Any], config: Config | None) -> S:
    """Returns the settings of a command: its flags, then the run's own, then the recipe."""
    about = kind.about()
    saved = {
        name: value
        for name, value in (config["settings"] if config else {}).items()
        if name in about and about[name].on_resume is not OnResume.FORGOTTEN
    }
    if given.get("data_dir") or given.get("use_synthetic_data"):  # Either replaces the other.
        saved = {k: v for k, v in saved.items() if k not in ("data_dir", "use_synthetic_data")}
    if config and given.get("data_dir") not in (None, config["settings"].get("data_dir")):
        saved = {
            k: v for k, v in saved.items() if not about[k].is_path
        }  # They were of the old data.
    settings = kind.create(given, saved)
    if "lr_steps" in given and settings.lr_schedule != "step":
        raise UserError("--lr_steps needs --lr_schedule step. Give both or neither.")
    if given.get("enable_xla") and settings.mode != "train":
        raise UserError("--enable_xla compiles training only. Leave it out.")
    for name, before, after in changes(settings, config):
        if about[name].on_resume is OnResume.FIXED:
            raise UserError(
                f"--{name} is {after or 'not set'}, but this run was made with "
                f"{before or 'none'}, and that cannot change. Drop the flag, or use a new "
                "--model_dir."
            )
    return settings


def changes(settings: Settings, config: Config | None) -> Iterator[tuple[str, str, str]]:
    """Yields the name, old value and new value of each setting that differs from the run's."""
    for name, about in settings.about().items():
        if config and name in config["settings"] and about.on_resume is not OnResume.FORGOTTEN:
            before, after = config["settings"][name], getattr(settings, name)
            if before != (list(after) if isinstance(after, tuple) else after):
                yield name, show(before), show(after)


def write_config(
    folder: Path, settings: Settings, data: Mapping[str, Any], versions: Mapping[str, str]
) -> None:
    config = {
        "format_version": FORMAT_VERSION,
        "model": settings.model,
        "settings": dataclasses.asdict(settings),
        "data": data,
        "versions": versions,
    }
    files.write_json(folder / "config.json", config)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other runs from writing to it. The lock dies with the process."""
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or use another --model_dir."
            ) from None
        except OSError:
            log.warning(f"The file system of {folder} has no locks. Run one job in it at a time.")
        for parent in (folder, Checkpoints(folder).folder):
            for left_by_a_crash in parent.glob(f"{files.PARTIAL}*"):
                left_by_a_crash.unlink()
        yield
