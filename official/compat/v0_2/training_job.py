"""`official.training.job` is now the functions of `official.command`."""

import contextlib
from collections.abc import Mapping
from typing import Any

from official.command import inspection, loading, modes, preparation
from official.command.job import agree_on_job
from official.command.loading import LoadedData
from official.command.modes import log
from official.command.preparation import Prepared
from official.datasets.source import Source
from official.distribute.layout import Layout
from official.distribute.team import Team
from official.outputs import exports
from official.outputs.config import DataIdentity
from official.outputs.console import Console
from official.training.settings import Settings
from official.training.state import State
from official.training.task import Data, Task

__all__ = ["Job", "log"]


class Job:
    """As in 0.2.0, each stage leaves attributes for the next."""

    task: Task[Any]
    state: State
    is_saved: bool
    identity: dict[str, Any]

    def __init__(
        self,
        task_class: type[Task[Any]],
        settings: Settings,
        given: Mapping[str, Any],
        layout: Layout,
        team: Team,
        side_by_side: int,
    ) -> None:
        self._job = job = agree_on_job(task_class, settings, given, layout, team, side_by_side)
        self.task_class, self.settings, self.folder = task_class, job.settings, job.folder
        self.layout, self.team, self.plan, self.side_by_side = layout, team, job.plan, side_by_side
        self.config = job.config.to_json() if job.config else None
        self.skipped: list[str] = []

    def run(self, screen: Console, carried: State | None = None) -> dict[str, Any]:
        if self.settings.mode in ("predict", "export"):
            self.task = preparation.for_inference(self._job, screen)
            return self.predict() if self.settings.mode == "predict" else self.export()
        with preparation.with_data(self._job, screen, carried) as prepared:
            self.task, self.state, self.is_saved = prepared.task, prepared.state, prepared.is_saved
            self._keep(prepared.loaded)
            return self.train() if self.settings.mode == "train" else self.eval()

    def lock(self, stack: contextlib.ExitStack) -> None:
        preparation.lock(self._job, stack)

    def load_data(self) -> Data:
        if self.settings.mode in ("predict", "export"):
            return Data(facts=loading.known_facts(self._job) or {})
        loaded = loading.load_data(self._job)
        self._keep(loaded)
        return loaded.data

    def without_bad(self, source: Source | None) -> Source | None:
        return loading.skip_unreadable(self._job, source, self.skipped)

    def build(self, data: Data) -> tuple[Task[Any], State]:
        return preparation.build(self._job, data)

    def restore(self, state: State, carried: State | None) -> None:
        self.is_saved = preparation.restore(self._job, self.task, state, carried)
        self.state = state

    def first_line(self, data: Data) -> str:
        if self.settings.mode in ("predict", "export"):
            return preparation.describe_weights(self._job, self.state)
        return inspection.first_lines(data)

    def train(self) -> dict[str, Any]:
        return vars(modes.train(self._job, self._prepared()))

    def eval(self) -> dict[str, Any]:
        return vars(modes.evaluate(self._job, self._prepared()))

    def predict(self) -> dict[str, Any]:
        return {"predictions": modes.predict(self.task, self.folder)}

    def export(self) -> dict[str, Any]:
        return {"export_dir": str(modes.export(self.task))}

    def write_config(self) -> None:
        modes.write_config(self._job, DataIdentity(**self.identity))

    def write_weights(self) -> None:
        exports.write_weights(self.task.model, self.folder)

    def write_results(self, name: str, evaluation: dict[str, Any] | None) -> dict[str, Any]:
        results = modes.write_results(self._job, self._prepared(), name, evaluation)
        return vars(results)

    def _keep(self, loaded: LoadedData) -> None:
        self.identity = vars(loaded.identity).copy()
        self.skipped = loaded.skipped

    def _prepared(self) -> Prepared:
        loaded = LoadedData(self.task.data, DataIdentity(**self.identity), self.skipped)
        return Prepared(self.task, self.state, loaded, self.is_saved)
