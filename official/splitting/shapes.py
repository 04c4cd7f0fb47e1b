"""Works out the shapes in one example batch, and the small tensors that follow from them.

Where lengths vary, a traced graph knows few shapes: even the axes over which a gradient is summed
are computed as it runs. Rules decide by the example, and emit ops that fit any length.
"""

import math

import numpy as np
import tensorflow as tf

from official.internals import graph_hooks
from official.splitting.graph import Op, Shape, Tensor

_MOST_VALUES = 64  # Larger tensors are no shapes, axes or offsets.


def shape_of(static: tf.TensorShape) -> Shape | None:
    return None if static.rank is None else tuple(static.as_list())


def is_known(shape: Shape | None) -> bool:
    return shape is not None and None not in shape


def size(shape: Shape | None) -> int:
    """The number of elements, with 1 for each size that is not known."""
    return math.prod(1 if length is None else length for length in shape or ())


def merged(first: Shape | None, second: Shape | None) -> Shape | None:
    """What the two know together. Where they disagree, the size is not known."""
    if first is None or second is None:
        return second if first is None else first
    if len(first) != len(second):
        return None
    pairs = zip(first, second, strict=True)
    return tuple(b if a is None else a if b in (None, a) else None for a, b in pairs)


def infer(op: Op) -> None:
    """Completes the shapes of an op's outputs, from those of its inputs."""
    if all(is_known(tensor.shape) for tensor in op.outputs):
        return
    shapes = _of_containers(op) or [shape_of(output.shape) for output in _stand_in(op)]
    for tensor, shape in zip(op.outputs, shapes, strict=False):
        tensor.shape = merged(tensor.shape, shape)


def value_of(tensor: Tensor) -> np.ndarray | None:
    """None if it depends on more than constants and shapes, or is large."""
    is_small = is_known(tensor.shape) and size(tensor.shape) <= _MOST_VALUES
    may_be_found = tensor.dtype != tf.variant and (is_small or _may_be_a_shape(tensor))
    if tensor.value is None and tensor.op and may_be_found:
        value = _evaluate(tensor.op, tensor.op.outputs.index(tensor))
        tensor.value = None if value is None else np.asarray(value)
    return tensor.value


def _may_be_a_shape(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and tensor.shape in (None, (None,))


def _evaluate(op: Op, index: int) -> object:
    match op.type:
        case "Const":
            return tf.make_ndarray(op.attribute("value").tensor)
        case "Shape" | "ShapeN" | "VariableShape" | "Size" | "Rank":
            return _measure(op.type, op.inputs[index].shape, op.outputs[index].dtype)
        case "TensorListLength" | "TensorListElementShape":
            stacked = op.inputs[0].shape or (None, None)
            is_length = op.type == "TensorListLength"
            found = _measure("Shape", stacked[:1] if is_length else stacked[1:], tf.int32)
            return found[0] if is_length and found is not None else found
        case "TensorListPopBack" if index == 1:  # A loop hands shapes to its gradient this way.
            return op.inputs[0].value
    is_plain = not (op.reads or op.writes or op.bodies)
    if is_plain and all(value_of(tensor) is not None for tensor in op.inputs):
        outputs = _stand_in(op)
        return graph_hooks.evaluate(outputs[index]) if outputs else None
    return None


def _measure(op_type: str, shape: Shape | None, dtype: tf.DType) -> np.ndarray | None:
    if shape is None or (op_type != "Rank" and None in shape):
        return None
    measure = {"Rank": len(shape), "Size": size(shape)}.get(op_type, shape)
    return np.array(measure, dtype.as_numpy_dtype)


def _stand_in(op: Op) -> list[tf.Tensor]:
    """The op's outputs in a graph of its own, on inputs of the example's shapes and values."""
    if op.bodies or any(t.dtype in (tf.variant, tf.resource) for t in (*op.inputs, *op.outputs)):
        return []
    values = [value_of(tensor) for tensor in op.inputs]
    with tf.Graph().as_default():
        inputs = [
            tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
            if value is None
            else tf.constant(value, tensor.dtype)
            for tensor, value in zip(op.inputs, values, strict=True)
        ]
        try:
            made = graph_hooks.create_op(op.node, inputs, [tensor.dtype for tensor in op.outputs])
        except ValueError:  # It may be in a branch that such a batch does not take.
            return []
    return list(made.outputs)


def _of_containers(op: Op) -> list[Shape | None] | None:
    """For ops on tensor lists, optionals and variables, of which TensorFlow knows too little."""
    shapes = [tensor.shape for tensor in op.inputs]
    first = shapes[0] if shapes else None
    element = first[1:] if first else None
    match op.type:
        case "TensorListReserve" | "EmptyTensorList":
            sizes, count = map(value_of, op.inputs)
            if sizes is None or not sizes.ndim:
                return [None]
            length = int(count) if count is not None and op.type == "TensorListReserve" else None
            return [(length, *(None if n < 0 else int(n) for n in sizes))]
        case "TensorListSetItem" | "TensorListPushBack":
            if op.type == "TensorListPushBack":
                op.outputs[0].value = value_of(op.inputs[1])
            length = first[0] if first else _reserved_length(op.inputs[0])
            return [None if shapes[-1] is None else (length, *shapes[-1])]
        case "TensorListResize" if element is not None:
            count = value_of(op.inputs[1])
            return [(None if count is None else int(count), *element)]
        case "TensorListGetItem":
            return [element]
        case "TensorListPopBack":
            return [first, element]
        case "TensorListFromTensor" | "TensorListStack" | "OptionalGetValue" | "ReadVariableOp":
            return [first]
        case "OptionalFromValue" | "ZerosLike" | "AddN" if op.outputs[0].dtype == tf.variant:
            return [next(filter(None, shapes), first)]
        case "ResourceGather" if element is not None and shapes[1] is not None:
            return None if op.attribute("batch_dims").i else [(*shapes[1], *element)]
    return None


def _reserved_length(tensors: Tensor) -> int | None:
    if tensors.op and tensors.op.type == "TensorListReserve":
        count = value_of(tensors.op.inputs[1])
        return None if count is None else int(count)
    return None
