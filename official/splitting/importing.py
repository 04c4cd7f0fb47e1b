"""Reads a traced graph. Calls are inlined, and each op learns its shapes and its state."""

import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.internals import graph_hooks
from official.splitting import shapes
from official.splitting.graph import Function, Op, Tensor, constant

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "PlaceholderWithDefault")
_MEASURES = ("Shape", "ShapeN", "Size")
_READING = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"),
}
# TensorFlow calls these stateful, but they give the same each time.
_REPEATABLE = ("Assert", "CheckNumerics", "CudnnRNN", "Stateless")


def read(graph: tf.Graph, inputs: Sequence[Tensor]) -> Function:
    """Returns the graph of a concrete function.

    Args:
        graph: It must outlive the result, which names its inner functions.
        inputs: One for each of its arguments and captures, with its shape in an example batch.
    """
    reader = _Reader()
    outputs = reader.inline(graph, inputs)
    return Function(list(inputs), reader.ops, outputs)


def standalone(node: Any) -> Any:
    """A copy of a `NodeDef` that fits any device, and computes the same on each."""
    copy = tf.compat.v1.NodeDef(name=node.name, op=node.op, input=node.input, attr=node.attr)
    for name in ("_class", "_output_shapes"):
        copy.attr.pop(name, None)
    if "seed2" in copy.attr and not (copy.attr["seed"].i or copy.attr["seed2"].i):
        copy.attr["seed"].i = secrets.randbits(62)  # Else each replica would choose its own.
    return copy


class _Reader:
    def __init__(self) -> None:
        self.ops: list[Op] = []

    def inline(self, graph: tf.Graph, inputs: Sequence[Tensor], xla: bool = False) -> list[Tensor]:
        ours = {theirs.name: tensor for theirs, tensor in zip(graph.inputs, inputs, strict=True)}
        for op in _in_order(graph):
            if op.type in ("Placeholder", "NoOp"):
                continue
            outputs = self._add(op, [ours[tensor.name] for tensor in op.inputs], xla)
            for theirs, tensor in zip(op.outputs, outputs, strict=True):
                self._learn(tensor, theirs.shape)
                ours[theirs.name] = tensor
        return [ours[tensor.name] for tensor in graph.outputs]

    def _add(self, traced: tf.Operation, inputs: list[Tensor], xla: bool) -> list[Tensor]:
        node = traced.node_def
        if node.op in _ALIASES:
            return inputs
        if node.op in _CALLS or graph_hooks.op_definition(node.op) is None:
            callee = graph_hooks.function_graph(traced, "f" if node.op in _CALLS else None)
            is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
            return self.inline(callee, inputs, xla or is_compiled)

        outputs = [Tensor(tensor.dtype, tf.TensorShape(None)) for tensor in traced.outputs]
        for theirs, tensor in zip(traced.outputs, outputs, strict=True):
            self._learn(tensor, theirs.shape)
        op = Op(standalone(node), inputs, outputs, needs_xla=xla)
        del op.node.input[:]
        if (sizes := self._as_constants(op)) is not None:
            self.ops += sizes
            return [each.outputs[0] for each in sizes]
        self.ops.append(op)
        if op.type in LOOPS:
            return self._complete_loop(op, traced)
        if op.type in BRANCHES:
            self._complete_branch(op, traced)
        else:
            _note_state(op)
            shapes.infer(op)
        return outputs

    def _learn(self, tensor: Tensor, static: tf.TensorShape) -> None:
        if tensor.dtype in (tf.variant, tf.resource):
            tensor.static = tf.TensorShape([])
            return
        if not tensor.static.is_fully_defined() and tensor.static.is_compatible_with(static):
            tensor.static = tensor.static.merge_with(static)
            tensor.shape = shapes.merged(tensor.shape, shapes.shape_of(static))

    def _as_constants(self, op: Op) -> list[Op] | None:
        """A shape that is the same in every batch need not wait for its tensor."""
        is_fixed = op.type in _MEASURES and all(
            tensor.static.is_fully_defined() and tensor.dtype != tf.variant for tensor in op.inputs
        )
        if not (is_fixed or (op.type == "Rank" and op.inputs[0].shape is not None)):
            return None
        return [constant(shapes.value_of(tensor), tensor.dtype) for tensor in op.outputs]

    def _complete_loop(self, op: Op, traced: tf.Operation) -> list[Tensor]:
        """Returns the loop's results, of which those that it does not change are its inputs."""
        graph = graph_hooks.function_graph(traced, "body")
        is_unchanged = [_is_alias(*pair) for pair in zip(graph.outputs, graph.inputs, strict=True)]
        arguments = []
        for start, declared, stays in zip(op.inputs, graph.inputs, is_unchanged, strict=True):
            if stays:
                arguments.append(_as_argument(start))
                continue
            # A variable of the loop may grow, unless its declared shape forbids that.
            arguments.append(Tensor(start.dtype, declared.shape, start.shape))
            if start.dtype == tf.variant:
                arguments[-1].value = start.value
                arguments[-1].op = start.op  # That tells the length of a list, for a moment.
        body = read(graph, arguments)
        while grown := [a for a, b in zip(arguments, body.outputs, strict=True) if _grows(a, b)]:
            for argument in grown:
                argument.shape = shapes.shape_of(argument.static)
            body = read(graph, arguments)
        for argument in arguments:
            argument.op = None
        condition = graph_hooks.function_graph(traced, "cond")
        copies = [dataclasses.replace(argument) for argument in arguments]
        op.bodies = {"body": body, "cond": read(condition, copies)}
        _note_inner_state(op, op.inputs)

        for output, argument, result in zip(op.outputs, arguments, body.outputs, strict=True):
            if output.dtype == tf.variant:
                output.shape, output.value = result.shape, result.value
            elif argument.shape == result.shape:
                output.shape = shapes.merged(output.shape, result.shape)
        ends = zip(op.inputs, op.outputs, is_unchanged, strict=True)
        return [start if stays else end for start, end, stays in ends]

    def _complete_branch(self, op: Op, traced: tf.Operation) -> None:
        for name in ("then_branch", "else_branch"):
            arguments = [_as_argument(tensor) for tensor in op.inputs[1:]]
            graph = graph_hooks.function_graph(traced, name)
            op.bodies[name] = read(graph, arguments)
        _note_inner_state(op, op.inputs[1:])
        results = [body.outputs for body in op.bodies.values()]
        for output, first, second in zip(op.outputs, *results, strict=True):
            if output.dtype == tf.variant or first.shape == second.shape:
                output.shape = shapes.merged(first.shape, second.shape)


