"""Fused batch norm in training: one all-reduce forward and one backward, or none for groups."""

import functools
import math

import tensorflow as tf

from official.splitting import pieces
from official.splitting.graph import Op, Tensor
from official.splitting.placements import PARTIAL, REPLICATED, ROWS, Sharded
from official.splitting.splitter import Splitter


class BatchNorms:
    """Splits the ops of one graph.

    Args:
        in_groups: Each shard is normalized by its own statistics, which is another computation
            than the graph's. The op's mean and variance are then the means of the shards'.
    """

    def __init__(self, in_groups: bool) -> None:
        self._in_groups = in_groups
        # For each op that was split: its cut, and what its gradient needs of the forward pass.
        self._saved: dict[Op | None, tuple[Sharded, list[Tensor]]] = {}
        self.composites = {
            "FusedBatchNormV3": self._forward,
            "FusedBatchNormGradV3": self._backward,
        }

    def _forward(self, splitter: Splitter, op: Op) -> bool:
        images, scale, offset = op.inputs[:3]
        cut = splitter.placement_of(images)
        if images in splitter.with_rows and images.static[0] == splitter.options.batch_size:
            cut = ROWS
        is_usual = (
            op.attribute("is_training").b
            and op.attribute("data_format").s == b"NHWC"
            and op.attribute("exponential_avg_factor").f == 1
        )
        if splitter.is_inner or not (is_usual and isinstance(cut, Sharded) and cut.axis == 0):
            return False
        inputs = [
            splitter.get(images, cut),
            splitter.get(scale, REPLICATED),
            splitter.get(offset, REPLICATED),
        ]
        epsilon = op.attribute("epsilon").f
        piece, vector = images.held_as(cut), scale.held_as(REPLICATED)
        parts = scale.held_as(PARTIAL)

        if self._in_groups:
            opaque = Tensor(tf.float32, tf.TensorShape(None), placement=PARTIAL)
            snippet = functools.partial(_normalize_group, epsilon=epsilon)
            like = [piece, parts, parts, *[opaque] * 3]
            outputs, mean, variance, *saved = splitter.call(
                snippet, [splitter.shard, *inputs], like
            )
        else:
            snippet = functools.partial(_moments, epsilon=epsilon)
            sums = splitter.call(snippet, [splitter.shard, *inputs], [parts, parts])
            totals = [splitter.convert(each, REPLICATED) for each in sums]
            snippet = functools.partial(_normalize, epsilon=epsilon)
            like = [piece, vector, vector, vector]
            results = splitter.call(snippet, [splitter.shard, *inputs, *totals], like)
            outputs, mean, variance, biased_variance = results
            saved = [mean, biased_variance]
        self._saved[op] = cut, saved
        splitter.define(op, [outputs, mean, variance, mean, variance, mean])  # The last are spare.
        return True

    def _backward(self, splitter: Splitter, op: Op) -> bool:
        gradient, images, scale, reserved = op.inputs[:4]
        if reserved.op not in self._saved:
            return False
        cut, saved = self._saved[reserved.op]
        of_outputs, whole_scale = splitter.get(gradient, cut), splitter.get(scale, REPLICATED)
        forward = [splitter.get(images, cut), whole_scale, *saved]
        epsilon = op.attribute("epsilon").f
        piece, parts = images.held_as(cut), scale.held_as(PARTIAL)

        snippet = functools.partial(_gradients, epsilon=epsilon, is_training=self._in_groups)
        inputs = [splitter.shard, of_outputs, *forward]
        of_images, of_scale, of_offset = splitter.call(snippet, inputs, [piece, parts, parts])
        if not self._in_groups:
            of_scale, of_offset = (splitter.convert(t, REPLICATED) for t in (of_scale, of_offset))
            snippet = functools.partial(_add_gradient_through_moments, epsilon=epsilon)
            inputs = [splitter.shard, of_images, *forward, of_scale, of_offset]
            [of_images] = splitter.call(snippet, inputs, [piece])
        splitter.define(
            op, [of_images, of_scale, of_offset, whole_scale, whole_scale]
        )  # Two spare.
        return True


