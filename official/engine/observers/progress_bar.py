"""The bar that a terminal shows during training."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from official.engine.observers.observer import Observer, StepReport
from official.outputs import console


class ProgressBar(Observer):
    """Counts examples from `start` to `total`, beside the metrics that `recent_metrics` gives."""

    def __init__(
        self, start: int, total: int, recent_metrics: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._bar = console.progress_bar("Training", total, start)
        self._recent_metrics = recent_metrics

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return self._bar

    def must_know_now(self, number: int) -> bool:
        return False

    def after_step(self, report: StepReport) -> None:
        if self._bar.disable:
            return
        if metrics := self._recent_metrics():
            self._bar.set_postfix_str(console.describe(metrics), refresh=False)
        self._bar.update(int(report.sums.examples))
