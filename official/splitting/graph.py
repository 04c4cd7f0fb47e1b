"""A graph that is quick to build and to change. It has no control edges: its ops are in order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.splitting.placements import REPLICATED, Placement, Sharded

Shape = tuple[int | None, ...]


@dataclasses.dataclass(eq=False)
class Tensor:
    """Its shapes are those of the whole tensor, whatever its placement.

    Attributes:
        static: What is known of its shape in every batch.
        shape: Its shape in the example batch. For a tensor list that is the shape of the stacked
            elements, for an optional that of its content, and for a handle that of the variable.
        op: None for an input of its function.
        value: In the example batch, once `shapes.value_of` has found it.
    """

    dtype: tf.DType
    static: tf.TensorShape
    shape: Shape | None = None
    op: "Op | None" = None
    placement: Placement = REPLICATED
    value: np.ndarray | None = None

    def held_as(self, placement: Placement) -> "Tensor":
        """A new tensor of the same type and shape."""
        return Tensor(self.dtype, self.static, self.shape, placement=placement)

    @property
    def piece_shape(self) -> tf.TensorShape:
        """What is known of the shape on a shard."""
        if not isinstance(self.placement, Sharded) or not self.static.rank:
            return self.static
        sizes = self.static.as_list()
        sizes[self.placement.axis] = None
        return tf.TensorShape(sizes)


@dataclasses.dataclass(eq=False)
class Op:
    """An op with its place in a graph.

    Attributes:
        node: A `NodeDef` with its name, type and attributes.
        bodies: The functions of a loop or a branch, by the attribute that names each.
        reads: The handles of the variables and tables that it reads.
        writes: Those that it changes. None stands for any other state, such as Python's.
        needs_xla: It is from a function with `jit_compile`, and may have no other kernel.
        on_shards: It runs once for each shard.
        source: The op of the traced graph that it is a copy of.
    """

    node: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    bodies: dict[str, "Function"] = dataclasses.field(default_factory=dict)
    reads: frozenset[Tensor] = frozenset()
    writes: frozenset[Tensor | None] = frozenset()
    needs_xla: bool = False
    on_shards: bool = False
    source: "Op | None" = None

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            tensor.op = self

    @property
    def type(self) -> str:
        return str(self.node.op)

    @property
    def is_random(self) -> bool:
        return "Random" in self.type

    def attribute(self, name: str) -> Any:
        """The `AttrValue`. A missing one is empty."""
        return self.node.attr[name] if name in self.node.attr else tf.compat.v1.AttrValue()

    @property
    def must_run(self) -> bool:
        """Whether it matters even if nothing uses its outputs."""
        inner = (op for body in self.bodies.values() for op in body.ops)
        return bool(self.writes) or self.type == "Assert" or any(op.must_run for op in inner)


@dataclasses.dataclass(eq=False)
class Function:
    inputs: list[Tensor]
    ops: list[Op]  # Each comes after those whose results or writes it must see.
    outputs: list[Tensor]

    def pruned(self) -> "Function":
        """Without the ops that nothing needs."""
        needed = {tensor.op for tensor in self.outputs}
        for op in reversed(self.ops):
            if op in needed or op.must_run:
                needed.add(op)
                needed.update(tensor.op for tensor in op.inputs)
        return Function(self.inputs, [op for op in self.ops if op in needed], self.outputs)

    def copy_on(self, inputs: Sequence[Tensor]) -> "Function":
        """The same ops, on other inputs. They must have no state."""
        copies = dict(zip(self.inputs, inputs, strict=True))
        ops = []
        for op in self.ops:
            outputs = [tensor.held_as(REPLICATED) for tensor in op.outputs]
            ops.append(Op(op.node, [copies[tensor] for tensor in op.inputs], outputs))
            copies.update(zip(op.outputs, outputs, strict=True))
        return Function(list(inputs), ops, [copies[tensor] for tensor in self.outputs])


def predecessors(ops: Sequence[Op]) -> dict[Op, list[Op]]:
    """For each op with state, the earlier ones that it must wait for because of that state."""
    last_write: dict[Tensor | None, Op] = {}
    reads_since: dict[Tensor | None, list[Op]] = {}
    found = {}
    for op in ops:
        if not (op.reads or op.writes):
            continue
        found[op] = [last_write[state] for state in (*op.reads, *op.writes) if state in last_write]
        for state in op.writes:
            found[op] += reads_since.pop(state, [])
            last_write[state] = op
        for state in op.reads - op.writes:
            reads_since.setdefault(state, []).append(op)
    return found


def new_node(op_type: str, **attributes: Any) -> Any:
    """A `NodeDef`. Each attribute is given as the fields of its `AttrValue`."""
    values = {name: tf.compat.v1.AttrValue(**fields) for name, fields in attributes.items()}
    return tf.compat.v1.NodeDef(name=op_type, op=op_type, attr=values)


def constant(value: Any, dtype: tf.DType) -> Op:
    array = np.asarray(value, dtype.as_numpy_dtype)
    content = {"tensor": tf.make_tensor_proto(array)}
    node = new_node("Const", dtype={"type": dtype.as_datatype_enum}, value=content)
    return Op(node, [], [Tensor(dtype, tf.TensorShape(array.shape), array.shape, value=array)])
