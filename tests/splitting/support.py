"""Runs a function of a batch whole, and split over shards in this process."""

import collections
import contextlib
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from official.distribute.process_group import ProcessGroup
from official.internals import graph_hooks
from official.splitting import compiler, costs, importing
from official.splitting.execution import DistributedRun, Sharding
from official.splitting.graph import Tensor
from official.splitting.placements import ROWS
from official.splitting.shapes import size
from official.splitting.splitter import ALL_REDUCE
from official.splitting.stages import Tuning


def all_ops(graph):
    """With those in its loops and branches."""
    for op in graph.ops:
        yield op
        for body in op.bodies.values():
            yield from all_ops(body)


def multiplications(op):
    inner = [multiplications(each) for body in op.bodies.values() for each in body.ops]
    return costs._trips(op) * sum(inner) if inner else costs._multiplications(op)


@contextlib.contextmanager
def counting():
    """Yields a list that gets the counts of each graph that is split meanwhile."""
    found, estimate = [], costs.of

    def count(graph, with_rows):
        products = collections.Counter()
        for op in graph.ops:
            products[op.on_shards] += multiplications(op.source) if op.source else 0
        sent = [size(op.inputs[0].shape) for op in graph.ops if op.type == ALL_REDUCE]
        found.append(Counts(products[True], products[False], max(sent, default=0)))
        return estimate(graph, with_rows)

    with mock.patch.object(costs, "of", count):
        yield found


class Counts(NamedTuple):
    shared_multiplications: int  # In products and convolutions, over all shards.
    repeated_multiplications: int  # On each replica.
    largest_sent: int  # The values of the largest tensor that is all-reduced.


class Split:
    """`function` takes arrays with a row an example, and returns a list of tensors.

    With `varying`, all axes but the first and the last have sizes that the graph does not know.
    """

    def __init__(self, function, arrays, bounds, varying=False, ordered=False, **tuning):
        def spec(array):
            shape = list(array.shape)
            if varying:
                shape[1:-1] = [None] * len(shape[1:-1])
            return tf.TensorSpec(shape, array.dtype)

        specs = list(map(spec, arrays))
        self.whole = tf.function(function, autograph=False).get_concrete_function(*specs)
        shapes = {id(v.handle): tuple(v.shape) for v in self.whole.variables}
        captured = self.whole.captured_inputs
        inputs = [Tensor(s.dtype, s.shape, a.shape) for s, a in zip(specs, arrays, strict=True)]
        inputs += [Tensor(c.dtype, c.shape, shapes.get(id(c), tuple(c.shape))) for c in captured]
        self.graph = importing.read(self.whole.graph, inputs).pruned()
        groups = tuning.pop("groups", False)
        with counting() as counts:
            self.program, self.costs = compiler.split(
                self.graph, [ROWS] * len(arrays), bounds[-1], Tuning(**tuning), groups
            )
        [self.counts] = counts
        for content in self.program.functions:
            graph_hooks.add_function(graph_hooks.FunctionDef.FromString(content))
        self._sharding = Sharding(bounds, 1, ordered, is_serial=tuning.get("recomputes", False))
        pieces = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in specs]
        process_group = ProcessGroup(tf.distribute.get_strategy())
        self._run = DistributedRun(self.program, self._sharding, process_group, pieces, [captured])

    def __call__(self, arrays):
        rows = map(self._sharding.rows_of, self._sharding.shards_of(0))
        outputs, _ = self._run([[[tf.constant(array[own]) for array in arrays] for own in rows]])
        return outputs

    def assert_as_whole(self, arrays, tolerance=1e-4):
        expected = self.whole(*map(tf.constant, arrays))
        for actual, reference in zip(self(arrays), expected, strict=True):
            assert (actual.dtype, actual.shape) == (reference.dtype, reference.shape)
            scale = max(np.abs(np.float64(reference)).max(initial=0), 1e-2)
            np.testing.assert_allclose(
                np.float64(actual), np.float64(reference), 0, tolerance * scale
            )


def with_gradients(function, weights=()):
    """Returns sums that depend on each value and its place: of the output, and of all gradients.

    So nothing of the batch's size has to be gathered to compare them.
    """

    def checksum(tensor):
        tensor = tf.cast(tf.convert_to_tensor(tensor), tf.float32)
        return tf.reduce_sum(tensor * tf.random.stateless_normal(tf.shape(tensor), [1, 2]))

    def step(*arrays):
        floats = [array for array in arrays if array.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = [tf.cast(each, tf.float32) for each in tf.nest.flatten(function(*arrays))]
            total = tf.add_n([checksum(each + tf.sin(each)) for each in outputs])
        own = [w.value if isinstance(w, keras.Variable) else w for w in weights]
        gradients = tape.gradient(total, [*floats, *own])
        return [total, *(checksum(each) for each in gradients if each is not None)]

    return step
