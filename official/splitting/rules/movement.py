"""Ops that reshape, join, slice, repeat or look up."""

import dataclasses
import functools
import math
from typing import NamedTuple

from official.splitting import pieces, shapes
from official.splitting.graph import Op, Tensor
from official.splitting.placements import REPLICATED, Sharded
from official.splitting.plans import (
    Equation,
    Lead,
    LocalShape,
    OpPlan,
    SizesOf,
    axes_in,
    equation,
    labels_but,
    rank,
    rule,
    sizes,
    value,
)
from official.splitting.rules.arithmetic import broadcast_labels

# Shapes


@rule("Reshape")
def reshape(op: Op, lead: Lead) -> OpPlan | None:
    source, result = op.inputs[0], op.outputs[0]
    if lead.position == 0:
        before, after = lead.cut, _same_rows(source, lead, result)
    else:
        before, after = _same_rows(result, lead, source), lead.cut  # type: ignore[assignment]
    if lead.position == 1 or before is None or after is None:
        return None
    if source.static.is_fully_defined() and result.static.is_fully_defined():
        return OpPlan([before, LocalShape(after.axis)], [after])
    checked = functools.partial(pieces.checked_reshape, before=before, after=after)
    return OpPlan([before, REPLICATED], [after], checked)


def _same_rows(known: Tensor, lead: Lead, other: Tensor) -> Sharded | None:
    """The cut of `other` that holds the same elements, in the order in which they lie in memory."""
    runs = math.prod(sizes(known)[: lead.cut.axis]) * lead.cut.blocks  # Through the batch.
    for axis, size in enumerate(sizes(other)):
        blocks, rest = divmod(runs, math.prod(sizes(other)[:axis]) or 1)
        if size and blocks and not rest and size % (blocks * lead.batch_size) == 0:
            # A length that varies cannot become a number of blocks.
            fronts = known.static[: lead.cut.axis], other.static[:axis]
            is_fixed = all(front.is_fully_defined() for front in fronts)
            return Sharded(axis, blocks) if is_fixed or blocks == lead.cut.blocks else None
    return None


@rule("EnsureShape")
def ensure_shape(op: Op, lead: Lead) -> OpPlan:
    return OpPlan([lead.cut], [lead.cut], functools.partial(pieces.unchanged))


@equation("ExpandDims")
def expand_dims(op: Op) -> Equation:
    labels = labels_but(op.outputs[0], axes_in(op.inputs[1], op.outputs[0]))
    return Equation([[label for label in labels if label is not None]], [labels])


@rule("Squeeze")
def squeeze(op: Op, lead: Lead) -> OpPlan | None:
    source = op.inputs[0]
    axes = tuple(op.attribute("squeeze_dims").list.i)
    if not axes:
        if not source.static.is_fully_defined():
            return None
        axes = tuple(axis for axis, size in enumerate(sizes(source)) if size == 1)
    labels = labels_but(source, axes)
    plan = Equation([labels], [[label for label in labels if label is not None]]).plan(op, lead)
    return plan and dataclasses.replace(plan, instead=functools.partial(pieces.squeeze, axes=axes))


@equation("Transpose")
def transpose(op: Op) -> Equation:
    return Equation([labels_but(op.inputs[0])], [axes_in(op.inputs[1], op.inputs[0])])


# Repeating and padding


@equation("Fill")
def fill(op: Op) -> Equation:
    labels = labels_but(op.outputs[0])
    return Equation([SizesOf(labels)], [labels])


@equation("BroadcastTo")
def broadcast_to(op: Op) -> Equation:
    labels = labels_but(op.outputs[0])
    return Equation([broadcast_labels(op.inputs[0], len(labels)), SizesOf(labels)], [labels])


@rule("Tile")
def tile(op: Op, lead: Lead) -> OpPlan | None:
    axis, source = lead.cut.axis, op.inputs[0]
    if lead.position == 1:
        return None
    copies = value(op.inputs[1])[axis]
    if lead.position > 0 and sizes(source)[axis] == 1:
        return OpPlan([REPLICATED, LocalShape(axis)], [lead.cut])
    is_certain = _is_literal(op.inputs[1]) or _holds_at_any_length(
        source, axis, op.outputs[0], axis
    )
    if not (is_certain and copies) or (lead.position > 0 and copies > 1):
        return None
    return OpPlan([lead.cut, REPLICATED], [Sharded(axis, lead.cut.blocks * copies)])


