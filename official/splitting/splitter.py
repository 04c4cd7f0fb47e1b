"""Emits a graph again, op by op, for shards of the batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from official.splitting import pieces
from official.splitting.graph import Function, Op, Tensor, new_node
from official.splitting.layouts import PARTS, ROWS, WHOLE, Cut, Layout
from official.splitting.pieces import Snippet
from official.splitting.plans import Lead, LocalShape, Plan, plan_for
from official.splitting.rules.arithmetic import LINEAR

ALL_REDUCE = "AllReduce"  # The type of the op that makes parts whole. `stages` replaces it.
PRODUCTS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum")
_LOOKUPS = ("GatherV2", "ResourceGather")
_MOST_OPS_TO_REDO = 20  # How far back a whole tensor is computed in pieces, before it is sliced.


class CannotConvert(Exception):
    """A tensor list or an optional is needed in another layout. It has only the one."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor


@dataclasses.dataclass(frozen=True)
class Options:
    """What holds for a whole graph, with its loops and branches.

    Attributes:
        batch_size: That of the global batch.
        composites: By type, for ops that need more than a plan. Each says whether it has emitted.
        kept_whole: Ops that get whole inputs, whatever their rules say.
    """

    batch_size: int
    composites: Mapping[str, Callable[["Splitter", Op], bool]]
    kept_whole: set[Op]


