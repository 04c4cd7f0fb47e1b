"""Logs training and evaluation metrics, and has the chief add them to the run's history."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree

from official.distribute.team import Team
from official.outputs import console
from official.outputs.history import History
from official.training.metrics import summarize
from official.training.observer import Observer, StepReport
from official.training.state import Progress
from official.training.task import Task

log = logging.getLogger(__name__)


class Recorder(Observer):
    """A training record covers the steps since the one before."""

    def __init__(self, task: Task[Any], team: Team, progress: Progress, folder: Path) -> None:
        self._task = task
        self._team = team
        self._progress = progress
        self.history = History(folder)
        self._window: Any = None  # The `Sums` since the last record.
        self._learning_rate = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._team.on_chief(lambda: self.history.rewind(self._progress.step))
        yield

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
        self._team.on_chief(lambda: self.history.show(self._progress.step, self._task.pictures()))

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
        self._team.on_chief(lambda: self.history.record(split, step, entry))

    def _record_window(self) -> None:
        if self._window is not None:
            speed = f"at {self._progress.examples_per_second:,.1f} examples/s"
            self.record("train", self.window_metrics(), speed, learning_rate=self._learning_rate)
            self._window = None