@equation("MirrorPad MirrorPadGrad Pad PadV2")
def pad(op: Op) -> Equation:
    source, paddings = op.inputs[:2]
    padded = [
        axis
        for axis, ends in enumerate(value(paddings))
        if any(ends) or not (_is_literal(paddings) or source.static[axis])
    ]
    labels = labels_but(source, padded)
    return Equation([labels], [labels])


def _is_literal(tensor: Tensor) -> bool:
    return tensor.op is not None and tensor.op.type == "Const"


def _holds_at_any_length(source: Tensor, axis: int, result: Tensor, result_axis: int) -> bool:
    """Whether an op does to a cut axis in every batch what it does in the example.

    It may not if the axis is merged with a length, or is repeated as often as one.
    """
    is_unchanged = sizes(source)[axis] == sizes(result)[result_axis]
    return bool(source.static[axis] and (is_unchanged or result.static[result_axis]))


# Joining and parting


@equation("Pack Unpack")
def stack(op: Op) -> Equation:
    stacked = op.outputs[0] if op.type == "Pack" else op.inputs[0]
    labels = labels_but(stacked, [op.attribute("axis").i])
    each = [label for label in labels if label is not None]
    if op.type == "Pack":
        return Equation([each] * len(op.inputs), [labels])
    return Equation([labels], [each] * len(op.outputs))


@rule("ConcatV2")
def concatenate(op: Op, lead: Lead) -> OpPlan | None:
    *parts, axis = op.inputs
    if lead.position == len(parts):
        return None
    if axes_in(axis, parts[0]) != [lead.cut.axis]:
        return OpPlan([*[lead.cut] * len(parts), REPLICATED], [lead.cut])
    cuts = _in_blocks([*parts, *op.outputs], [*op.inputs, *op.outputs][lead.position], lead.cut)
    return OpPlan([*cuts[:-1], REPLICATED], cuts[-1:]) if cuts else None


@rule("Split SplitV")
def split(op: Op, lead: Lead) -> OpPlan | None:
    position = int(op.type == "Split")
    source, axis = op.inputs[position], op.inputs[0 if position else 2]
    if lead.position != position:
        return None
    inputs = [lead.cut if tensor is source else REPLICATED for tensor in op.inputs]
    if axes_in(axis, source) != [lead.cut.axis]:
        return OpPlan(inputs, [lead.cut] * len(op.outputs))
    cuts = _in_blocks(op.outputs, source, lead.cut) if op.type == "Split" else None
    return OpPlan(inputs, cuts) if cuts else None


