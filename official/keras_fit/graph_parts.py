"""Notes which ops of a traced step are its loss, its metrics and its update."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official import internals
from official.keras_fit.guard import Guard
from official.keras_fit.tracing import TracedStep


class GraphParts:
    def __init__(self) -> None:
        self._spans: list[tuple[tf.Graph, range, str | None]] = []

    @contextlib.contextmanager
    def noting(self, model: keras.Model) -> Iterator[None]:
        def part(name: str | None) -> Callable[..., Any]:
            return functools.partial(self._note, name)

        with (
            internals.replaced(
                type(model), compute_loss=part("loss"), compute_metrics=part("metrics")
            ),
            internals.replaced(keras.Optimizer, apply=part("update")),
            internals.replaced(keras.optimizers.LossScaleOptimizer, apply=part("update")),
            # These follow from the other parts.
            internals.replaced(tf.GradientTape, gradient=part(None)),
            internals.replaced(Guard, undo_unless_finite=part(None)),
            internals.replaced(TracedStep, flatten=part(None)),
        ):
            yield

    def of(self, graph: tf.Graph) -> list[str | None]:
        """The part of each op, or None if it follows from the others. The rest is the "model"."""
        parts: list[str | None] = ["model"] * len(graph.get_operations())
        for traced_into, ops, name in self._spans:  # An outer call ends later, and so counts.
            if traced_into is graph:
                parts[ops.start : ops.stop] = [name] * len(ops)
        for place, op in enumerate(graph.get_operations()):
            if any(op is output.op for output in graph.outputs) or op.type == "NoOp":
                parts[place] = None
        return parts

    def _note(self, name: str | None, stock: Callable[..., Any], *given: Any, **named: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        result = stock(*given, **named)
        self._spans.append((graph, range(start, len(graph.get_operations())), name))
        return result
