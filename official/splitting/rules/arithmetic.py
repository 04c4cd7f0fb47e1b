"""Ops on each element, reductions, products and random numbers."""

import dataclasses
import functools
import string

import tensorflow as tf

from official.splitting import pieces, shapes
from official.splitting.graph import Op, Tensor
from official.splitting.placements import PARTIAL, REPLICATED, ROWS
from official.splitting.plans import (
    Equation,
    Labels,
    Lead,
    OpPlan,
    axes_in,
    equation,
    labels_but,
    rank,
    rule,
    sizes,
)

# If the inputs at these positions are parts, so are the outputs. The others must be whole.
LINEAR = {
    **dict.fromkeys(["Add", "AddN", "AddV2", "Sub", "Pack"], slice(None)),
    **dict.fromkeys(["Neg", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Pad"], slice(1)),
    **dict.fromkeys(["Slice", "StridedSlice", "Sum", "Unpack", "ZerosLike"], slice(1)),
    "ConcatV2": slice(-1),
    "StridedSliceGrad": slice(4, 5),
}


@rule("""
    Abs Acos Acosh AddN Asin Asinh Atan Atanh Cast Ceil CheckNumerics Cos Cosh Digamma Elu EluGrad
    Erf Erfc Erfinv Exp Expm1 Floor Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Lgamma
    Log Log1p LogicalNot Neg OnesLike Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint
    Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square Tan Tanh TanhGrad ZerosLike Bucketize
""")
def all_alike(op: Op, lead: Lead) -> OpPlan:
    """All of its tensors have one shape."""
    return OpPlan([lead.cut] * len(op.inputs), [lead.cut] * len(op.outputs))


@equation("""
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Div DivNoNan Equal FloorDiv FloorMod
    Greater GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul
    MulNoNan NotEqual Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference Sub Xdivy Xlog1py
    Xlogy
""")
def broadcasting(op: Op) -> Equation:
    count = max(map(rank, op.inputs))
    return Equation([broadcast_labels(tensor, count) for tensor in op.inputs], [range(count)])


def broadcast_labels(tensor: Tensor, result_rank: int) -> Labels:
    first = result_rank - rank(tensor)
    return [None if size == 1 else first + axis for axis, size in enumerate(sizes(tensor))]


@equation("Select")
def select(op: Op) -> Equation:
    """Its condition may have the first axis alone."""
    return Equation([labels_but(tensor) for tensor in op.inputs], [labels_but(op.outputs[0])])


def _reduction(op: Op, sums: bool) -> Equation:
    axes, labels = axes_in(op.inputs[1], op.inputs[0]), labels_but(op.inputs[0])
    keeps = op.attribute("keep_dims").b
    result = [None if axis in axes else axis for axis in labels if keeps or axis not in axes]
    return Equation([labels], [result], sums)


equation("Sum")(functools.partial(_reduction, sums=True))
equation("All Any ArgMax ArgMin Max Min Prod")(functools.partial(_reduction, sums=False))


@rule("Mean")
def mean(op: Op, lead: Lead) -> OpPlan | None:
    plan = _reduction(op, sums=op.inputs[0].dtype.is_floating).plan(op, lead)
    if plan and plan.outputs == [PARTIAL]:
        weighted = functools.partial(pieces.part_of_mean, keeps=op.attribute("keep_dims").b)
        return dataclasses.replace(plan, instead=weighted)
    return plan


@equation("L2Loss")
def sum_of_squares(op: Op) -> Equation:
    return Equation([labels_but(op.inputs[0])], [()], sums=True)


@equation("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def along_axes(op: Op) -> Equation:
    labels = labels_but(op.inputs[0], axes_in(op.inputs[-1], op.inputs[0]))
    return Equation([labels], [labels])


@equation("Softmax LogSoftmax TopKV2")
def along_the_last_axis(op: Op) -> Equation:
    labels = labels_but(op.inputs[0], [-1])
    return Equation([labels], [labels] * len(op.outputs))


@equation("""
    Cholesky MatrixBandPart MatrixDeterminant MatrixDiagPartV3 MatrixInverse LogMatrixDeterminant
""")
def on_each_matrix(op: Op) -> Equation:
    labels = range(rank(op.inputs[0]) - 2)
    return Equation([labels], [labels] * len(op.outputs))


@equation("BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul")
def product(op: Op) -> Equation:
    if op.type == "Einsum":
        operands, result = op.attribute("equation").s.decode().split("->")
        terms = operands.split(",")
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        left, right = (op.attribute(flag).b for flag in flags)
        terms, result = ["...ki" if left else "...ik", "...jk" if right else "...kj"], "...ij"

    def spelled_out(term: str, tensor: Tensor) -> list[str | None]:
        """The axes of the ellipsis are numbered from its end. One of size 1 is broadcast."""
        count = rank(tensor) - len(term.replace("...", ""))
        letters = term.replace("...", string.digits[:count][::-1])
        pairs = zip(letters, sizes(tensor), strict=True)
        return [None if size == 1 else letter for letter, size in pairs]

    inputs = [spelled_out(term, tensor) for term, tensor in zip(terms, op.inputs, strict=True)]
    return Equation(inputs, [spelled_out(result, op.outputs[0])], sums=True)


@rule("StatelessRandomNormalV2 StatelessRandomUniformV2")
def random_numbers(op: Op, lead: Lead) -> OpPlan | None:
    dtype, algorithm = op.outputs[0].dtype, shapes.value_of(op.inputs[3])
    is_threefry = algorithm is not None and algorithm == tf.random.Algorithm.THREEFRY.value
    if lead.position != len(op.inputs) or lead.cut != ROWS or dtype == tf.float64 or is_threefry:
        return None
    return OpPlan(
        [REPLICATED] * 4, [ROWS], functools.partial(pieces.draw, op_type=op.type, dtype=dtype)
    )
