"""The observers of a training command."""

from pathlib import Path
from typing import Any

from official.arithmetic import ceil_div
from official.datasets.order import Plan
from official.distribute.process_group import ProcessGroup
from official.engine.observers import step_times
from official.engine.observers.audit import Audit
from official.engine.observers.input_watch import InputWatch
from official.engine.observers.observer import Observer
from official.engine.observers.op_watch import OpWatch
from official.engine.observers.profiler import Profiler
from official.engine.observers.progress_bar import ProgressBar
from official.engine.observers.recorder import Recorder
from official.engine.progress import Progress
from official.training.settings import Settings
from official.training.task import Task


def standard_observers(
    task: Task[Any], progress: Progress, process_group: ProcessGroup, plan: Plan, folder: Path
) -> list[Observer]:
    """Returns the recorder, the chief's progress bar, and what the flags ask for."""
    settings = task.settings
    observers: list[Observer] = []
    if settings.profile_steps:
        observers.append(Profiler(settings.profile_steps, process_group, folder))
    if settings.audit:
        observers.append(Audit(task, process_group, plan, folder))
    if settings.audit or settings.portable:
        observers.append(OpWatch.of(task, process_group, folder))
    observers += step_times.if_asked_for(settings, process_group)
    recorder = Recorder(task, process_group, progress, folder)
    observers += [recorder, InputWatch(process_group, settings.log_every_steps)]
    if process_group.is_chief:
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
