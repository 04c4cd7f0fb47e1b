"""Estimates the work of a split graph, and the part of it that every replica repeats."""

import collections
from typing import NamedTuple

import tensorflow as tf

from official.splitting import importing, shapes
from official.splitting.graph import Function, Op, Tensor
from official.splitting.plans import Unknown
from official.splitting.rules import arithmetic
from official.splitting.splitter import PRODUCTS

_MULTIPLICATIONS_A_VALUE = 20  # About as many take the time in which an op writes one value.


class Costs(NamedTuple):
    """Of one step, on the example batch."""

    repeated_share: float  # Of all work, what each replica does for all rows of the batch.
    culprit: str  # The layer or op with the most of that.


def of(graph: Function, with_rows: set[Tensor]) -> Costs:
    """`with_rows` is that of the graph's `Splitter`."""
    by_layer = collections.Counter[str]()
    total = 0
    for op in graph.ops:
        if (source := op.source) is None:
            continue
        work = _work(source)
        total += work
        if not op.on_shards and not op.writes and with_rows & {*source.inputs, *source.outputs}:
            by_layer[_layer_of(source)] += work
    culprit = max(by_layer, key=by_layer.__getitem__, default="")
    share = by_layer.total() / max(total, 1)
    return Costs(share, culprit)


def _work(op: Op) -> int:
    """In multiplications."""
    if op.bodies:
        return _trips(op) * sum(_work(each) for body in op.bodies.values() for each in body.ops)
    values = sum(shapes.size(t.shape) for t in op.outputs if t.dtype != tf.variant)
    return _multiplications(op) + _MULTIPLICATIONS_A_VALUE * values


def _trips(op: Op) -> int:
    if op.type not in importing.LOOPS:
        return 1
    lists = [tensor.shape for tensor in op.inputs if tensor.dtype == tf.variant]
    return max((shape[0] or 1 for shape in lists if shape), default=1)


def _multiplications(op: Op) -> int:
    if not op.type.startswith(PRODUCTS):
        return 0
    if "Conv" in op.type:
        kernel = (op.outputs[0] if "Filter" in op.type else op.inputs[1]).shape or ()
        convolved = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
        window = kernel[:2] if "Depthwise" in op.type else kernel[:-1]
        return shapes.size(convolved.shape) * shapes.size(window)
    try:
        terms = arithmetic.product(op).inputs
    except Unknown:
        return 0
    lengths = {
        label: length
        for labels, tensor in zip(terms, op.inputs, strict=True)
        for label, length in zip(labels, tensor.shape or (), strict=True)
    }
    return shapes.size(tuple(lengths.values()))


def _layer_of(op: Op) -> str:
    """Keras names an op after the model and the layers that it is in."""
    *scopes, name = op.node.name.removeprefix("gradient_tape/").split("/")
    return "/".join(scopes[:3]) or name
