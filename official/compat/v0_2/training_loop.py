"""`Loop` is now `TrainingLoop`, and what it recorded and showed is done by observers."""

from pathlib import Path
from typing import Any

from official.compat.v0_2 import training_figures
from official.compat.v0_2.training_step import Totals, TrainStep
from official.datasets.order import Plan
from official.distribute.team import Team
from official.observers.recorder import Recorder
from official.observers.standard import standard_observers
from official.outputs.checkpoints import Checkpoints
from official.training import stopping
from official.training.loop import TrainingLoop
from official.training.state import State
from official.training.task import Task

__all__ = ["Loop"]


class Loop(TrainingLoop):
    def __init__(
        self,
        task: Task[Any],
        state: State,
        team: Team,
        plan: Plan,
        side_by_side: int,
        folder: Path,
        is_saved: bool,
    ) -> None:
        observers = standard_observers(task, state.progress, team, plan, folder)
        checkpoints = Checkpoints(folder)
        super().__init__(task, state, team, plan, side_by_side, checkpoints, is_saved, observers)
        [self._recorder] = [observer for observer in observers if isinstance(observer, Recorder)]
        self.history = self._recorder.history
        assert state.optimizer is not None
        spec = self.readers[0].spec
        self.step = TrainStep(task, state.optimizer, team, plan, spec, side_by_side)

    def train_step(self) -> None:  # type: ignore[override]
        super().train_step()
        self._report()

    def check_finite(self, totals: Totals) -> None:
        self._check_finite(training_figures.unflatten(totals.sums), totals.gradient_is_finite)

    def note_speed(self, examples: int, seconds: float) -> None:
        self.progress.examples_per_second = self._speedometer.add(examples, seconds)

    def score(self, value: float) -> float:
        return stopping.score(self.task, value)

    def window_figures(self) -> dict[str, Any]:
        return self._recorder.window_metrics()

    def record_training(self) -> None:
        self._recorder.on_pause()

    def record(self, split: str, result: dict[str, Any], remark: str, **more: float) -> None:
        self._recorder.record(split, result, remark, **more)
