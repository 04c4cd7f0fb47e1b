"""DETR's mask head: a query's attention over the image, refined through the backbone's stages."""

from typing import Any

import tensorflow as tf
from keras import layers

from official.layers import Conv2D

from . import grids
from .model import Features, Size
from .transformer import Linear, attention_weights

STRIDE = 4  # A cell of a mask covers this many pixels each way, as in the backbone's first stage.

_MIN_WIDTH = 16
_NORM_GROUPS = 4
_NORM_EPSILON = 1e-5


class MaskHead(layers.Layer):
    """Predicts the masks of chosen queries, in the manner of a feature pyramid network.

    Args:
        size: The dimensions of the DETR that it belongs to.
    """

    def __init__(self, size: Size) -> None:
        super().__init__(name="mask_head")
        self.size = size
        # These project the decoder's queries and the memory, for the attention between them.
        self.q = Linear(size.width, name="q")
        self.k = Linear(size.width, name="k")

        # There is a level for each stage of the backbone, coarsest first. Each halves the channels.
        levels = range(len(size.stages))
        widths = [max(size.width // 2 ** (level + 1), _MIN_WIDTH) for level in levels]
        self.first = _ConvGroupNorm(size.width, name="first")
        self.refine = [_ConvGroupNorm(widths[level], name=f"refine{level}") for level in levels]
        # The lateral connections: 1x1 convolutions that give a backbone stage as many channels as
        # the coarser level has, so that the two can be added.
        self.adapt = [
            Conv2D(widths[level], kernel_size=1, name=f"adapt{level}") for level in levels[:-1]
        ]
        self.last = Conv2D(1, kernel_size=3, name="last", dtype="float32")

    def call(self, features: Features, pairs: tf.Tensor) -> tf.Tensor:
        """Predicts a mask for each pair of an image and one of its queries.

        Args:
            features: From the model's call on the batch.
            pairs: int32 [pairs, 2], each the index of an image and the index of a query.

        Returns:
            float32 logits [pairs, height, width], at `STRIDE` in the padded batch.
        """
        image_indices = pairs[:, 0]
        sizes = tf.gather(features.sizes, image_indices)
        stride = self.size.stride

        attention = self._attention_maps(features, pairs)
        memory = tf.gather(features.memory, image_indices)
        tokens = tf.concat([memory, attention], axis=-1)  # [pairs, tokens, width + heads]
        x = self._as_grid(tokens, sizes, like=features.stages[-1])

        on_image = grids.valid_cells(x, sizes, stride)
        x = self.first(x * on_image, on_image)
        x = self.refine[0](x, on_image)

        finer_stages = reversed(features.stages[:-1])
        for stage, adapt, refine in zip(finer_stages, self.adapt, self.refine[1:], strict=True):
            stride //= 2
            lateral = tf.gather(adapt(stage), image_indices)
            x = lateral + _upsample(x, like=lateral)
            x = tf.ensure_shape(x, lateral.shape)  # Upsampling loses the static channel count.
            on_image = grids.valid_cells(lateral, sizes, stride)
            x = refine(x * on_image, on_image)
        return self.last(x)[..., 0]

    def _attention_maps(self, features: Features, pairs: tf.Tensor) -> tf.Tensor:
        """Returns how much each pair's query attends to each token, as [pairs, tokens, heads]."""
        queries = self.q(features.queries[-1])  # Those of the decoder's last layer.
        keys = self.k(features.memory)
        weights = attention_weights(queries, keys, features.valid, self.size.heads)

        # The weights are scaled so that uniform attention is 1, whatever the size of the image.
        token_counts = tf.reduce_sum(tf.cast(features.valid, tf.float32), axis=1)
        weights *= token_counts[:, None, None, None]

        weights = tf.transpose(weights, [0, 2, 3, 1])  # [images, queries, tokens, heads]
        return tf.cast(tf.gather_nd(weights, pairs), features.memory.dtype)

    def _as_grid(self, tokens: tf.Tensor, sizes: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """Puts tokens back in rows, in a grid of the height and width of `like`."""
        rows = tf.range(tf.shape(like)[1])[:, None]  # [height, 1]
        columns = tf.range(tf.shape(like)[2])  # [width]
        row_lengths = grids.unpadded_sizes(sizes, self.size.stride)[:, 1]  # [pairs]
        token_indices = rows * row_lengths[:, None, None] + columns  # [pairs, height, width]

        # The cells of the padding may take any token that exists, since the caller zeroes them.
        last_token = tf.shape(tokens)[1] - 1
        grid = tf.gather(tokens, tf.minimum(token_indices, last_token), batch_dims=1)
        return tf.ensure_shape(grid, [None, None, None, self.size.width + self.size.heads])


def _upsample(grid: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Doubles a grid's height and width. Where `like` has an odd side, the extra cell is cut."""
    grid = tf.repeat(grid, 2, axis=1)
    grid = tf.repeat(grid, 2, axis=2)
    height = tf.shape(like)[1]
    width = tf.shape(like)[2]
    return grid[:, :height, :width]


class _ConvGroupNorm(layers.Layer):
    """A convolution, group norm and ReLU, in which padding is zero and enters no statistic."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conv = Conv2D(width, kernel_size=3, kernel_initializer="he_uniform", name="conv")

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        self.conv.build(x_shape)
        shape = [self.conv.filters]
        # The norm is computed in float32, so mixed precision must not cast its weights.
        self.gamma = self.add_weight(shape, initializer="ones", autocast=False, name="gamma")
        self.beta = self.add_weight(shape, initializer="zeros", autocast=False, name="beta")

    def call(self, x: tf.Tensor, on_image: tf.Tensor) -> tf.Tensor:
        """Takes a grid, and its `grids.valid_cells`."""
        y = tf.cast(self.conv(x), tf.float32)
        on_image = tf.cast(on_image, tf.float32)

        centred = y - self._group_mean(y, on_image)
        variance = self._group_mean(tf.square(centred), on_image)
        normalized = centred * tf.math.rsqrt(variance + _NORM_EPSILON)
        y = tf.nn.relu(normalized * self.gamma + self.beta)
        return tf.cast(y * on_image, x.dtype)

    def _group_mean(self, grid: tf.Tensor, on_image: tf.Tensor) -> tf.Tensor:
        """Gives each channel the mean of its group over the image, as [pairs, 1, 1, channels]."""
        channels = self.conv.filters
        group_size = channels // _NORM_GROUPS
        channel_sums = tf.reduce_sum(grid * on_image, axis=[1, 2])
        channel_means = channel_sums / tf.reduce_sum(on_image, axis=[1, 2])

        grouped = tf.reshape(channel_means, [-1, _NORM_GROUPS, group_size])
        group_means = tf.reduce_mean(grouped, axis=2)
        for_each_channel = tf.repeat(group_means, group_size, axis=1)
        return tf.reshape(for_each_channel, [-1, 1, 1, channels])
