"""How to watch the training loop without changing it. Importing this does not load TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from official.datasets.source import Batch
    from official.engine.metrics import Sums


@dataclasses.dataclass(frozen=True)
class StepReport:
    """A step that has just been taken."""

    number: int  # The first is 1.
    local_batches: Sequence[Batch]  # What each of this worker's replicas trained on.
    sums: Sums[np.ndarray]  # Over the global batch.
    learning_rate: float
    was_applied: bool  # fp16 skips the update after an overflow.
    seconds: float
    input_seconds: float  # The part of those in which this worker waited for its local batches.
    gradient: Sequence[np.ndarray]  # Of each trainable variable, with `Observer.needs_gradient`.


class Observer:
    """Every worker calls its observers at the same points, so they may use the process group."""

    needs_gradient = False

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """The whole loop runs inside this context."""
        return contextlib.nullcontext()

    def before_step(self, number: int) -> None:
        pass

    def must_know_now(self, number: int) -> bool:
        """Whether `after_step` will use the process group or the weights at this step.

        If no observer will, they are told of it on another thread, while the next step runs.
        """
        return True

    def after_step(self, report: StepReport) -> None:
        pass

    def on_pause(self) -> None:
        """Training pauses, to evaluate or to save."""

    def after_evaluation(self, metrics: Mapping[str, Any]) -> None:
        pass

    def on_graph(self, graph: tf.Graph) -> None:
        """Called with the graph of the step, and with that of evaluation, once it is traced."""

    def on_all_reduce(self, sent: Sequence[tf.Tensor], received: Sequence[tf.Tensor]) -> None:
        """Called for each replica while the step is traced, with its buffers of gradients."""
