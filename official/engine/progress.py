"""How far a run has come: its steps, its loss scale and its scores."""

import dataclasses
from typing import Annotated, Any

import msgspec

from official import stored

STEPS_TO_GROW_SCALE = 2000

_Scale = Annotated[float, msgspec.Meta(gt=0)]


@dataclasses.dataclass
class Progress:
    """Where a run stands. Checkpoints store these fields by name."""

    step: stored.Count = 0
    position: stored.Count = 0  # Examples trained on so far, over all epochs.
    loss_scale: _Scale = 2.0**15  # For fp16.
    steps_at_scale: stored.Count = 0
    scores: list[float] = dataclasses.field(default_factory=list)  # Of scheduled evaluations.
    best_score: float | None = None
    best_step: stored.Count | None = None
    evaluated_step: stored.Count | None = None
    evaluation: dict[str, Any] | None = None  # The metrics at `evaluated_step`.
    examples_per_second: float | None = None
    scoring: dict[str, Any] | None = None  # The flags that `scores` depend on, by name.
    scored_data: str | None = None  # The digest of the examples that they are of. Not in 0.3.0.

    def add_evaluation(self, metrics: dict[str, Any], score: float, is_scheduled: bool) -> None:
        """Notes an evaluation of the current step. A higher `score` is better."""
        self.evaluated_step = self.step
        self.evaluation = metrics
        if is_scheduled:  # Where a user happens to stop must not change the run.
            self.scores.append(score)
        if self.best_score is None or score > self.best_score:
            self.best_score = score
            self.best_step = self.step

    def forget_scores(self) -> None:
        """For when later evaluations cannot be compared with the earlier ones."""
        self.scores = []
        self.best_score = None
        self.evaluated_step = None

    def adjust_loss_scale(self, overflowed: bool) -> None:
        self.steps_at_scale += 1
        if overflowed or self.steps_at_scale >= STEPS_TO_GROW_SCALE:
            self.loss_scale *= 0.5 if overflowed else 2
            self.steps_at_scale = 0
