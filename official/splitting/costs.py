"""Estimates the work of a split graph, and the part of it that every replica repeats."""

import collections
from typing import NamedTuple

import tensorflow as tf

from official.splitting import importing, shapes
from official.splitting.graph import Function, Op, Tensor
from official.splitting.plans import Unknown
from official.splitting.rules import arithmetic
from official.splitting.splitter import ALL_REDUCE, PRODUCTS

_MULTIPLICATIONS_A_VALUE = 20  # About as many take the time in which an op writes one value.


class Costs(NamedTuple):
    """Of one step, on the example batch."""

    shared_multiplications: int  # In products and convolutions, over all shards.
    repeated_multiplications: int  # On each replica.
    largest_sent: int  # The values of the largest tensor that is all-reduced.
    repeated_share: float  # Of all work, what each replica does for all rows of the batch.
    culprit: str  # The layer or op with the most of that.


def of(graph: Function, with_rows: set[Tensor]) -> Costs:
    """`with_rows` is that of the graph's `Splitter`."""
    multiplications = collections.Counter[bool]()
    by_layer = collections.Counter[str]()
    total = 0
    for op in graph.ops:
        if (source := op.source) is None:
            continue
        products, work = _work(source)
        multiplications[op.on_shards] += products
        total += work
        if not op.on_shards and not op.writes and with_rows & {*source.inputs, *source.outputs}:
            by_layer[_layer_of(source)] += work
    culprit = max(by_layer, key=by_layer.__getitem__, default="")
    share = by_layer.total() / max(total, 1)
    sent = max(
        (shapes.size(op.inputs[0].shape) for op in graph.ops if op.type == ALL_REDUCE), default=0
    )
    return Costs(multiplications[True], multiplications[False], sent, share, culprit)


def _work(op: Op) -> tuple[int, int]:
    """The multiplications of its products, and all of its work in that unit."""
    if op.bodies:
        inner = [_work(each) for body in op.bodies.values() for each in body.ops]
        times = _trips(op) if op.type in importing.LOOPS else 1
        return times * sum(each[0] for each in inner), times * sum(each[1] for each in inner)
    products = _multiplications(op) if op.type.startswith(PRODUCTS) else 0
    values = sum(shapes.size(t.shape) for t in op.outputs if t.dtype != tf.variant)
    return products, products + _MULTIPLICATIONS_A_VALUE * values


def _trips(loop: Op) -> int:
    lists = [tensor.shape for tensor in loop.inputs if tensor.dtype == tf.variant]
    return max((shape[0] or 1 for shape in lists if shape), default=1)


def _multiplications(op: Op) -> int:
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
