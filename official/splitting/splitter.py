"""Emits a graph again, op by op, for shards of the batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from official.splitting import pieces
from official.splitting.graph import Function, Op, Tensor, new_node
from official.splitting.pieces import Snippet
from official.splitting.placements import PARTIAL, REPLICATED, ROWS, Placement, Sharded
from official.splitting.plans import Lead, LocalShape, OpPlan, plan_for
from official.splitting.rules.arithmetic import LINEAR

ALL_REDUCE = "AllReduce"  # The type of the op that makes parts whole. `stages` replaces it.
PRODUCTS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum")
_LOOKUPS = ("GatherV2", "ResourceGather")
_MOST_OPS_TO_REDO = 20  # How far back a whole tensor is computed in pieces, before it is sliced.


class CannotConvert(Exception):
    """A tensor list or an optional is needed in another placement. It has only the one."""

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
    """Splits `source`, whose inputs come in these placements, when `run` is called.

    Attributes:
        inputs: Those of the new graph. The last is `shard`.
        shard: As `pieces` describes it.
        ops: Those of the new graph so far.
        with_rows: Whole tensors of the source that follow from the batch, and have its size.
    """

    def __init__(
        self,
        source: Function,
        placements: Sequence[Placement],
        options: Options,
        is_inner: bool = False,
    ) -> None:
        self.options = options
        self.is_inner = is_inner
        self.shard = Tensor(tf.int32, tf.TensorShape([3]), (3,), placement=ROWS)
        given = [
            t.held_as(placement) for t, placement in zip(source.inputs, placements, strict=True)
        ]
        self.inputs = [*given, self.shard]
        self.ops: list[Op] = []
        self.with_rows: set[Tensor] = set()
        self._source = source
        self._emitted = dict(zip(source.inputs, given, strict=True))
        self._converted: dict[tuple[Tensor, Placement | LocalShape], Tensor] = {}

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

    def placement_of(self, tensor: Tensor) -> Placement:
        """That in which a tensor of the source is computed."""
        return self._emitted[tensor].placement

    def get(self, tensor: Tensor, placement: Placement | LocalShape, depth: int = 0) -> Tensor:
        """A tensor of the source, in a placement."""
        emitted = self._emitted[tensor]
        if placement == emitted.placement or (emitted, placement) in self._converted:
            return self.convert(emitted, placement)
        may_redo = emitted.placement is REPLICATED and depth < _MOST_OPS_TO_REDO
        if (
            may_redo
            and isinstance(placement, Sharded)
            and (redone := self._redo(tensor, placement, depth))
        ):
            self._converted[emitted, placement] = redone
        elif emitted.dtype in (tf.variant, tf.resource, tf.string):
            raise CannotConvert(tensor)
        return self.convert(emitted, placement)

    def convert(self, tensor: Tensor, placement: Placement | LocalShape) -> Tensor:
        """A tensor of the new graph, in a placement."""
        if placement == tensor.placement:
            return tensor
        if (tensor, placement) not in self._converted:
            self._converted[tensor, placement] = self._conversion(tensor, placement)
        return self._converted[tensor, placement]

    def call(
        self, snippet: Snippet, inputs: Sequence[Tensor], like: Sequence[Tensor]
    ) -> list[Tensor]:
        """Emits a snippet, whose results get the shapes and the placements of `like`."""
        on_shards = any(tensor.placement is not REPLICATED for tensor in inputs)
        function = pieces.instantiate(snippet, inputs)
        for op in function.ops:
            op.on_shards = on_shards and op.type != "Const"
            self.ops.append(op)
        results = []
        for result, model in zip(function.outputs, like, strict=True):
            node = new_node("Identity", T={"type": result.dtype.as_datatype_enum})
            named = Tensor(result.dtype, model.static, model.shape, placement=model.placement)
            self.ops.append(Op(node, [result], [named], on_shards=on_shards))
            results.append(named)
        return results

    def copy(self, op: Op, inputs: Sequence[Tensor], placements: Sequence[Placement]) -> Op:
        """Emits an op of the source, on tensors of the new graph."""
        outputs = [
            t.held_as(placement) for t, placement in zip(op.outputs, placements, strict=True)
        ]
        copy = dataclasses.replace(
            op,
            inputs=list(inputs),
            outputs=outputs,
            reads=frozenset(self._emitted[handle] for handle in op.reads),
            writes=frozenset(handle and self._emitted[handle] for handle in op.writes),
            on_shards=any(tensor.placement is not REPLICATED for tensor in (*inputs, *outputs)),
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
        plan = self._plan_for_any_placement(op) or next(filter(None, plans), None)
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
            if isinstance(placement := self.placement_of(tensor), Sharded):
                yield Lead(position, placement, batch_size)
        if op.type.startswith(PRODUCTS) or op.type in _LOOKUPS:
            for position, tensor in enumerate(op.inputs):
                if tensor in self.with_rows and (op.type not in _LOOKUPS or position == 1):
                    for axis, size in enumerate(tensor.static if tensor.static.rank else ()):
                        if size and size % batch_size == 0:
                            yield Lead(position, Sharded(axis), batch_size)

    def _plan_for_any_placement(self, op: Op) -> OpPlan | None:
        """For the ops that take parts too: measures, assertions, and those that are linear."""
        placements = [self.placement_of(tensor) for tensor in op.inputs]
        if all(placement is REPLICATED for placement in placements):
            return None
        axes = tuple(
            placement.axis if isinstance(placement, Sharded) else None for placement in placements
        )
        wholes = [REPLICATED] * len(op.outputs)
        if op.type in ("Shape", "ShapeN") and op.inputs[0].dtype != tf.variant:
            dtype = op.outputs[0].dtype
            return OpPlan(
                placements, wholes, functools.partial(pieces.shapes, axes=axes, dtype=dtype)
            )
        if op.type == "Size" and op.inputs[0].dtype != tf.variant:
            dtype = op.outputs[0].dtype
            return OpPlan(
                placements, wholes, functools.partial(pieces.size, axis=axes[0], dtype=dtype)
            )
        if op.type == "Assert":
            return OpPlan([REPLICATED, *placements[1:]], [])
        if op.type not in LINEAR:
            return None
        terms = range(len(placements))[LINEAR[op.type]]
        # A loop adds parts to a sum that starts out whole. Elsewhere, parts may as well be reduced.
        allowed = {PARTIAL, REPLICATED} if self.is_inner else {PARTIAL}
        if PARTIAL in (kinds := {placements[position] for position in terms}) and kinds <= allowed:
            needs = [
                PARTIAL if position in terms else REPLICATED for position in range(len(placements))
            ]
            return OpPlan(needs, [PARTIAL] * len(op.outputs))
        return None

    def _follow(self, op: Op, plan: OpPlan, depth: int = 0) -> list[Tensor]:
        inputs = [self.get(t, need, depth) for t, need in zip(op.inputs, plan.inputs, strict=True)]
        if plan.instead is None:
            return self.copy(op, inputs, plan.outputs).outputs
        like = [t.held_as(placement) for t, placement in zip(op.outputs, plan.outputs, strict=True)]
        return self.call(plan.instead, [self.shard, *inputs], like)

    def _emit_whole(self, op: Op) -> None:
        inputs = [self.get(tensor, REPLICATED) for tensor in op.inputs]
        self.define(op, self.copy(op, inputs, [REPLICATED] * len(op.outputs)).outputs)
        if op.is_random or any(
            tensor in self.with_rows or isinstance(self.placement_of(tensor), Sharded)
            for tensor in op.inputs
        ):
            self.with_rows.update(filter(self._has_size_of_batch, op.outputs))

    def _has_size_of_batch(self, tensor: Tensor) -> bool:
        return any(size and size % self.options.batch_size == 0 for size in tensor.shape or ())

    def _redo(self, tensor: Tensor, cut: Sharded, depth: int) -> Tensor | None:
        """Computes only a shard's piece of a whole tensor, such as a mask or a broadcast gradient.

        The ops that compute all of it are pruned later, unless something else needs them.
        """
        op = tensor.op
        if op is None or op.reads or len(op.outputs) > 1 or not self._may_split(op):
            return None
        plan = plan_for(op, Lead(len(op.inputs), cut, self.options.batch_size))
        if plan is None or any(self.placement_of(each) is not REPLICATED for each in op.inputs):
            return None
        return self._follow(op, plan, depth + 1)[0]

    def _conversion(self, tensor: Tensor, placement: Placement | LocalShape) -> Tensor:
        def apply(
            function: Callable[..., tf.Tensor], given: Tensor, to: Placement, **fixed: object
        ) -> Tensor:
            snippet = functools.partial(function, **fixed)
            return self.call(snippet, [self.shard, given], [tensor.held_as(to)])[0]

        if placement is not REPLICATED:
            whole = self.convert(tensor, REPLICATED)
            if isinstance(placement, LocalShape):  # It differs from shard to shard, as parts do.
                return apply(pieces.local_shape, whole, PARTIAL, axis=placement.axis)
            if isinstance(placement, Sharded):
                return apply(pieces.cut_out, whole, placement, cut=placement)
            return apply(pieces.on_first_shard, whole, PARTIAL)
        parts = tensor
        if isinstance(tensor.placement, Sharded):
            parts = apply(pieces.pad_with_zeros, tensor, PARTIAL, cut=tensor.placement)
        total = tensor.held_as(REPLICATED)
        self.ops.append(Op(new_node(ALL_REDUCE), [parts], [total]))
        return total

    def _forget_since(self, count: int) -> None:
        dropped = set(self.ops[count:])
        del self.ops[count:]
        self._converted = {key: t for key, t in self._converted.items() if t.op not in dropped}