def _count(images: tf.Tensor) -> tf.Tensor:
    """The values of a channel on this shard."""
    return tf.cast(math.prod(tf.unstack(tf.shape(images)[:3], 3)), tf.float64)


def _own_statistics(
    images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Returns the outputs, the mean and the biased variance in float64, and what is reserved."""
    empty = tf.zeros([0])
    outputs, mean, unbiased, *reserved = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=scale, offset=offset, mean=empty, variance=empty, epsilon=epsilon
    )
    count = _count(images)
    variance = tf.math.multiply_no_nan(tf.cast(unbiased, tf.float64), (count - 1) / count)
    return outputs, tf.cast(mean, tf.float64), variance, reserved


def _unbiased(shard: tf.Tensor, images: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    count = tf.round(_count(images) / pieces.fraction(shard, tf.float64))
    return tf.cast(variance * count / tf.maximum(count - 1, 1), tf.float32)


def _normalize_group(
    shard: tf.Tensor, images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *, epsilon: float
) -> list[tf.Tensor]:
    outputs, mean, variance, reserved = _own_statistics(images, scale, offset, epsilon)
    weight = pieces.fraction(shard, tf.float64)
    mean, variance = tf.cast(weight * mean, tf.float32), _unbiased(shard, images, weight * variance)
    return [outputs, mean, variance, *reserved]


def _moments(
    shard: tf.Tensor, images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *, epsilon: float
) -> list[tf.Tensor]:
    """Parts of the mean and the mean square. In float64, their difference loses nothing."""
    _, mean, variance, _ = _own_statistics(images, scale, offset, epsilon)
    weight = pieces.fraction(shard, tf.float64)
    return [weight * mean, weight * (variance + mean * mean)]


def _with_fixed_moments(
    images: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    epsilon: float,
) -> tf.Tensor:
    return tf.raw_ops.FusedBatchNormV3(
        x=images,
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=False,
    )[0]


def _normalize(
    shard: tf.Tensor,
    images: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    mean_square: tf.Tensor,
    *,
    epsilon: float,
) -> list[tf.Tensor]:
    exact_variance = tf.maximum(mean_square - mean * mean, 0)
    mean, variance = tf.cast(mean, tf.float32), tf.cast(exact_variance, tf.float32)
    outputs = _with_fixed_moments(images, scale, offset, mean, variance, epsilon)
    return [outputs, mean, _unbiased(shard, images, exact_variance), variance]


def _gradients(
    shard: tf.Tensor,
    gradient: tf.Tensor,
    images: tf.Tensor,
    scale: tf.Tensor,
    *saved: tf.Tensor,
    epsilon: float,
    is_training: bool,
) -> list[tf.Tensor]:
    """Those of the images, the scale and the offset. Unless `is_training`, moments are fixed."""
    results = tf.raw_ops.FusedBatchNormGradV3(
        y_backprop=gradient,
        x=images,
        scale=scale,
        reserve_space_1=saved[0],
        reserve_space_2=saved[1],
        reserve_space_3=saved[2] if is_training else tf.zeros([0]),
        epsilon=epsilon,
        is_training=is_training,
    )
    return list(results[:3])


def _add_gradient_through_moments(
    shard: tf.Tensor,
    direct: tf.Tensor,
    images: tf.Tensor,
    scale: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    of_scale: tf.Tensor,
    of_offset: tf.Tensor,
    *,
    epsilon: float,
) -> tf.Tensor:
    """That is -scale / deviation / count * (of_scale * normalized images + of_offset)."""
    count = tf.cast(tf.round(_count(images) / pieces.fraction(shard, tf.float64)), tf.float32)
    factor = -scale / (tf.sqrt(variance + epsilon) * count)
    moments = mean, variance, epsilon
    return direct + _with_fixed_moments(images, factor * of_scale, factor * of_offset, *moments)