class Splitter:
    """Splits `source`, whose inputs come in these layouts, when `run` is called.

    Attributes:
        inputs: Those of the new graph. The last is `shard`.
        shard: As `pieces` describes it.
        ops: Those of the new graph so far.
        with_rows: Whole tensors of the source that follow from the batch, and have its size.
    """

    def __init__(
        self, source: Function, layouts: Sequence[Layout], options: Options, is_inner: bool = False
    ) -> None:
        self.options = options
        self.is_inner = is_inner
        self.shard = Tensor(tf.int32, tf.TensorShape([3]), (3,), layout=ROWS)
        given = [t.held_as(layout) for t, layout in zip(source.inputs, layouts, strict=True)]
        self.inputs = [*given, self.shard]
        self.ops: list[Op] = []
        self.with_rows: set[Tensor] = set()
        self._source = source
        self._emitted = dict(zip(source.inputs, given, strict=True))
        self._converted: dict[tuple[Tensor, Layout | LocalShape], Tensor] = {}

    def run(self) -> None:
        for op in self._source.ops:
            count = len(self.ops)
            try:
                is_split = self._split(op)
            except CannotConvert:
                is_split = False
                self._forget_since(count)
            if not is_split:
                self._emit_whole(op)

    def layout_of(self, tensor: Tensor) -> Layout:
        """That in which a tensor of the source is computed."""
        return self._emitted[tensor].layout

    def get(self, tensor: Tensor, layout: Layout | LocalShape, depth: int = 0) -> Tensor:
        """A tensor of the source, in a layout."""
        emitted = self._emitted[tensor]
        if layout == emitted.layout or (emitted, layout) in self._converted:
            return self.convert(emitted, layout)
        may_redo = emitted.layout is WHOLE and depth < _MOST_OPS_TO_REDO
        if may_redo and isinstance(layout, Cut) and (redone := self._redo(tensor, layout, depth)):
            self._converted[emitted, layout] = redone
        elif emitted.dtype in (tf.variant, tf.resource, tf.string):
            raise CannotConvert(tensor)
        return self.convert(emitted, layout)

    def convert(self, tensor: Tensor, layout: Layout | LocalShape) -> Tensor:
        """A tensor of the new graph, in a layout."""
        if layout == tensor.layout:
            return tensor
        if (tensor, layout) not in self._converted:
            self._converted[tensor, layout] = self._conversion(tensor, layout)
        return self._converted[tensor, layout]

    def call(
        self, snippet: Snippet, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        """Emits a snippet, whose results get the shapes and the layouts of `like`."""
        on_shards = any(tensor.layout is not WHOLE for tensor in inputs)
        function = pieces.instantiate(snippet, inputs)
        for op in function.ops:
            op.on_shards = on_shards and op.type != "Const"
            self.ops.append(op)
        results = []
        for result, model in zip(function.outputs, like, strict=True):
            node = new_node("Identity", T={"type": result.dtype.as_datatype_enum})
            named = Tensor(result.dtype, model.static, model.shape, layout=model.layout)
            self.ops.append(Op(node, [result], [named], on_shards=on_shards))
            results.append(named)
        return results

    def copy(self, op: Op, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Op:
        """Emits an op of the source, on tensors of the new graph."""
        outputs = [t.held_as(layout) for t, layout in zip(op.outputs, layouts, strict=True)]
        copy = dataclasses.replace(
            op,
            inputs=list(inputs),
            outputs=outputs,
            reads=frozenset(self._emitted[handle] for handle in op.reads),
            writes=frozenset(handle and self._emitted[handle] for handle in op.writes),
            on_shards=any(tensor.layout is not WHOLE for tensor in (*inputs, *outputs)),
            source=op,
        )
        self.ops.append(copy)
        return copy

    def define(self, op: Op, outputs: Sequence[Tensor]) -> None:
        """Notes what stands for the outputs of an op of the source."""
        self._emitted.update(zip(op.outputs, outputs, strict=True))

    def _split(self, op: Op) -> bool:
        if not self._may_split(op):
            return False
        if (composite := self.options.composites.get(op.type)) and composite(self, op):
            return True
        plans = (plan_for(op, lead) for lead in self._leads(op))
        plan = self._plan_for_any_layout(op) or next(filter(None, plans), None)
        if plan:
            self.define(op, self._follow(op, plan))
        return bool(plan)

    def _may_split(self, op: Op) -> bool:
        """Only real numbers can be all-reduced, so nothing else is computed in pieces."""
        is_real = not any(t.dtype == tf.string or t.dtype.is_complex for t in op.outputs)
        return is_real and not op.writes and op not in self.options.kept_whole

    def _leads(self, op: Op) -> Iterator[Lead]:
        """The inputs that are cut. Then, for an op that is worth it, those that could be."""
        batch_size = self.options.batch_size
        for position, tensor in enumerate(op.inputs):
            if isinstance(layout := self.layout_of(tensor), Cut):
                yield Lead(position, layout, batch_size)
        if op.type.startswith(PRODUCTS) or op.type in _LOOKUPS:
            for position, tensor in enumerate(op.inputs):
                if tensor in self.with_rows and (op.type not in _LOOKUPS or position == 1):
                    for axis, size in enumerate(tensor.static if tensor.static.rank else ()):
                        if size and size % batch_size == 0:
                            yield Lead(position, Cut(axis), batch_size)

    def _plan_for_any_layout(self, op: Op) -> Plan | None:
        """For the ops that take parts too: measures, assertions, and those that are linear."""
        layouts = [self.layout_of(tensor) for tensor in op.inputs]
        if all(layout is WHOLE for layout in layouts):
            return None
        axes = tuple(layout.axis if isinstance(layout, Cut) else None for layout in layouts)
        wholes = [WHOLE] * len(op.outputs)
        if op.type in ("Shape", "ShapeN") and op.inputs[0].dtype != tf.variant:
            dtype = op.outputs[0].dtype
            return Plan(layouts, wholes, functools.partial(pieces.shapes, axes=axes, dtype=dtype))
        if op.type == "Size" and op.inputs[0].dtype != tf.variant:
            dtype = op.outputs[0].dtype
            return Plan(layouts, wholes, functools.partial(pieces.size, axis=axes[0], dtype=dtype))
        if op.type == "Assert":
            return Plan([WHOLE, *layouts[1:]], [])
        if op.type not in LINEAR:
            return None
        terms = range(len(layouts))[LINEAR[op.type]]
        # A loop adds parts to a sum that starts out whole. Elsewhere, parts may as well be reduced.
        allowed = {PARTS, WHOLE} if self.is_inner else {PARTS}
        if PARTS in (kinds := {layouts[position] for position in terms}) and kinds <= allowed:
            needs = [PARTS if position in terms else WHOLE for position in range(len(layouts))]
            return Plan(needs, [PARTS] * len(op.outputs))
        return None

    def _follow(self, op: Op, plan: Plan, depth: int = 0) -> list[Tensor]:
        inputs = [self.get(t, need, depth) for t, need in zip(op.inputs, plan.inputs, strict=True)]
        if plan.instead is None:
            return self.copy(op, inputs, plan.outputs).outputs
        like = [t.held_as(layout) for t, layout in zip(op.outputs, plan.outputs, strict=True)]
        return self.call(plan.instead, [self.shard, *inputs], like)

    def _emit_whole(self, op: Op) -> None:
        inputs = [self.get(tensor, WHOLE) for tensor in op.inputs]
        self.define(op, self.copy(op, inputs, [WHOLE] * len(op.outputs)).outputs)
        if "Random" in op.type or any(
            tensor in self.with_rows or isinstance(self.layout_of(tensor), Cut)
            for tensor in op.inputs
        ):
            self.with_rows.update(filter(self._has_size_of_batch, op.outputs))

    def _has_size_of_batch(self, tensor: Tensor) -> bool:
        return any(size and size % self.options.batch_size == 0 for size in tensor.shape or ())

    def _redo(self, tensor: Tensor, cut: Cut, depth: int) -> Tensor | None:
        """Computes only a shard's piece of a whole tensor, such as a mask or a broadcast gradient.

        The ops that compute all of it are pruned later, unless something else needs them.
        """
        op = tensor.op
        if op is None or op.reads or len(op.outputs) > 1 or not self._may_split(op):
            return None
        plan = plan_for(op, Lead(len(op.inputs), cut, self.options.batch_size))
        if plan is None or any(self.layout_of(each) is not WHOLE for each in op.inputs):
            return None
        return self._follow(op, plan, depth + 1)[0]

    def _conversion(self, tensor: Tensor, layout: Layout | LocalShape) -> Tensor:
        def apply(
            function: Callable[..., tf.Tensor], given: Tensor, to: Layout, **fixed: object
        ) -> Tensor:
            snippet = functools.partial(function, **fixed)
            return self.call(snippet, [self.shard, given], [tensor.held_as(to)])[0]

        if layout is not WHOLE:
            whole = self.convert(tensor, WHOLE)
            if isinstance(layout, LocalShape):  # It differs from shard to shard, as parts do.
                return apply(pieces.local_shape, whole, PARTS, axis=layout.axis)
            if isinstance(layout, Cut):
                return apply(pieces.cut_out, whole, layout, cut=layout)
            return apply(pieces.on_first_shard, whole, PARTS)
        parts = tensor
        if isinstance(tensor.layout, Cut):
            parts = apply(pieces.pad_with_zeros, tensor, PARTS, cut=tensor.layout)
        total = tensor.held_as(WHOLE)
        self.ops.append(Op(new_node(ALL_REDUCE), [parts], [total]))
        return total

    def _forget_since(self, count: int) -> None:
        dropped = set(self.ops[count:])
        del self.ops[count:]
        self._converted = {key: t for key, t in self._converted.items() if t.op not in dropped}
