"""Loops and branches. Each shard runs its own copy, if that needs no all-reduce inside."""

from collections.abc import Sequence

import tensorflow as tf

from official.splitting import importing
from official.splitting.graph import Function, Op, Tensor, new_node
from official.splitting.placements import PARTIAL, REPLICATED, Placement, Sharded
from official.splitting.splitter import ALL_REDUCE, CannotConvert, Splitter

_IMPOSSIBLE = "ImpossibleConversion"  # The type of an op that keeps a trial from being emitted.


def split_loop(outer: Splitter, op: Op) -> bool:
    """Finds placements for the loop's variables that its body keeps, and emits it with those."""
    body, condition = op.bodies["body"], op.bodies["cond"]
    placements = [outer.placement_of(tensor) for tensor in op.inputs]
    placements = [REPLICATED if placement is PARTIAL else placement for placement in placements]
    if all(placement is REPLICATED for placement in placements):
        return False
    while True:  # A variable that starts whole takes the placement in which the body computes it.
        inner = _split(outer, body, placements)
        results = map(inner.placement_of, body.outputs)
        wider = [
            new if old is REPLICATED else old for old, new in zip(placements, results, strict=True)
        ]
        if wider == placements:
            break
        placements = wider

    bodies = {
        "body": _finish(inner, body.outputs, placements),
        "cond": _finish(_split(outer, condition, placements), condition.outputs, [REPLICATED]),
    }
    bodies["body"].outputs.append(inner.shard)
    if any(map(_needs_other_shards, bodies.values())):
        return False
    inputs = [
        outer.get(tensor, placement)
        for tensor, placement in zip(op.inputs, placements, strict=True)
    ]
    loop = _emit(outer, op, inputs, placements, bodies)
    loop.node.attr["T"].list.type.append(tf.int32.as_datatype_enum)
    outer.define(op, list(loop.outputs))
    loop.outputs.append(outer.shard.held_as(outer.shard.placement))
    loop.outputs[-1].op = loop
    return True


def split_branch(outer: Splitter, op: Op) -> bool:
    placements = [outer.placement_of(tensor) for tensor in op.inputs[1:]]
    placements = [REPLICATED if placement is PARTIAL else placement for placement in placements]
    if not any(isinstance(placement, Sharded) for placement in placements):
        return False
    inners = {name: _split(outer, body, placements) for name, body in op.bodies.items()}
    each = [map(inners[name].placement_of, body.outputs) for name, body in op.bodies.items()]
    results = [
        second if first is REPLICATED else first for first, second in zip(*each, strict=True)
    ]
    bodies = {name: _finish(inners[name], op.bodies[name].outputs, results) for name in inners}
    if any(map(_needs_other_shards, bodies.values())):
        return False
    needs = zip(op.inputs, [REPLICATED, *placements], strict=True)
    branch = _emit(outer, op, [outer.get(*need) for need in needs], results, bodies)
    branch.node.attr["Tin"].list.type.append(tf.int32.as_datatype_enum)
    outer.define(op, branch.outputs)
    return True


COMPOSITES = {
    **dict.fromkeys(importing.LOOPS, split_loop),
    **dict.fromkeys(importing.BRANCHES, split_branch),
}


class _InnerSplitter(Splitter):
    """It goes on past a list in the wrong placement, which the next trial may have in the right."""

    def get(self, tensor: Tensor, placement: Placement, depth: int = 0) -> Tensor:  # type: ignore[override]
        try:
            return super().get(tensor, placement, depth)
        except CannotConvert:
            node = new_node(_IMPOSSIBLE)
            self.ops.append(Op(node, [], [tensor.held_as(placement)]))
            return self.ops[-1].outputs[0]


def _split(outer: Splitter, function: Function, placements: Sequence[Placement]) -> Splitter:
    inner = _InnerSplitter(function, placements, outer.options, is_inner=True)
    inner.run()
    return inner


def _finish(
    inner: Splitter, outputs: Sequence[Tensor], placements: Sequence[Placement]
) -> Function:
    results = [
        inner.get(tensor, placement) for tensor, placement in zip(outputs, placements, strict=True)
    ]
    return Function(inner.inputs, inner.ops, results).pruned()


def _needs_other_shards(function: Function) -> bool:
    return any(op.type in (ALL_REDUCE, _IMPOSSIBLE) for op in function.ops)


def _emit(
    outer: Splitter,
    op: Op,
    inputs: Sequence[Tensor],
    placements: Sequence[Placement],
    bodies: dict[str, Function],
) -> Op:
    """The functions take the shard as one more argument."""
    copy = outer.copy(op, [*inputs, outer.shard], placements)
    copy.bodies = bodies
    copy.node = importing.standalone(op.node)
    return copy
