"""Loops and branches. Each shard runs its own copy, if that needs no all-reduce inside."""

from collections.abc import Sequence

import tensorflow as tf

from official.splitting import importing
from official.splitting.graph import Function, Op, Tensor, new_node
from official.splitting.layouts import PARTS, WHOLE, Cut, Layout
from official.splitting.splitter import ALL_REDUCE, CannotConvert, Splitter

_IMPOSSIBLE = "ImpossibleConversion"  # The type of an op that keeps a trial from being emitted.


def split_loop(outer: Splitter, op: Op) -> bool:
    """Finds layouts for the loop's variables that its body keeps, and emits it with those."""
    body, condition = op.bodies["body"], op.bodies["cond"]
    layouts = [outer.layout_of(tensor) for tensor in op.inputs]
    layouts = [WHOLE if layout is PARTS else layout for layout in layouts]
    if all(layout is WHOLE for layout in layouts):
        return False
    while True:  # A variable that starts whole takes the layout in which the body computes it.
        inner = _split(outer, body, layouts)
        results = map(inner.layout_of, body.outputs)
        wider = [new if old is WHOLE else old for old, new in zip(layouts, results, strict=True)]
        if wider == layouts:
            break
        layouts = wider

    bodies = {
        "body": _finish(inner, body.outputs, layouts),
        "cond": _finish(_split(outer, condition, layouts), condition.outputs, [WHOLE]),
    }
    bodies["body"].outputs.append(inner.shard)
    if any(map(_needs_other_shards, bodies.values())):
        return False
    inputs = [outer.get(tensor, layout) for tensor, layout in zip(op.inputs, layouts, strict=True)]
    loop = _emit(outer, op, inputs, layouts, bodies)
    loop.node.attr["T"].list.type.append(tf.int32.as_datatype_enum)
    outer.define(op, list(loop.outputs))
    loop.outputs.append(outer.shard.held_as(outer.shard.layout))
    loop.outputs[-1].op = loop
    return True


def split_branch(outer: Splitter, op: Op) -> bool:
    layouts = [outer.layout_of(tensor) for tensor in op.inputs[1:]]
    layouts = [WHOLE if layout is PARTS else layout for layout in layouts]
    if not any(isinstance(layout, Cut) for layout in layouts):
        return False
    inners = {name: _split(outer, body, layouts) for name, body in op.bodies.items()}
    each = [map(inners[name].layout_of, body.outputs) for name, body in op.bodies.items()]
    results = [second if first is WHOLE else first for first, second in zip(*each, strict=True)]
    bodies = {name: _finish(inners[name], op.bodies[name].outputs, results) for name in inners}
    if any(map(_needs_other_shards, bodies.values())):
        return False
    needs = zip(op.inputs, [WHOLE, *layouts], strict=True)
    branch = _emit(outer, op, [outer.get(*need) for need in needs], results, bodies)
    branch.node.attr["Tin"].list.type.append(tf.int32.as_datatype_enum)
    outer.define(op, branch.outputs)
    return True


COMPOSITES = {
    **dict.fromkeys(importing.LOOPS, split_loop),
    **dict.fromkeys(importing.BRANCHES, split_branch),
}


class _InnerSplitter(Splitter):
    """It goes on past a list in the wrong layout, which the next trial may have in the right."""

    def get(self, tensor: Tensor, layout: Layout, depth: int = 0) -> Tensor:  # type: ignore[override]
        try:
            return super().get(tensor, layout, depth)
        except CannotConvert:
            node = new_node(_IMPOSSIBLE)
            self.ops.append(Op(node, [], [tensor.held_as(layout)]))
            return self.ops[-1].outputs[0]


def _split(outer: Splitter, function: Function, layouts: Sequence[Layout]) -> Splitter:
    inner = _InnerSplitter(function, layouts, outer.options, is_inner=True)
    inner.run()
    return inner


def _finish(inner: Splitter, outputs: Sequence[Tensor], layouts: Sequence[Layout]) -> Function:
    results = [inner.get(tensor, layout) for tensor, layout in zip(outputs, layouts, strict=True)]
    return Function(inner.inputs, inner.ops, results).pruned()


def _needs_other_shards(function: Function) -> bool:
    return any(op.type in (ALL_REDUCE, _IMPOSSIBLE) for op in function.ops)


def _emit(
    outer: Splitter,
    op: Op,
    inputs: Sequence[Tensor],
    layouts: Sequence[Layout],
    bodies: dict[str, Function],
) -> Op:
    """The functions take the shard as one more argument."""
    copy = outer.copy(op, [*inputs, outer.shard], layouts)
    copy.bodies = bodies
    copy.node = importing.standalone(op.node)
    return copy
