"""The settings of a command: its flags first, then those of the run it names, then the recipe."""

import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from official import files, stored
from official.errors import UserError
from official.outputs.config import RunConfig
from official.run.config import FILE_NAME as CONFIG_FILE
from official.run.config import read_file
from official.settings.flag_fields import OnResume
from official.settings.flags import show
from official.training.settings import Settings

S = TypeVar("S", bound=Settings)

# These say how to read one data folder, and would mislead about another.
_HOW_TO_READ = {
    "data_format",
    "label_column",
    "class_depth",
    "images_dir",
    "masks_dir",
    "group_by",
    "split_column",
    "ignore_files",
    "label_separator",
}


class Change(NamedTuple):
    """A setting that differs from the run's, with both values as the command line writes them."""

    name: str
    before: str
    after: str


def resolve(settings_class: type[S], given: Mapping[str, Any], config: RunConfig | None) -> S:
    """Returns checked settings. `given` are the flags, and `config` is the run's, if it exists."""
    origin, path = config, Path(given.get("model_dir") or "", CONFIG_FILE)
    if config is None and given.get("config"):
        path = _config_file(given["config"])
        origin = read_file(path, settings_class.model, advice="Check --config.")
    resumes = config is not None and given.get("mode", "train") == "train"
    saved = _still_in_force(settings_class, given, origin, resumes) if origin else {}
    not_replaced = {name: value for name, value in saved.items() if name not in given}
    _check_saved(settings_class, not_replaced, path)
    settings = settings_class.create(given, saved)
    if "lr_steps" in given and settings.lr_schedule != "step":
        raise UserError("--lr_steps needs --lr_schedule step.", advice="Give both or neither.")
    if given.get("enable_xla") and settings.mode != "train":
        raise UserError("--enable_xla compiles training only.", advice="Leave it out.")
    for name, before, after in changes(settings, config):
        if settings.about()[name].on_resume is OnResume.FIXED:
            raise UserError(
                f"--{name} is {after or 'not set'}, but this run was made with "
                f"{before or 'none'}, and that cannot change.",
                advice="Drop the flag, or use a new --model_dir.",
            )
    return settings


def changes(settings: Settings, config: RunConfig | None) -> Iterator[Change]:
    if config is None:
        return
    for name, before in _remembered(type(settings), config).items():
        after = getattr(settings, name)
        if before != (list(after) if isinstance(after, tuple) else after):
            yield Change(name, show(before), show(after))


def _config_file(run: str) -> Path:
    path = Path(run) if files.is_file(run) else Path(run, CONFIG_FILE)
    if not files.is_file(path):
        raise UserError(f"{run} has no config.json.", advice="Give --config the folder of a run.")
    return path


def _check_saved(settings_class: type[Settings], saved: Mapping[str, Any], path: Path) -> None:
    kinds, abouts = typing.get_type_hints(settings_class), settings_class.about()
    for name, value in saved.items():
        if _has_its_type(getattr(settings_class, name, value), kinds[name]):
            stored.typed(value, kinds[name], path, f"settings.{name}")
        if demand := abouts[name].unmet_demand(value):
            raise stored.damaged(
                path, f"settings.{name}", f"it must be {demand}, or be given as --{name}"
            )
        is_default = value == getattr(settings_class, name, None)
        if isinstance(value, str) and not is_default and not _could_be_typed(value):
            raise stored.damaged(path, f"settings.{name}", "it has a character that no flag can")


def _could_be_typed(value: str) -> bool:
    """Whether a command line can hold it. Any other text is no path either."""
    try:
        return b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def _has_its_type(default: Any, kind: Any) -> bool:
    """A model's own annotation may be loose, or of a class that JSON does not have."""
    try:
        stored.typed(default, kind, "")
    except (UserError, TypeError):
        return False
    return True


def _remembered(settings_class: type[Settings], config: RunConfig) -> dict[str, Any]:
    return {
        name: config.settings[name]
        for name, about in settings_class.about().items()
        if name in config.settings and about.on_resume is not OnResume.FORGOTTEN
    }


def _still_in_force(
    settings_class: type[Settings], given: Mapping[str, Any], config: RunConfig, resumes: bool
) -> dict[str, Any]:
    """The run's settings, less those that named data which the flags replace."""
    remembered = _remembered(settings_class, config)
    paths = {name for name, about in settings_class.about().items() if about.is_path}
    old_folder, new_folder = remembered.get("data_dir"), given.get("data_dir")
    dropped = set()
    if new_folder or given.get("use_synthetic_data"):  # Either replaces the other.
        dropped |= {"data_dir", "use_synthetic_data"}
    if new_folder and new_folder != old_folder:
        if resumes and isinstance(old_folder, str):  # The data can only have been moved.
            for name in paths & remembered.keys():
                remembered[name] = _moved(remembered[name], old_folder, new_folder)
        else:
            dropped |= paths | _HOW_TO_READ
    return {name: value for name, value in remembered.items() if name not in dropped}


def _moved(path: Any, old_folder: str, new_folder: str) -> Any:
    if isinstance(path, str) and Path(path).is_relative_to(old_folder):
        return files.as_given(new_folder / Path(path).relative_to(old_folder))
    return path
