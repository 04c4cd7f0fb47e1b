"""The observers of a training command."""

from pathlib import Path
from typing import Any

from official.datasets.order import Plan
from official.distribute.team import Team
from official.observers.audit import Audit
from official.observers.input_watch import InputWatch
from official.observers.op_watch import OpWatch
from official.observers.profiler import Profiler
from official.observers.progress_bar import ProgressBar
from official.observers.recorder import Recorder
from official.training.observer import Observer
from official.training.state import Progress
from official.training.task import Task


def standard_observers(
    task: Task[Any], progress: Progress, team: Team, plan: Plan, folder: Path
) -> list[Observer]:
    """Returns the recorder, the chief's progress bar, and what the flags ask for."""
    settings = task.settings
    observers: list[Observer] = []
    if settings.profile_steps:
        observers.append(Profiler(settings.profile_steps, team, folder))
    if settings.audit:
        observers.append(Audit(task, team, plan, folder))
    if settings.audit or settings.portable:
        observers.append(OpWatch(task, team, folder))
    recorder = Recorder(task, team, progress, folder)
    observers += [recorder, InputWatch(team, settings.log_every_steps)]
    if team.is_chief:
        total = settings.train_epochs * len(task.data.train or ())
        observers.append(ProgressBar(progress.position, total, recorder.window_metrics))
    return observers
