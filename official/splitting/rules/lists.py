"""Tensor lists and optionals, in which loops and branches keep values for their gradients."""

import functools

from official.splitting import pieces
from official.splitting.graph import Op
from official.splitting.placements import REPLICATED, Placement
from official.splitting.plans import Lead, LocalShape, OpPlan, rule

# A letter for each input, and after the arrow for each output:
#   l  is a list, or its elements stacked     e  is an element     s  is its shape     w  is whole
_ROLES = {
    "EmptyTensorList": "sw -> l",
    "TensorListElementShape": "l -> w",
    "TensorListFromTensor": "ls -> l",
    "TensorListGetItem": "lws -> e",
    "TensorListLength": "l -> w",
    "TensorListPopBack": "ls -> le",
    "TensorListPushBack": "le -> l",
    "TensorListReserve": "sw -> l",
    "TensorListResize": "lw -> l",
    "TensorListSetItem": "lwe -> l",
    "TensorListStack": "ls -> l",
}


@rule(" ".join(_ROLES))
def tensor_list(op: Op, lead: Lead) -> OpPlan | None:
    inputs, outputs = _ROLES[op.type].split(" -> ")
    role = (inputs + outputs)[lead.position]
    axis = lead.cut.axis - (role == "l")  # That of an element.
    if role not in "le" or axis < 0:
        return None
    placements: dict[str, Placement] = {
        "l": lead.cut.along(axis + 1),
        "e": lead.cut.along(axis),
        "w": REPLICATED,
    }
    instead = None
    if op.type == "TensorListElementShape":
        instead = functools.partial(pieces.element_shape, axis=axis, dtype=op.outputs[0].dtype)
    needs = [LocalShape(axis) if role == "s" else placements[role] for role in inputs]
    return OpPlan(needs, [placements[role] for role in outputs], instead)


@rule("OptionalFromValue OptionalGetValue OptionalNone")
def optional(op: Op, lead: Lead) -> OpPlan | None:
    if len(op.inputs) > 1 or len(op.outputs) > 1:
        return None
    return OpPlan([lead.cut] * len(op.inputs), [lead.cut])
