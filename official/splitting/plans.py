"""What a rule is: given the placement of one of an op's tensors, it plans those of the others."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from official.splitting import shapes
from official.splitting.graph import Op, Tensor
from official.splitting.pieces import Snippet
from official.splitting.placements import PARTIAL, REPLICATED, Placement, Sharded


class Lead(NamedTuple):
    """The tensor of an op that is cut, or is to be."""

    position: int  # Among the op's inputs, and then its outputs.
    cut: Sharded
    batch_size: int


class LocalShape(NamedTuple):
    """For an input that holds sizes or offsets: this entry is scaled to the shard's rows."""

    axis: int


@dataclasses.dataclass(frozen=True)
class OpPlan:
    """How an op runs on each shard. With `instead`, that is called in its place."""

    inputs: Sequence[Placement | LocalShape]
    outputs: Sequence[Placement]
    instead: Snippet | None = None


Rule = Callable[[Op, Lead], OpPlan | None]
RULES: dict[str, Rule] = {}


class Unknown(Exception):
    """A rule needs a shape or a value that depends on the data. The op then has no plan."""


def plan_for(op: Op, lead: Lead) -> OpPlan | None:
    try:
        return RULES[op.type](op, lead) if op.type in RULES else None
    except Unknown:
        return None


def rule(op_types: str) -> Callable[[Rule], Rule]:
    """Registers a rule for these ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def rank(tensor: Tensor) -> int:
    if tensor.shape is None:
        raise Unknown
    return len(tensor.shape)


def sizes(tensor: Tensor) -> list[int]:
    if not shapes.is_known(tensor.shape):
        raise Unknown
    return [length or 0 for length in tensor.shape or ()]


def value(tensor: Tensor) -> Any:
    """A number, or nested lists of them."""
    if (found := shapes.value_of(tensor)) is None:
        raise Unknown
    return found.tolist()


def axes_in(axes: Tensor, of: Tensor) -> list[int]:
    """The axes that a scalar or a vector names, counted from the front."""
    return [int(axis) % max(rank(of), 1) for axis in np.ravel(value(axes))]


# Most rules only say which axes belong together, as the equation of an einsum does.

Labels = Sequence[Hashable]  # One for each axis. The label of an axis that cannot be cut is None.


class SizesOf(NamedTuple):
    """Stands for an input that is the shape of a tensor with these labels."""

    labels: Labels


class Equation(NamedTuple):
    """With `sums`, the op adds up along a label that its output lacks, and so gives parts."""

    inputs: Sequence[Labels | SizesOf]  # Those that are left out at the end stay whole.
    outputs: Sequence[Labels]
    sums: bool = False

    def plan(self, op: Op, lead: Lead) -> OpPlan | None:
        inputs = [*self.inputs, *[()] * (len(op.inputs) - len(self.inputs))]
        leading = [*inputs, *self.outputs][lead.position]
        if isinstance(leading, SizesOf) or lead.cut.axis >= len(leading):
            return None
        label = leading[lead.cut.axis]
        tensors = [labels for labels in (*inputs, *self.outputs) if not isinstance(labels, SizesOf)]
        if label is None or any(list(labels).count(label) > 1 for labels in tensors):
            return None
        if not self.sums and not all(label in labels for labels in self.outputs):
            return None

        def placement(labels: Labels, otherwise: Placement) -> Placement:
            return lead.cut.along(list(labels).index(label)) if label in labels else otherwise

        def need(labels: Labels | SizesOf) -> Placement | LocalShape:
            if not isinstance(labels, SizesOf):
                return placement(labels, REPLICATED)
            found = placement(labels.labels, REPLICATED)
            return LocalShape(found.axis) if isinstance(found, Sharded) else REPLICATED

        return OpPlan(
            list(map(need, inputs)), [placement(labels, PARTIAL) for labels in self.outputs]
        )


def equation(op_types: str) -> Callable[[Callable[[Op], Equation]], Callable[[Op], Equation]]:
    """Registers the rule that follows from an op's equation."""

    def register(function: Callable[[Op], Equation]) -> Callable[[Op], Equation]:
        rule(op_types)(lambda op, lead: function(op).plan(op, lead))
        return function

    return register


def labels_but(tensor: Tensor, touched: Sequence[int] = ()) -> list[int | None]:
    """Each axis is labelled with its number, except those that the op touches."""
    count = rank(tensor)
    excluded = {axis % max(count, 1) for axis in touched}
    return [None if axis in excluded else axis for axis in range(count)]
