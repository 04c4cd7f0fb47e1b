"""Runs a task in new processes, so that the caller's TensorFlow may be in any state."""

import json
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from official import errors, files
from official.command import cli
from official.errors import Stopped, UserError
from official.run import model_dir
from official.settings import flags
from official.training.settings import Settings
from official.training.task import Task


def run(task: type[Task[Any]], **settings: Any) -> dict[str, Any]:
    """Does what the command line does, with flags as keywords, and returns what it wrote.

    That is `results.json` for the modes `train` and `eval`, `inspection.json` for `inspect`,
    `predictions` for `predict`, and `export_dir` for `export`; and `model_dir` for all. In a
    cluster, every worker calls this, before TensorFlow has run an op there.

    Raises:
        UserError: A setting or file is wrong.
        Stopped: The run was interrupted and saved.
        RunError: A worker was lost, or the loss is not finite.
    """
    kind = settings_class(task)
    if settings.get("model_dir") is None and settings.get("mode", "train") == "train":
        settings["model_dir"] = model_dir.new_name(kind.model)
    arguments = as_arguments(kind, settings)
    with files.temporary_folder() as folder:
        Path(folder, "path.json").write_text(json.dumps(list(map(str, sys.path))))
        for name, value in (("settings", kind), ("task", task)):
            _send(value, Path(folder, f"{name}.pickle"))
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), folder, *arguments]
        try:
            results = cli.run(kind, lambda: task, flags.parse(kind, arguments), command, fresh=True)
        except Stopped as stop:
            stop.advice = errors.call_again(settings.get("model_dir"))
            raise
        written = Path(folder, "results.json")
        return results or (json.loads(written.read_text()) if written.exists() else {})


def main(task: type[Task[Any]]) -> NoReturn:
    """Runs `task` by the flags in `sys.argv`, and exits."""
    cli.main(settings_class(task), lambda: task)


def settings_class(task: type[Task[Any]]) -> type[Settings]:
    """The `S` of a class that derives from `Task[S]`."""
    for ancestor in getattr(task, "__mro__", ()):
        for base in vars(ancestor).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, Settings):
                    return argument
    raise UserError(
        f"{task!r} is no task.",
        advice="Give a class that derives from Task[YourSettings], or the result of `supervised`.",
    )


def as_arguments(kind: type[Settings], settings: Mapping[str, Any]) -> list[str]:
    """Writes keywords as flags. Those that are None are left out."""
    if unknown := settings.keys() - kind.about().keys():
        raise UserError(
            f"{kind.model} has no setting {unknown.pop()!r}.", advice="See docs/flags.md."
        )
    return [f"--{k}={flags.show(value)}" for k, value in settings.items() if value is not None]


def _send(value: object, path: Path) -> None:
    try:
        with path.open("wb") as file:
            cloudpickle.dump(value, file)
    except Exception as error:  # An object may raise anything when it is pickled.
        raise UserError(
            f"The task cannot be sent to a worker: {error}.",
            advice="Make that object inside the function that uses it.",
        ) from None