def _in_blocks(tensors: list[Tensor], known: Tensor, cut: Sharded) -> list[Sharded] | None:
    """The cuts of `tensors`, if each has some whole blocks of the size of those of `known`."""
    block = sizes(known)[cut.axis] // cut.blocks
    lengths = [sizes(tensor)[cut.axis] for tensor in tensors]
    is_fixed = all(tensor.static[cut.axis] is not None for tensor in (known, *tensors))
    if not is_fixed or any(not length or length % block for length in lengths):
        return None
    return [Sharded(cut.axis, length // block) for length in lengths]


@rule("Slice")
def slice_(op: Op, lead: Lead) -> OpPlan | None:
    source, axis = op.inputs[0], lead.cut.axis
    if lead.position != 0 or not _holds_at_any_length(source, axis, op.outputs[0], axis):
        return None
    start = value(op.inputs[1])[axis]
    blocks = _blocks_between(start, start + sizes(op.outputs[0])[axis], sizes(source)[axis], lead)
    ends = LocalShape(axis)
    return OpPlan([lead.cut, ends, ends], [Sharded(axis, blocks)]) if blocks else None


def _blocks_between(start: int, stop: int, length: int, lead: Lead) -> int:
    """How many blocks of a cut axis a slice takes. It is 0 if the slice ends inside one."""
    block = length // lead.cut.blocks
    is_aligned = 0 <= start <= stop <= length and not start % block and not stop % block
    return (stop - start) // block if is_aligned else 0


class _SlicedAxis(NamedTuple):
    source: int
    result: int
    entry: int | None  # Its place in the slice's begin and end. None if those do not matter.
    start: int
    stop: int


def _sliced_axes(op: Op, shape: list[int]) -> list[_SlicedAxis]:
    """The axes that a strided slice keeps, and goes through in steps of 1."""
    strides = value(op.inputs[3])

    def has(mask: str, entry: int) -> bool:
        return bool(op.attribute(f"{mask}_mask").i >> entry & 1)

    entries = range(len(strides))
    unnamed = len(shape) - sum(not has("ellipsis", n) and not has("new_axis", n) for n in entries)
    found, source, result = [], 0, 0
    for entry in (*entries, None):  # An ellipsis is implied at the end.
        if entry is None or has("ellipsis", entry):
            for _ in range(len(shape) - source if entry is None else unnamed):
                found.append(_SlicedAxis(source, result, None, 0, shape[source]))
                source, result = source + 1, result + 1
        elif has("new_axis", entry):
            result += 1
        elif has("shrink_axis", entry):
            source += 1
        else:
            is_all = has("begin", entry) and has("end", entry)
            start = 0 if has("begin", entry) else _entry(op.inputs[1], entry)
            stop = shape[source] if has("end", entry) else _entry(op.inputs[2], entry)
            if strides[entry] == 1:
                found.append(_SlicedAxis(source, result, None if is_all else entry, start, stop))
            source, result = source + 1, result + 1
    return found


def _entry(vector: Tensor, index: int) -> int:
    """It is -1, and so the border of no block, if it depends on the data."""
    found = shapes.value_of(vector)
    return -1 if found is None else int(found[index])


@rule("StridedSlice")
def strided_slice(op: Op, lead: Lead) -> OpPlan | None:
    shape = sizes(op.inputs[0])
    for axis in _sliced_axes(op, shape):
        if lead.position == 0 and axis.source == lead.cut.axis:
            blocks = _blocks_between(axis.start, axis.stop, shape[axis.source], lead)
            ends = REPLICATED if axis.entry is None else LocalShape(axis.entry)
            holds = _holds_at_any_length(op.inputs[0], axis.source, op.outputs[0], axis.result)
            if blocks and (axis.entry is None or holds):
                return OpPlan([lead.cut, ends, ends, REPLICATED], [Sharded(axis.result, blocks)])
    return None


@rule("StridedSliceGrad")
def strided_slice_gradient(op: Op, lead: Lead) -> OpPlan | None:
    shape = value(op.inputs[0])
    for axis in _sliced_axes(op, shape):
        if lead.position != 4 or axis.result != lead.cut.axis:
            continue
        length = shape[axis.source]
        blocks, rest = divmod(length, sizes(op.inputs[4])[axis.result] // lead.cut.blocks)
        source = lead._replace(cut=Sharded(axis.source, blocks))
        holds = _holds_at_any_length(op.outputs[0], axis.source, op.inputs[4], axis.result)
        is_aligned = not rest and _blocks_between(axis.start, axis.stop, length, source)
        if is_aligned and (axis.entry is None or holds):
            ends = REPLICATED if axis.entry is None else LocalShape(axis.entry)
            return OpPlan([LocalShape(axis.source), ends, ends, REPLICATED, lead.cut], [source.cut])
    return None


# Looking up, and its gradients


@equation("GatherV2 ResourceGather")
def gather(op: Op) -> Equation:
    table, indices = op.inputs[:2]
    [axis] = axes_in(op.inputs[2], table) if op.type == "GatherV2" else [0]
    shared = op.attribute("batch_dims").i
    shared += rank(indices) if shared < 0 else 0
    own = labels_but(table, [axis])
    looked_up = [f"index {n}" for n in range(shared, rank(indices))]
    if op.type == "ResourceGather":  # A variable is always whole.
        return Equation([(), looked_up], [looked_up]) if not shared else Equation([], [()])
    return Equation(
        [own, [*own[:shared], *looked_up]], [[*own[:axis], *looked_up, *own[axis + 1 :]]]
    )


@equation("GatherNd")
def gather_nd(op: Op) -> Equation:
    labels = range(rank(op.inputs[1]) - 1)
    return Equation([(), labels], [labels])


@equation("OneHot")
def one_hot(op: Op) -> Equation:
    labels = labels_but(op.outputs[0], [op.attribute("axis").i])
    return Equation([[label for label in labels if label is not None]], [labels])


@equation("UnsortedSegmentSum")
def segment_sum(op: Op) -> Equation:
    data, ids = labels_but(op.inputs[0]), labels_but(op.inputs[1])
    return Equation([data, ids], [[None, *data[len(ids) :]]], sums=True)


@equation("ScatterNd")
def scatter_nd(op: Op) -> Equation:
    labels = range(rank(op.inputs[0]) - 1)
    return Equation([labels, labels], [()], sums=True)


@equation("ReverseSequence")
def reverse_sequence(op: Op) -> Equation:
    labels = labels_but(op.inputs[0], [op.attribute("seq_dim").i])
    return Equation([labels, [op.attribute("batch_dim").i]], [labels])
