"""The observers of a training command."""

from pathlib import Path
from typing import Any

from official.arithmetic import ceil_div
from official.datasets.order import Plan
from official.distribute.team import Team
from official.observers import step_times
from official.observers.audit import Audit
from official.observers.input_watch import InputWatch
from official.observers.op_watch import OpWatch
from official.observers.profiler import Profiler
from official.observers.progress_bar import ProgressBar
from official.observers.recorder import Recorder
from official.training.observer import Observer
from official.training.settings import Settings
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
        observers.append(OpWatch.of(task, team, folder))
    observers += step_times.if_asked_for(settings, team)
    recorder = Recorder(task, team, progress, folder)
    observers += [recorder, InputWatch(team, settings.log_every_steps)]
    if team.is_chief:
        total = _last_position(settings, progress, epoch_size=len(task.data.train or ()))
        observers.append(ProgressBar(progress.position, total, recorder.window_metrics))
    return observers


def _last_position(settings: Settings, progress: Progress, epoch_size: int) -> int:
    """How many examples the run will have trained on. An epoch's last batch may be short."""
    end_of_schedule = settings.train_epochs * epoch_size
    if settings.max_train_steps is None:
        return end_of_schedule
    steps = max(settings.max_train_steps - progress.step, 0)
    left_in_epoch = epoch_size - progress.position % epoch_size
    later_steps = steps - ceil_div(left_in_epoch, settings.batch_size)
    if later_steps < 0:
        examples = steps * settings.batch_size
    else:
        epochs, batches = divmod(later_steps, ceil_div(epoch_size, settings.batch_size))
        examples = left_in_epoch + epochs * epoch_size + batches * settings.batch_size
    return min(progress.position + examples, end_of_schedule)
