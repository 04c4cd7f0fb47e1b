"""`--tracker`: a run's settings and metrics in MLflow or in Weights & Biases.

Each library takes its server, project and credentials from its own environment variables.
"""

import abc
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from official import files, stored
from official.errors import UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE_NAME = "tracker.json"


@dataclasses.dataclass(frozen=True)
class _RunIds:
    """The content of `tracker.json`, by which a resumed run adds to the same curves."""

    format_version: int = FORMAT_VERSION
    ids: dict[str, str] = dataclasses.field(default_factory=dict)  # By tracker.


class Tracker(abc.ABC):
    """Once it has started, nothing that goes wrong in it ends the training."""

    name: str

    def __init__(self, model: str, folder: Path) -> None:
        self._model = model
        self._folder = folder
        self._has_warned = False

    def start(self, settings: Mapping[str, Any]) -> None:
        path = self._folder / _FILE_NAME
        ids = _read_ids(path)
        try:
            run_id = self._start(settings, ids.get(self.name))
        except Exception as error:  # The libraries let through those of their HTTP clients.
            raise UserError(
                f"--tracker {self.name} cannot start: {_first_line(error)}",
                advice="Fix that, or drop the flag.",
            ) from None
        files.write_json(path, vars(_RunIds(ids=ids | {self.name: run_id})))

    def record(self, split: str, step: int, scalars: Mapping[str, float]) -> None:
        with self._warning_of_faults():
            self._record(step, {f"{split}/{name}": value for name, value in scalars.items()})

    def finish(self, has_failed: bool) -> None:
        with self._warning_of_faults():
            self._finish(has_failed)

    @contextlib.contextmanager
    def _warning_of_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                log.warning(f"{self.name} failed, so it may lack records: {_first_line(error)}")
            self._has_warned = True

    @abc.abstractmethod
    def _start(self, settings: Mapping[str, Any], run_id: str | None) -> str:
        """Resumes that run, or starts one. Returns its id."""

    @abc.abstractmethod
    def _record(self, step: int, scalars: Mapping[str, float]) -> None:
        """It must not wait for the network."""

    @abc.abstractmethod
    def _finish(self, has_failed: bool) -> None: ...


class Mlflow(Tracker):
    name = "mlflow"

    def _start(self, settings: Mapping[str, Any], run_id: str | None) -> str:
        import mlflow

        if not os.environ.keys() & {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"}:
            mlflow.set_experiment(self._model)
        try:
            run = mlflow.start_run(run_id, run_name=self._folder.name)
        except mlflow.MlflowException:
            if run_id is None:
                raise
            log.warning(f"MLflow cannot resume its run {run_id}, so it starts a new one.")
            run = mlflow.start_run(run_name=self._folder.name)
        before = run.data.params  # MLflow lets none of them change.
        mlflow.log_params({k: v for k, v in settings.items() if k not in before})
        mlflow.set_tags({k: v for k, v in settings.items() if before.get(k, str(v)) != str(v)})
        self._run_id = run.info.run_id
        return self._run_id

    def _record(self, step: int, scalars: Mapping[str, float]) -> None:
        import mlflow

        allowed = {re.sub(r"[^\w./ -]", "_", name): value for name, value in scalars.items()}
        mlflow.log_metrics(allowed, step, synchronous=False, run_id=self._run_id)

    def _finish(self, has_failed: bool) -> None:
        import mlflow

        mlflow.flush_async_logging()
        mlflow.end_run("FAILED" if has_failed else "FINISHED")


class Wandb(Tracker):
    name = "wandb"

    def _start(self, settings: Mapping[str, Any], run_id: str | None) -> str:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", self._model),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            id=run_id,
            resume="allow" if run_id else None,
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # Its own step cannot go back, as that of a run does which resumes after a crash.
        self._run.define_metric("*", step_metric="step")
        return self._run.id

    def _record(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def _finish(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


TRACKERS: dict[str, type[Tracker]] = {kind.name: kind for kind in (Mlflow, Wandb)}


def _read_ids(path: Path) -> dict[str, str]:
    if not files.is_file(path):
        return {}
    try:
        return stored.typed(stored.parse(files.read_bytes(path)), _RunIds, path).ids
    except (OSError, ValueError, UserError) as error:
        raise UserError(
            f"{path} is damaged.", advice="Remove it, and the tracker gets a new run."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
