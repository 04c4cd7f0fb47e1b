"""Logs training and evaluation metrics, and has the chief add them to the run's history."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree

from official.distribute.process_group import ProcessGroup
from official.engine.metrics import summarize
from official.engine.observers.observer import Observer, StepReport
from official.engine.progress import Progress
from official.errors import printable
from official.outputs import console
from official.outputs.history import History
from official.outputs.trackers import TRACKERS, Tracker
from official.settings.flag_fields import OnResume
from official.training.settings import Settings
from official.training.task import Task

log = logging.getLogger(__name__)


class Recorder(Observer):
    """A training record covers the steps since the one before."""

    def __init__(
        self, task: Task[Any], process_group: ProcessGroup, progress: Progress, folder: Path
    ) -> None:
        self._task = task
        self._process_group = process_group
        self._progress = progress
        self._folder = folder
        self.history = History(folder)
        self._tracker: Tracker | None = None  # Only the chief has one.
        self._window: Any = None  # The `Sums` since the last record.
        self._learning_rate = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._process_group.on_chief(self._start)
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            if self._tracker:
                with self._process_group.watchdog.patient():  # Its server may be slow.
                    self._tracker.finish(has_failed)

    def _start(self) -> None:
        settings = self._task.settings
        hyperparameters = _hyperparameters(settings) | {
            "strategy": type(self._process_group.strategy).__name__,
            "replicas": self._process_group.num_replicas,
        }
        self.history.rewind(self._progress.step)
        self.history.describe(hyperparameters)
        if name := settings.tracker:
            self._tracker = TRACKERS[name](settings.model, self._folder)
            self._tracker.start(hyperparameters)

    def must_know_now(self, number: int) -> bool:
        return number % self._task.settings.log_every_steps == 0

    def after_step(self, report: StepReport) -> None:
        self._learning_rate = report.learning_rate
        sums: Any = report.sums
        self._window = optree.tree_map(np.add, self._window, sums) if self._window else sums
        if self.must_know_now(report.number):
            self._record_window()

    def on_pause(self) -> None:
        self._record_window()

    def after_evaluation(self, metrics: Mapping[str, Any]) -> None:
        self.record("eval", metrics, remark=f"on {metrics['examples']:,} examples")
        self._process_group.on_chief(
            lambda: self.history.show(self._progress.step, self._task.pictures())
        )

    def window_metrics(self) -> dict[str, Any]:
        """The training metrics since the last record, if there has been a step."""
        return {} if self._window is None else summarize(self._task, self._window)

    def record(self, split: str, metrics: Mapping[str, Any], remark: str, **extras: float) -> None:
        """`remark` ends the logged line, and `extras` go into the history alone."""
        step = self._progress.step
        epoch = self._progress.position / len(self._task.data.train or ())
        described = console.describe(metrics)
        log.info(f"step {step:<6} epoch {epoch:<6.2f} {split:<5}  {described}  {remark}")
        entry = {**metrics, "epoch": epoch, **extras}
        self._process_group.on_chief(lambda: self.history.record(split, step, entry))
        if self._tracker:
            self._tracker.record(split, step, console.scalars(entry))

    def _record_window(self) -> None:
        if self._window is not None:
            speed = f"at {self._progress.examples_per_second:,.1f} examples/s"
            self.record("train", self.window_metrics(), speed, learning_rate=self._learning_rate)
            self._window = None


def _hyperparameters(settings: Settings) -> dict[str, bool | int | float | str]:
    """The settings that a run remembers, as numbers and text."""
    abouts = settings.about()
    names = [name for name in abouts if abouts[name].on_resume is not OnResume.FORGOTTEN]
    values = {name: getattr(settings, name) for name in names}
    values["model"] = settings.model
    return {
        name: value if isinstance(value, int | float) else printable(str(value))
        for name, value in values.items()
        if value is not None
    }
