"""Convolutions, pooling, losses and the other ops that treat each row of the first axis alone."""

import math

from official.splitting.graph import Op
from official.splitting.placements import REPLICATED, Sharded
from official.splitting.plans import (
    Equation,
    Labels,
    Lead,
    OpPlan,
    SizesOf,
    equation,
    labels_but,
    rank,
    rule,
    sizes,
    value,
)

# A letter for each input, and after the arrow for each output:
#   r  has the rows     w  is whole     s  is the shape of what has the rows     +  is their sum
_ROW_BY_ROW = {
    "rw -> r": "Conv2D Conv3D DepthwiseConv2dNative Dilation2D",
    "swr -> r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "rwr -> +": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "r -> r": """
        AdjustHue AdjustSaturation AvgPool AvgPool3D DepthToSpace
        ExtractImagePatches ExtractVolumePatches LRN MaxPool MaxPool3D ResizeArea ResizeBicubic
        ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate
        SpaceToDepth
    """,
    "rr -> r": "InTopKV2 ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad",
    "rrr -> r": "LRNGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad",
    "sr -> r": "AvgPool3DGrad AvgPoolGrad",
    "rr -> rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
}
_ROWS = ("rows",)
_LABELS: dict[str, Labels] = {"r": _ROWS, "w": (), "+": ()}


def _register(roles: str, op_types: str) -> None:
    inputs, outputs = roles.split(" -> ")
    fixed = Equation(
        [SizesOf(_ROWS) if role == "s" else _LABELS[role] for role in inputs],
        [_LABELS[role] for role in outputs],
        sums="+" in outputs,
    )
    equation(op_types)(lambda op: fixed)


for _roles, _op_types in _ROW_BY_ROW.items():
    _register(_roles, _op_types)


def _without_channels(op: Op) -> Labels:
    return labels_but(op.inputs[0], [1 if op.attribute("data_format").s == b"NCHW" else -1])


@equation("BiasAdd HSVToRGB RGBToHSV")
def on_each_pixel(op: Op) -> Equation:
    return Equation([_without_channels(op)], [_without_channels(op)])


@equation("AdjustContrastv2")
def on_each_image(op: Op) -> Equation:
    labels = range(rank(op.inputs[0]) - 3)
    return Equation([labels], [labels])


@equation("BiasAddGrad")
def bias_gradient(op: Op) -> Equation:
    return Equation([_without_channels(op)], [()], sums=True)


@equation("ImageProjectiveTransformV3")
def projective_transform(op: Op) -> Equation:
    is_shared = sizes(op.inputs[1])[0] == 1
    return Equation([_ROWS, () if is_shared else _ROWS], [_ROWS])


@rule("BatchToSpaceND SpaceToBatchND")
def dilation(op: Op, lead: Lead) -> OpPlan | None:
    """A dilated convolution's batch is the given one, repeated for each offset in a block."""
    if lead.position != 0 or lead.cut.axis != 0:
        return None
    offsets = math.prod(value(op.inputs[1]))
    if op.type == "SpaceToBatchND":
        return OpPlan([lead.cut, REPLICATED, REPLICATED], [Sharded(0, lead.cut.blocks * offsets)])
    blocks, rest = divmod(lead.cut.blocks, offsets)
    return None if rest else OpPlan([lead.cut, REPLICATED, REPLICATED], [Sharded(0, blocks)])
