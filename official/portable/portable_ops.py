"""Which ops give the same bits on every processor, under `--portable`."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

# An op of this name, or in a name scope of it, is taken to be portable. Our decoders and DETR's
# matching have it: they are Python functions, into which the graph cannot see.
VOUCHED_FOR = "portable"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move, compare or count, or round once as IEEE 754 prescribes.
EXACT = _names("""
    Assert Case Const EnsureShape FakeParam Identity IdentityN If NoOp PartitionedCall Placeholder
    PlaceholderWithDefault PreventGradient StatefulPartitionedCall StatelessCase StatelessIf
    StatelessWhile StopGradient While CheckNumerics OptionalFromValue OptionalGetValue OptionalNone

    AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceGather
    VariableShape EmptyTensorList TensorListElementShape TensorListFromTensor TensorListGetItem
    TensorListLength TensorListPopBack TensorListPushBack TensorListReserve TensorListSetItem
    TensorListStack

    BatchToSpaceND Bitcast BroadcastArgs BroadcastGradientArgs BroadcastTo ConcatOffset ConcatV2
    DepthToSpace DynamicStitch ExpandDims Fill GatherNd GatherV2 InvertPermutation MatrixBandPart
    MatrixDiagPartV3 MatrixDiagV3 MirrorPad OneHot OnesLike Pack Pad PadV2 Rank Reshape
    ResizeNearestNeighbor ReverseV2 Roll Select SelectV2 Shape ShapeN Size Slice SpaceToBatchND
    SpaceToDepth Split SplitV Squeeze StridedSlice StridedSliceGrad TensorScatterUpdate Tile
    Transpose Unique Unpack Where ZerosLike

    All Any ArgMax ArgMin ClipByValue Equal Greater GreaterEqual IsFinite IsInf IsNan Less
    LessEqual LogicalAnd LogicalNot LogicalOr LowerBound Max MaxPool Maximum Min Minimum NotEqual
    Relu Relu6 Relu6Grad ReluGrad TopKV2 UpperBound

    Abs AddN AddV2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Div DivNoNan Floor FloorDiv
    FloorMod LeftShift Mul MulNoNan Neg RealDiv RightShift Round Sign Sqrt Square Sub

    DecodePaddedRaw DecodePng DecodeRaw ExtractJpegShape ParseExampleV2 ReadFile RegexFullMatch
    ReduceJoin StaticRegexFullMatch StaticRegexReplace StringFormat StringJoin StringLength
    StringSplitV2 StringToNumber Substr

    LookupTableFindV2 LookupTableInsertV2 LookupTableSizeV2 ParseTensor SerializeTensor
    StringToHashBucketFast

    StatelessRandomGetAlg StatelessRandomGetKeyCounter StatelessRandomUniformFullIntV2
    StatelessRandomUniformIntV2 StatelessRandomUniformV2

    CollectiveAllToAllV2 CollectiveReduceV2 HorovodAllreduce HorovodAlltoall HorovodSize
    NcclAllReduce
""")
# These round more than once. `python -m benchmarks.portable` compares each across processors.
COMPARED = _names("""
    BatchMatMulV2 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2
    Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput Einsum MatMul

    AvgPool AvgPoolGrad BiasAddGrad Cumsum FusedBatchNormGradV3 FusedBatchNormV3 L2Loss MaxPoolGrad
    Mean Prod Range ScatterNd Sum UnsortedSegmentSum

    Cos Elu Erf Erfc Exp Expm1 LeakyRelu LeakyReluGrad Log Log1p LogSoftmax Pow Sigmoid
    SigmoidGrad Sin Softmax Softplus SqrtGrad SquaredDifference Tanh TanhGrad

    DecodeAndCropJpeg DecodeJpeg ImageProjectiveTransformV3 ResizeBicubic ResizeBilinear
    ResizeBilinearGrad ResizeNearestNeighborGrad ScaleAndTranslate

    ResourceApplyAdam ResourceApplyKerasMomentum StatelessRandomNormalV2 StatelessTruncatedNormalV2
""")
# In float32 these take the vendor's approximations. They are met only in parts of a model that
# were traced before the run, or that name the raw op.
APPROXIMATE = _names("Erfc Inv Reciprocal Rsqrt")
# A run without --portable has these where a run with it has others.
REPLACED = _names("Erfc Reciprocal ReciprocalGrad Rsqrt RsqrtGrad")

_SIXTEEN_BITS = (tf.bfloat16, tf.float16)
_PRODUCTS = [op for op in COMPARED if any(word in op for word in ("MatMul", "Conv", "Einsum"))]
_XLA = "XLA's compiled code"
# These are known to go by the processor. In float64, products are Eigen's and not oneDNN's, and so
# go by the real caches.
UNPORTABLE = frozenset(
    [*APPROXIMATE, _XLA]
    + [f"{op} in {dtype.name}" for op in _PRODUCTS for dtype in (*_SIXTEEN_BITS, tf.float64)]
)


def unknown(nodes: Iterable[Any]) -> set[str]:
    """The ops among these `NodeDef`s that are not known to be portable."""
    suspects = (node for node in nodes if VOUCHED_FOR not in _scopes(node))
    return set(filter(None, map(_name_if_unknown, suspects)))


def _scopes(node: Any) -> list[str]:
    return [scope.rstrip("0123456789_") for scope in node.name.split("/")]


def _name_if_unknown(node: Any) -> str | None:
    if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
        return _XLA
    is_function = not node.op[0].isupper()  # Its own nodes are examined.
    if node.op in EXACT or is_function:
        return None
    if node.op not in COMPARED:
        return str(node.op)
    dtype = tf.as_dtype(node.attr["T"].type) if "T" in node.attr else tf.float32
    if node.op in APPROXIMATE and dtype != tf.float64:
        return str(node.op)
    name = f"{node.op} in {dtype.name}"
    return name if dtype in _SIXTEEN_BITS or dtype.is_complex or name in UNPORTABLE else None
