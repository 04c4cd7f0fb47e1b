"""`official.training.audit` is now `official.observers.audit`."""

from collections.abc import Sequence

from official.compat.v0_2 import training_figures
from official.compat.v0_2.training_step import Totals, TrainStep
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
            sums=training_figures.unflatten(totals.sums),
            learning_rate=0.0,  # The audit looks neither at this nor at the time.
            was_applied=totals.gradient_is_finite,
            seconds=0.0,
            input_seconds=0.0,
            gradient=step.gradient(totals) if number == 1 else [],
        )
        self.after_step(report)
