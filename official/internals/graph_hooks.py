"""The private parts of TensorFlow with which traced graphs are read and put together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import function_def_to_graph, op_def_registry, tensor_util
from tensorflow.python.ops import script_ops

from official import internals

HOOKS = {
    tf: ["Graph._create_op_internal", "Operation._add_control_input"],
    context: ["Context.add_function_def", "Context.get_function_def", "Context.remove_function"],
    function_def_to_graph: ["function_def_to_graph"],
    op_def_registry: ["get"],
    script_ops: ["_py_funcs.insert"],
    tensor_util: ["try_evaluate_constant"],
}
internals.check(HOOKS)

FunctionDef = function_pb2.FunctionDef


def op_definition(op_type: str) -> Any:
    """The `OpDef`. It is None if `op_type` is the name of a function."""
    return op_def_registry.get(op_type)


def function_definition(name: str) -> Any:
    """The `FunctionDef` of a function that this process has traced, and still holds."""
    return context.context().get_function_def(name)


def function_graph(op: tf.Operation, attribute: str | None) -> tf.Graph:
    """The function that `op` names in this attribute, or that is its type."""
    name = op.get_attr(attribute).name if attribute else op.type
    # The graphs as they were traced know more shapes than their definitions.
    for cached in ("_body_graph", "_cond_graph", "_true_graph", "_false_graph"):
        graph = getattr(op, cached, None)
        if graph is not None and graph.name == name:
            return graph
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(function_definition(name))


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def create_op(node: Any, inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]) -> tf.Operation:
    """Adds an op of this `NodeDef`'s type and attributes to the current graph."""
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(node.op, inputs, dtypes, attrs=dict(node.attr))


def evaluate(tensor: tf.Tensor) -> np.ndarray | None:
    """The value of a tensor that follows from constants."""
    value = tf.get_static_value(tensor)
    return tensor_util.try_evaluate_constant(tensor) if value is None else value


def run_before(first: tf.Operation, second: tf.Operation) -> None:
    """Orders two ops of a function that is being traced, whichever was made first."""
    first.graph.experimental_acd_manager.run_independently(first)
    second._add_control_input(first)


def python_token(function: Callable[..., Any]) -> str:
    """What a `PyFunc` op calls `function` by. The caller must keep the function alive."""
    return str(script_ops._py_funcs.insert(function))


def all_nodes(graph: tf.Graph) -> list[Any]:
    """The `NodeDef`s of a graph, and of all functions that it calls."""
    definition = graph.as_graph_def()
    nested = [node for function in definition.library.function for node in function.node_def]
    return [*definition.node, *nested]
