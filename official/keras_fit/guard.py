"""Keeps a step whose loss or gradient is not finite from changing the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from official.internals import graph_hooks, keras_hooks

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@functools.cache
def all_finite() -> tf.Variable:
    """False from the first such step on, so that the steps in flight change nothing either.

    All calls share it, since a `tf.function` of the user's keeps the one that it was traced with.
    """
    with tf.init_scope():
        return tf.Variable(True, trainable=False)


class Guard:
    """For one trace of a training step.

    Attributes:
        optimizers: Those that the step uses.
        gradients: By the path of each variable, the first that the step applies to it.
    """

    def __init__(self) -> None:
        self.optimizers: list[keras.Optimizer] = []
        self.gradients: dict[str, tf.Tensor] = {}
        self._graph = tf.compat.v1.get_default_graph()
        self._latest: tf.Tensor | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with keras_hooks.around_optimizers(self._scale_loss, self._apply):
            yield
        self.undo_unless_finite()

    def _scale_loss(self, stock: Callable[..., Any], optimizer: keras.Optimizer, loss: Any) -> Any:
        self._note(optimizer)
        self._check([loss])
        return stock(optimizer, loss)

    def _apply(
        self,
        stock: Callable[..., Any],
        optimizer: keras.Optimizer,
        gradients: Sequence[Any],
        variables: Sequence[Any],
    ) -> None:
        self._note(optimizer)
        if tf.compat.v1.get_default_graph() is self._graph:
            for variable, gradient in zip(variables, gradients, strict=True):
                self.gradients.setdefault(getattr(variable, "path", variable.name), gradient)

        def apply() -> None:
            stock(optimizer, gradients, variables)

        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        tf.cond(self._check(values), apply, lambda: None)

    def _note(self, optimizer: keras.Optimizer) -> None:
        if all(optimizer is not known for known in self.optimizers):
            self.optimizers.append(optimizer)

    def undo_unless_finite(self) -> None:
        """Puts back what the step assigns outside its optimizers, such as averages and metrics."""
        flag = self._graph.capture(all_finite().handle)
        before = {}
        for op in self._graph.get_operations():
            handle = op.inputs[0] if op.type in _ASSIGNMENTS else flag
            if handle is not flag and handle.ref() not in before:
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.inputs[1].dtype)
                graph_hooks.run_before(value.op, op)
                before[handle.ref()] = value

        def undo() -> None:
            for handle, value in before.items():
                tf.raw_ops.AssignVariableOp(resource=handle.deref(), value=value)

        tf.cond(self.applies(), lambda: None, undo)

    def applies(self) -> tf.Tensor:
        """Whether all is finite so far. It is reused, since each takes a copy from a GPU."""
        return all_finite().read_value() if self._latest is None else self._latest

    def _check(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        sums = [tf.reduce_sum(tf.cast(tf.stop_gradient(tensor), tf.float32)) for tensor in tensors]
        so_far = all_finite().read_value() & tf.math.is_finite(tf.reduce_sum(tf.stack(sums)))
        all_finite().assign(so_far)
        self._latest = so_far if so_far.graph is self._graph else None
        return so_far
