"""`official.training.model_dir`, whose config was a dict. See `official.outputs.config`."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from official import files
from official.command import resuming
from official.command.resuming import S
from official.outputs import config as run_config
from official.outputs.config import FORMAT_VERSION, DataIdentity, RunConfig
from official.outputs.model_dir import locked, log, new_name
from official.training.settings import Settings

__all__ = [
    "FORMAT_VERSION",
    "Config",
    "S",
    "changes",
    "locked",
    "log",
    "new_name",
    "read_config",
    "resolve",
    "write_config",
]

Config = dict[str, Any]


def read_config(folder: str | Path | None, model: str) -> Config | None:
    config = run_config.read(folder, model)
    return config.to_json() if config else None


def resolve(kind: type[S], given: Mapping[str, Any], config: Config | None) -> S:
    return resuming.resolve(kind, given, _typed(config))


def changes(settings: Settings, config: Config | None) -> Iterator[tuple[str, str, str]]:
    return resuming.changes(settings, _typed(config))


def write_config(
    folder: Path, settings: Settings, data: Mapping[str, Any], versions: Mapping[str, str]
) -> None:
    config = RunConfig(settings.model, dataclasses.asdict(settings), _NO_DATA, dict(versions))
    files.write_json(folder / "config.json", config.to_json() | {"data": data})


_NO_DATA = DataIdentity(None, None, {})


def _typed(config: Config | None) -> RunConfig | None:
    """Only the settings were looked at."""
    return RunConfig("", config["settings"], _NO_DATA, {}) if config else None
