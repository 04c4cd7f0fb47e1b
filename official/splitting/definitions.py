"""Writes functions as TensorFlow's `FunctionDef`s, which another process can load."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from official.internals import graph_hooks
from official.splitting import importing
from official.splitting.graph import Function, Op, new_node, predecessors

_numbers = itertools.count()
# Keras compiles some convolutions, such as those in groups, for which a CPU has no other kernel.
_MAY_NEED_XLA = re.compile("Conv|Pool|Xla")


class Library:
    """Some functions, with all that they call."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}

    def add(self, function: Function, hint: str, **attributes: bool) -> str:
        """Returns the function's new name."""
        definition = graph_hooks.FunctionDef()
        name = definition.signature.name = f"{hint}_{next(_numbers)}"
        for attribute, value in attributes.items():
            definition.attr[attribute].b = value

        references = {}
        for index, tensor in enumerate(function.inputs):
            references[tensor] = f"input_{index}"
            dtype = tensor.dtype.as_datatype_enum
            definition.signature.input_arg.add(name=references[tensor], type=dtype)
            known = definition.arg_attr[index].attr["_output_shapes"].list.shape
            known.append(tensor.piece_shape.as_proto())

        names = {op: f"{op.node.name}/{index}" for index, op in enumerate(function.ops)}
        waits_for = predecessors(function.ops)
        for op in function.ops:
            node = definition.node_def.add()
            node.CopyFrom(self._node_of(op))
            node.name = names[op]
            node.input.extend(references[tensor] for tensor in op.inputs)
            node.input.extend(dict.fromkeys(f"^{names[each]}" for each in waits_for.get(op, ())))
            references.update(zip(op.outputs, _output_references(node), strict=True))
            if op.must_run or op.reads:  # A later stage that writes waits for these.
                definition.signature.is_stateful = True
                definition.signature.control_output.append(node.name)
                definition.control_ret[node.name] = node.name

        for index, tensor in enumerate(function.outputs):
            dtype = tensor.dtype.as_datatype_enum
            node = definition.node_def.add(name=f"result_{index}", op="Identity")
            node.input.append(references[tensor])
            node.attr["T"].type = dtype
            definition.signature.output_arg.add(name=f"output_{index}", type=dtype)
            definition.ret[f"output_{index}"] = f"{node.name}:output:0"
        self.definitions[name] = definition
        return name

    def _node_of(self, op: Op) -> Any:
        if op.needs_xla and _MAY_NEED_XLA.search(op.type):
            return self._compiled_call(op)
        if not op.on_shards:
            self._add_traced_callees(op.node)
            return op.node
        node = importing.standalone(op.node)
        for attribute, body in op.bodies.items():
            node.attr[attribute].func.name = self.add(body, attribute)
        if "output_shapes" in node.attr:
            del node.attr["output_shapes"].list.shape[:]
            node.attr["output_shapes"].list.shape.extend(
                t.piece_shape.as_proto() for t in op.outputs
            )
        return node

    def _compiled_call(self, op: Op) -> Any:
        inputs = [tensor.held_as(tensor.placement) for tensor in op.inputs]
        outputs = [tensor.held_as(tensor.placement) for tensor in op.outputs]
        alone = dataclasses.replace(op, inputs=inputs, outputs=outputs, needs_xla=False)
        name = self.add(Function(inputs, [alone], outputs), op.type, _XlaMustCompile=True)
        return new_node(
            "PartitionedCall",
            f={"func": {"name": name}},
            Tin={"list": {"type": [tensor.dtype.as_datatype_enum for tensor in inputs]}},
            Tout={"list": {"type": [tensor.dtype.as_datatype_enum for tensor in outputs]}},
            _XlaMustCompile={"b": True},
        )

    def _add_traced_callees(self, node: Any) -> None:
        for name in callees(node):
            if name not in self.definitions:
                definition = self.definitions[name] = graph_hooks.FunctionDef()
                definition.CopyFrom(graph_hooks.function_definition(name))
                for inner in definition.node_def:
                    inner.CopyFrom(importing.standalone(inner))
                    self._add_traced_callees(inner)


def callees(node: Any) -> Iterator[str]:
    """The names of the functions that a `NodeDef` calls."""
    if graph_hooks.op_definition(node.op) is None:
        yield node.op
    yield from (function.name for function in _named_functions(node))


def rename_callees(node: Any, rename: Callable[[str], str]) -> None:
    if graph_hooks.op_definition(node.op) is None:
        node.op = rename(node.op)
    for function in _named_functions(node):
        function.name = rename(function.name)


def _named_functions(node: Any) -> Iterator[Any]:
    for name, attribute in node.attr.items():
        if not name.startswith("_"):
            yield from [attribute.func] if attribute.HasField("func") else attribute.list.func


def _output_references(node: Any) -> Iterator[str]:
    for argument in graph_hooks.op_definition(node.op).output_arg:
        count = 1
        if argument.number_attr:
            count = node.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        yield from (f"{node.name}:{argument.name}:{index}" for index in range(count))
