"""`official.training.audit` is now `official.observers.audit`."""

from collections.abc import Sequence

from official.compat.v0_2.training_step import Totals, TrainStep, typed
from official.datasets.source import Batch
from official.observers import audit
from official.observers.audit import FORMAT_VERSION
from official.training.observer import StepReport

__all__ = ["FORMAT_VERSION", "Audit"]


class Audit(audit.Audit):
    def record(self, number: int, shares: Sequence[Batch], totals: Totals, step: TrainStep) -> None:
        report = StepReport(
            number=number,
            shares=shares,
            sums=typed(totals).sums,
            learning_rate=0.0,  # The audit looks neither at this nor at the time.
            was_applied=totals.gradient_is_finite,
            input_seconds=0.0,
            gradient=lambda: step.gradient(totals),
        )
        self.after_step(report)
