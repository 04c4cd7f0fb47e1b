"""When a run is over. It follows from global values, so every worker decides alike."""

from typing import Any

import numpy as np

from official.training.state import Progress
from official.training.task import Task


def score(task: Task[Any], value: float) -> float:
    """A value of the monitored metric, turned so that higher is better."""
    return -value if task.monitor == "loss" else value


def reason_to_end(task: Task[Any], progress: Progress, epoch_size: int) -> str | None:
    """Returns a sentence for the log, or None while there is more to train."""
    settings = task.settings
    if progress.position >= settings.train_epochs * epoch_size:
        return f"Finished {settings.train_epochs} epochs at step {progress.step}."
    if settings.max_train_steps is not None and progress.step >= settings.max_train_steps:
        return f"Reached --max_train_steps at step {progress.step}."
    if not progress.scores:
        return None
    threshold = settings.stop_threshold
    if threshold is not None and progress.scores[-1] >= score(task, threshold):
        return f"The {task.monitor} has reached --stop_threshold {threshold:g}."
    since_best = len(progress.scores) - 1 - int(np.argmax(progress.scores))
    if 0 < settings.early_stopping_patience <= since_best:
        return f"Stopped early: no better {task.monitor} in {since_best} evaluations."
    return None
