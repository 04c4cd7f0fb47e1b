"""Reads from a traced graph how a figure of a batch follows from the same figure of its parts.

A task's loss may be a sum over the examples, a mean, or neither, as Dice over a flattened
batch is. This follows the ops from the last reduction on, and takes whatever it does not know for
coupled.

The graph must have been traced for any number of examples, on the first axis of each input.
"""

import enum
from typing import Any

import tensorflow as tf


class Kind(enum.StrEnum):
    """What a tensor is, as a function of the batch."""

    FIXED = enum.auto()  # The same for every batch.
    COUNT = enum.auto()  # Proportional to the number of examples, or a shape that holds that.
    ROWS = enum.auto()  # Its first axis is the examples', and each has its own values.
    SUM = enum.auto()  # The sum of what the parts give.
    MEAN = enum.auto()  # The mean of what the parts give, weighted by their sizes.
    COUPLED = enum.auto()  # None of these.


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _names("""
    BroadcastTo Cast EnsureShape ExpandDims Identity Mean Neg Reshape Squeeze StopGradient
    StridedSlice Sum
""")
_ADDING = _names("Add AddN AddV2 Pack Sub")
_DIVIDING = _names("Div DivNoNan RealDiv")
_SHAPING = _names("Cast ConcatV2 Identity Pack Prod")


class Linearity:
    """Tells the kinds of a graph's tensors. Any of unknown size is trusted to be `ROWS`."""

    def __init__(self) -> None:
        self._kinds: dict[Any, Kind] = {}

    def of_figure(self, figure: tf.Tensor) -> Kind:
        """Returns `SUM`, `MEAN` or `COUPLED`."""
        kind = self._of(figure)
        return {Kind.FIXED: Kind.MEAN, Kind.COUNT: Kind.SUM, Kind.ROWS: Kind.COUPLED}.get(
            kind, kind
        )

    def is_mean(self, figure: tf.Tensor) -> bool:
        """Whether it is certain to be a mean over the examples."""
        return self._of(figure) is Kind.MEAN

    def _of(self, tensor: tf.Tensor) -> Kind:
        if tensor.ref() not in self._kinds:
            self._kinds[tensor.ref()] = self._find(tensor)
        return self._kinds[tensor.ref()]

    def _find(self, tensor: tf.Tensor) -> Kind:
        op = tensor.op
        if not tensor.shape.is_fully_defined():
            return Kind.ROWS
        if op.type == "Placeholder":  # It is a variable or a constant from outside.
            return Kind.FIXED
        if op.type in ("Shape", "Size"):
            return self._of_sizes(op.inputs[0], slice(None))
        if op.type.endswith("Slice") and op.inputs[0].op.type == "Shape" and (axes := _slice(op)):
            return self._of_sizes(op.inputs[0].op.inputs[0], axes)

        inputs = list(map(self._of, op.inputs))
        if set(inputs) <= {Kind.FIXED}:
            return Kind.FIXED
        if Kind.COUPLED in inputs:
            return Kind.COUPLED
        return _of_total(tensor, inputs)

    def _of_sizes(self, tensor: tf.Tensor, axes: slice) -> Kind:
        shape = tensor.shape
        if shape.rank is None:
            return Kind.COUPLED
        unknown = [axis for axis in range(shape.rank)[axes] if shape[axis] is None]
        return Kind.COUNT if 0 in unknown else Kind.FIXED


def _of_total(result: tf.Tensor, inputs: list[Kind]) -> Kind:
    """For a tensor that depends on the batch, and has no axis for its examples."""
    op = result.op
    varying = [kind for kind in inputs if kind is not Kind.FIXED]
    if varying == [Kind.ROWS]:
        reductions = {"Sum": Kind.SUM, "L2Loss": Kind.SUM, "Mean": Kind.MEAN}
        return reductions.get(op.type, Kind.COUPLED)
    if Kind.ROWS in varying:
        return Kind.COUPLED
    if varying == [Kind.COUNT] and op.type in _SHAPING:
        return Kind.COUNT

    if op.type in _ADDING:
        terms = zip(op.inputs, inputs, strict=True)
        kinds = {kind for term, kind in terms if not _is_zero(term)}
        if kinds <= {Kind.MEAN, Kind.FIXED}:
            return Kind.MEAN
        return Kind.SUM if kinds <= {Kind.SUM, Kind.COUNT} else Kind.COUPLED
    if op.type == "Mul" and set(inputs) == {Kind.MEAN, Kind.COUNT}:
        return Kind.SUM
    if op.type in _DIVIDING and inputs == [Kind.SUM, Kind.COUNT]:
        return Kind.MEAN

    rounds = op.inputs[0].dtype.is_floating and not result.dtype.is_floating
    scales_first = op.type in _LINEAR | _DIVIDING and inputs[0] is not Kind.FIXED
    picks_a_size = op.type == "StridedSlice" and inputs[0] is Kind.COUNT
    is_linear = (op.type == "Mul" or scales_first) and not (rounds or picks_a_size)
    return varying[0] if is_linear and len(varying) == 1 else Kind.COUPLED


def _is_zero(tensor: tf.Tensor) -> bool:
    """Python's `sum` and Keras's regularizers start from it."""
    value = tf.get_static_value(tensor)
    return value is not None and not value.any()


def _slice(op: tf.Operation) -> slice | None:
    """What a `Slice` or `StridedSlice` takes of a vector, if that is known at tracing."""
    bounds = [_number(bound) for bound in op.inputs[1:]]
    match bounds:
        case [int(begin), int(size)]:
            return slice(begin, None if size < 0 else begin + size)
        case [int(begin), _, _] if op.get_attr("shrink_axis_mask"):
            return slice(begin, begin + 1 or None)
        case [int(begin), int(end), int(stride)]:
            start = None if op.get_attr("begin_mask") else begin
            return slice(start, None if op.get_attr("end_mask") else end, stride)
    return None


def _number(tensor: tf.Tensor) -> int | None:
    """The value of a single integer that is known at tracing, such as a rank less one."""
    if tensor.shape.num_elements() != 1:
        return None
    if (value := tf.get_static_value(tensor)) is not None:
        return int(value.item())
    match tensor.op.type, list(map(_number, tensor.op.inputs)):
        case "Pack", [int(number)]:
            return number
        case "Sub", [int(first), int(second)]:
            return first - second
    return None


def times_examples(
    figure: tf.Tensor, kind: Kind, examples: tf.Tensor, batch_size: tf.Tensor
) -> tf.Tensor:
    """A micro-batch's part of its batch's figure, times the batch size. Such parts add up."""
    return figure * tf.cast(batch_size if kind == Kind.SUM else examples, figure.dtype)
