"""A run's `config.json`, from which a later command takes its settings and checks its data."""

import dataclasses
from pathlib import Path
from typing import Any

from official import files, stored
from official.errors import UserError
from official.outputs.config import FORMAT_VERSION, Release, RunConfig
from official.run import config_upgrade
from official.run.checkpoints import Checkpoints

FILE_NAME = "config.json"
MAX_BYTES = 1 << 28
_OTHER_OUTPUTS = ("checkpoints", "results.json", "metrics.jsonl", "model.weights.h5")
_RELEASE_OF_FORMAT: dict[int, Release] = {1: "0.2.0", 2: "0.3.0"}
_ADVICE = "Give --model_dir a new folder."


def read(folder: str | Path | None, model: str) -> RunConfig | None:
    """Returns the config of the run in `folder`, or None if it holds no trained weights yet.

    Raises:
        UserError: The folder holds something else than a run of `model`, or a damaged one.
    """
    if folder is None:
        return None
    folder = Path(folder)
    if files.is_file(folder):
        raise UserError(f"{folder} is a file.", advice=_ADVICE)
    if not files.exists(folder / FILE_NAME):
        for name in _OTHER_OUTPUTS:
            if files.exists(folder / name):
                raise UserError(f"{folder} holds {name}, but no run's config.json.", advice=_ADVICE)
        return None
    config = read_file(folder / FILE_NAME, model)
    if Checkpoints(folder).steps():
        return config
    if files.exists(folder / "model.weights.h5"):
        raise UserError(
            f"{folder} holds a finished run whose checkpoints are gone.", advice=_ADVICE
        )
    return None


def model_in(folder: str | Path) -> str | None:
    """The model whose run is in `folder`. None if that holds something else, or nothing."""
    path = Path(folder, FILE_NAME)
    content: Any = _content_of(path) if files.is_file(path) else None
    return str(content.get("model")) if _is_of_a_run(content) else None


def read_file(path: Path, model: str | None = None, advice: str = _ADVICE) -> RunConfig:
    """Reads a `config.json`, whether or not its run has weights. `model` None takes any."""
    content = _content_of(path)
    if not _is_of_a_run(content):
        raise UserError(f"{path} is damaged, or is not the config of a run.", advice=advice)
    version = stored.typed(content["format_version"], int, path, "format_version")
    stored.check_version(version, FORMAT_VERSION, path)
    other = stored.typed(content.get("model"), str, path, "model")
    if model not in (None, other):
        raise UserError(f"{path.parent} holds a run of {other}, not of {model}.", advice=advice)
    return from_json(content, path)


def from_json(content: dict[str, Any], path: str | Path = FILE_NAME) -> RunConfig:
    """Checks the types, and fills in what an earlier format lacks."""
    config = stored.typed(content, RunConfig, path)
    version = config.format_version
    data = dataclasses.replace(
        config.data,
        facts=config_upgrade.facts(config.data.facts, version),
        listed_by=_RELEASE_OF_FORMAT.get(version, config.data.listed_by),
    )
    settings = config_upgrade.settings(config.settings, version)
    return dataclasses.replace(config, settings=settings, data=data)


def to_json(config: RunConfig) -> dict[str, Any]:
    data = vars(config.data).copy()
    for name in ("left_out", "listed_by", "by_checksums"):
        if not data[name]:
            del data[name]
    content = {"format_version": config.format_version, **vars(config), "data": data}
    if not config.hardware:
        del content["hardware"]
    return content


def write(config: RunConfig, folder: Path) -> None:
    files.publish_json(folder / FILE_NAME, to_json(config))


def _is_of_a_run(content: Any) -> bool:
    return isinstance(content, dict) and "format_version" in content


def _content_of(path: Path) -> Any:
    try:
        if files.size(path) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        return stored.parse(files.read_bytes(path)) if files.is_file(path) else None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise stored.damaged(path, "", str(error)) from None
