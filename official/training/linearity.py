"""Reads from a traced graph how a figure of a batch follows from the same figure of its parts.

A loss may be a sum over the examples, a mean, or neither, as Dice over a flattened batch is. Trying
it on data cannot tell: a mean over the labelled pixels looks like a plain mean until a batch has an
unlabelled one. So this follows the ops, and takes whatever it does not know for coupled.

The graph must have been traced for any number of examples, on the first axis of each input.
"""

import enum
import math
from collections.abc import Iterable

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


_ELEMENTWISE = _names("""
    Abs Acos Add AddN AddV2 Asin Atan Atan2 BiasAdd Bitcast BitwiseAnd BroadcastTo Cast Ceil
    CheckNumerics ClipByValue Cos Cosh Div DivNoNan Elu EnsureShape Equal Erf Exp Expm1 Fill Floor
    FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow
    RealDiv Reciprocal Relu Round Rsqrt Select SelectV2 Sigmoid Sign Sin Sinh Softplus Sqrt Square
    SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike
""")
# If the result's first axis is the only one of unknown size, these have left the rows apart.
_WITHIN_ROWS = _names("""
    All Any ArgMax ArgMin AvgPool Conv2D DepthwiseConv2dNative ExpandDims InTopKV2 MatMul Max
    MaxPool Mean Min OneHot Pack Prod ResizeBilinear SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits Squeeze Sum Transpose Unpack
""")
_ALONG_LAST_AXIS = _names("LogSoftmax Softmax TopKV2")
_AXIS_INPUT = {"ConcatV2": -1, "Cumsum": 1, "Split": 0, "SplitV": 2}
_LINEAR = _names("""
    BroadcastTo Cast EnsureShape ExpandDims Identity Mean Neg Reshape Squeeze StopGradient
    StridedSlice Sum
""")
_ADDING = _names("Add AddN AddV2 Pack Sub")
_DIVIDING = _names("Div DivNoNan RealDiv")
_SHAPING = _names("Cast ConcatV2 Identity Pack Prod")


class Linearity:
    """Tells the kinds of a graph's tensors.

    Args:
        known: Tensors with their kinds, where the search ends. Without them it ends at any tensor
            of unknown size, which is trusted to be `ROWS`, as a model's activations are.
    """

    def __init__(self, known: Iterable[tuple[tf.Tensor, Kind]] | None = None) -> None:
        self._trusts_rows = known is None
        self._kinds = {tensor.ref(): kind for tensor, kind in known or ()}

    def of_figure(self, figure: tf.Tensor) -> Kind:
        """Returns `SUM`, `MEAN` or `COUPLED`."""
        kind = self._of(figure)
        return {Kind.FIXED: Kind.MEAN, Kind.COUNT: Kind.SUM, Kind.ROWS: Kind.COUPLED}.get(
            kind, kind
        )

    def of_increment(self, after: tf.Tensor, before: tf.Tensor) -> Kind:
        """The kind of what was added to `before`. A maximum or a moving average adds nothing."""
        terms = terms_added(after, before)
        kinds = {Kind.COUPLED} if terms is None else set(map(self.of_figure, terms))
        return Kind.COUPLED if len(kinds) > 1 else next(iter(kinds), Kind.SUM)

    def _of(self, tensor: tf.Tensor) -> Kind:
        if tensor.ref() not in self._kinds:
            self._kinds[tensor.ref()] = self._find(tensor)
        return self._kinds[tensor.ref()]

    def _find(self, tensor: tf.Tensor) -> Kind:
        op = tensor.op
        has_fixed_size = tensor.shape.is_fully_defined()
        if self._trusts_rows and not has_fixed_size:
            return Kind.ROWS
        if op.type == "Placeholder":  # It is an input, or a variable or constant from outside.
            return Kind.FIXED if has_fixed_size else Kind.COUPLED
        if op.type in ("Shape", "Size"):
            return self._of_sizes(op.inputs[0], slice(None))
        if op.type.endswith("Slice") and op.inputs[0].op.type == "Shape" and (axes := _slice(op)):
            return self._of_sizes(op.inputs[0].op.inputs[0], axes)

        sources = list(op.inputs)
        if op.type.endswith("CrossEntropyWithLogits"):  # Its wrapper's reshape loses the sizes.
            sources = [s.op.inputs[0] if s.op.type == "Reshape" else s for s in sources]
        inputs = [self._of(source) for source in sources]
        if set(inputs) <= {Kind.FIXED}:
            return Kind.FIXED
        if Kind.COUPLED in inputs:
            return Kind.COUPLED
        if not has_fixed_size:
            return Kind.ROWS if _keeps_rows_apart(tensor, inputs) else Kind.COUPLED
        return _of_total(tensor, inputs)

    def _of_sizes(self, tensor: tf.Tensor, axes: slice) -> Kind:
        shape = tensor.shape
        if shape.rank is None:
            return Kind.COUPLED
        unknown = [axis for axis in range(shape.rank)[axes] if shape[axis] is None]
        if not unknown or (self._trusts_rows and 0 not in unknown):
            return Kind.FIXED
        return Kind.COUNT if self._of(tensor) is Kind.ROWS else Kind.COUPLED


def terms_added(after: tf.Tensor, before: tf.Tensor) -> list[tf.Tensor] | None:
    """What was added to `before` to give `after`, or None if more than that was done."""
    if after is before:
        return []
    if after.op.type in ("AddV2", "Cast", "Identity"):
        for source in after.op.inputs:
            if (earlier := terms_added(source, before)) is not None:
                return earlier + [term for term in after.op.inputs if term is not source]
    return None


def _keeps_rows_apart(result: tf.Tensor, inputs: list[Kind]) -> bool:
    op, shape = result.op, result.shape
    if not (shape.rank and shape[1:].is_fully_defined()):
        return False
    takes_shape = op.type in ("BroadcastTo", "Fill", "Reshape")
    if not set(inputs) <= {Kind.FIXED, Kind.ROWS, Kind.COUNT if takes_shape else Kind.ROWS}:
        return False
    if op.type in _ALONG_LAST_AXIS:
        return shape.rank > 1
    if op.type in _AXIS_INPUT:
        return tf.get_static_value(op.inputs[_AXIS_INPUT[op.type]]) not in (None, 0, -shape.rank)
    match op.type:
        case "GatherV2":  # A table, such as class weights.
            return inputs[0] is Kind.FIXED
        case "Reshape":  # A row may be cut up, and put together again by the batch's own shape.
            old, new = math.prod(op.inputs[0].shape[1:]), math.prod(shape[1:])
            return inputs[1] is Kind.COUNT or old % max(new, 1) == 0
        case "StridedSlice":
            strides = tf.get_static_value(op.inputs[3])
            takes_all = op.get_attr("begin_mask") & op.get_attr("end_mask") & 1
            after_ellipsis = op.get_attr("ellipsis_mask") & 1 and _ellipsis_covers_rows(op)
            return strides is not None and bool((takes_all and strides[0] == 1) or after_ellipsis)
    return op.type in _ELEMENTWISE | _WITHIN_ROWS


def _ellipsis_covers_rows(op: tf.Operation) -> bool:
    later_axes = op.inputs[1].shape[0] - 1 - op.get_attr("new_axis_mask").bit_count()
    return bool(later_axes < op.inputs[0].shape.rank)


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