def _as_argument(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dtype, tensor.static, tensor.shape, value=shapes.value_of(tensor))


def _grows(argument: Tensor, result: Tensor) -> bool:
    """Whether the example's shape holds only for the first turn of a loop."""
    is_declared = argument.shape == shapes.shape_of(argument.static)
    is_container = argument.dtype in (tf.variant, tf.resource)
    return not (is_declared or is_container) and argument.shape != result.shape


def _is_alias(tensor: tf.Tensor, of: tf.Tensor) -> bool:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor is of


def _note_state(op: Op) -> None:
    handles = frozenset(tensor for tensor in op.inputs if tensor.dtype == tf.resource)
    if op.type in _READING:
        op.reads = handles
    elif graph_hooks.op_definition(op.type).is_stateful and not op.type.startswith(_REPEATABLE):
        op.writes = handles or frozenset([None])
    elif "token" in op.node.attr or op.attribute("dropout").f:  # Python, or cuDNN's own draws.
        op.writes = frozenset([None])


def _note_inner_state(op: Op, passed: Sequence[Tensor]) -> None:
    for body in op.bodies.values():
        outer: dict[Tensor | None, Tensor] = dict(zip(body.inputs, passed, strict=True))
        for inner in body.ops:
            op.reads |= {outer[state] for state in inner.reads if state in outer}
            op.writes |= {outer.get(state) for state in inner.writes}


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """The ops as they were made, but after their inputs: a loop's gradient gives it new ones."""
    done: dict[tf.Operation, None] = {}

    def visit(op: tf.Operation) -> None:
        if op not in done:
            for earlier in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
                visit(earlier)
            done[op] = None

    for op in graph.get_operations():
        visit(op)
    return list(done)
