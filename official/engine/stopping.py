"""When a run is over. It follows from global values, so every worker decides alike."""

import json
import logging
from typing import Any

import numpy as np

from official.engine.progress import Progress
from official.engine.step import StepResult
from official.errors import RunError, agreed
from official.run.scores import is_lower_better
from official.training.task import Task

log = logging.getLogger(__name__)


class NotFinite(RunError):
    """A loss or a gradient is not finite. The weights are those of the step before."""


def not_finite(step: int, culprit: str) -> NotFinite:
    return NotFinite(
        f"At step {step}, {culprit} is not finite, or too large to sum. The step was not applied.",
        advice="Lower the learning rate, or check the data.",
    )


def check_step(result: StepResult, step: int, batch_size: int, can_lower_scale: bool) -> None:
    """Raises if the sums show a fault. Under fp16, a lower loss scale may mend the gradient."""
    examples = int(result.sums.examples)
    if examples != batch_size:
        fault = RunError(
            f"At step {step}, the replicas' sums cover {examples} examples, but the batch has "
            f"{batch_size}. The step was not applied. The all-reduce is at fault.",
            advice="Try another --all_reduce_alg.",
        )
        raise agreed(fault)
    for term, total in result.sums.losses.items():
        if np.isnan(total):  # So is a sum that is too large for fixed point.
            raise agreed(not_finite(step, f"the loss term {term!r}"))
    if not (result.status.gradient_is_finite or can_lower_scale):
        raise agreed(not_finite(step, "the gradient"))


def score(task: Task[Any], value: float) -> float:
    """A value of the monitored metric, turned so that higher is better."""
    return -value if is_lower_better(task.monitor) else value


def follow_scoring(task: Task[Any], progress: Progress) -> None:
    """Forgets the scores so far if the flags make later ones mean something else."""
    abouts = task.settings.about()
    scoring = {name: getattr(task.settings, name) for name in abouts if abouts[name].decides_scores}
    # Up to 0.3.0, "loss" alone counted from below, so the others' scores had the opposite sign.
    is_error = is_lower_better(task.monitor) and task.monitor != "loss"
    scoring["monitor"] = f"lowest {task.monitor}" if is_error else task.monitor
    scoring = json.loads(json.dumps(scoring))  # As it is stored.
    # A checkpoint of 0.2.0 has no record.
    before = progress.scoring or {"monitor": type(task).monitor}
    changed = [name for name, value in scoring.items() if before.get(name, value) != value]
    if changed and progress.best_score is not None:
        log.info(f"--{changed[0]} has changed, so the best checkpoint is chosen anew.")
        progress.forget_scores()
    progress.scoring = scoring


def reason_to_end(task: Task[Any], progress: Progress, epoch_size: int) -> str | None:
    """Returns a sentence for the log, or None while there is more to train."""
    settings = task.settings
    if progress.position >= settings.train_epochs * epoch_size:
        return f"Finished {settings.train_epochs} epochs at step {progress.step}."
    if settings.max_train_steps is not None and progress.step >= settings.max_train_steps:
        return f"Reached --max_train_steps at step {progress.step}."
    return reason_to_stop_early(task, progress)


def reason_to_stop_early(task: Task[Any], progress: Progress) -> str | None:
    """As `reason_to_end`, if the evaluations have given one."""
    if not progress.scores:
        return None
    threshold = task.settings.stop_threshold
    if threshold is not None and progress.scores[-1] >= score(task, threshold):
        return f"The {task.monitor} has reached --stop_threshold {threshold:g}."
    since_best = len(progress.scores) - 1 - int(np.argmax(progress.scores))
    if 0 < task.settings.early_stopping_patience <= since_best:
        return f"Stopped early: no better {task.monitor} in {since_best} evaluations."
    return None
