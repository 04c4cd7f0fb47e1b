"""DETR's mask head: a query's attention over the image, refined through the backbone's stages."""

from typing import Any

import tensorflow as tf
from keras import layers

from official.layers.convolution import Conv2D

from . import model
from .transformer import Linear, attention_weights

STRIDE = 4  # Of the masks, in the image.
_GROUPS = 4


class MaskHead(layers.Layer):
    """Gives mask logits [pairs, height, width] for `pairs` of an image and one of its queries."""

    def __init__(self, size: model.Size) -> None:
        super().__init__(name="mask_head")
        self.size = size
        self.q, self.k = Linear(size.width, name="q"), Linear(size.width, name="k")
        widths = [max(size.width >> (level + 1), 16) for level in range(len(size.stages))]
        self.first = _ConvGroupNorm(size.width, name="first")
        self.refine = [_ConvGroupNorm(width, name=f"refine{i}") for i, width in enumerate(widths)]
        self.adapt = [Conv2D(width, 1, name=f"adapt{i}") for i, width in enumerate(widths[:-1])]
        self.last = Conv2D(1, 3, name="last", dtype="float32")

    def call(self, features: model.Features, pairs: tf.Tensor) -> tf.Tensor:
        memory, images, stride = features.memory, pairs[:, 0], self.size.stride
        weights = attention_weights(
            self.q(features.queries[-1]), self.k(memory), features.valid, self.size.heads
        )
        # Scaled so that even attention is 1, whatever the size of the image.
        weights *= tf.reduce_sum(tf.cast(features.valid, tf.float32), 1)[:, None, None, None]
        maps = tf.cast(tf.gather_nd(tf.transpose(weights, [0, 2, 3, 1]), pairs), memory.dtype)
        tokens = tf.concat([tf.gather(memory, images), maps], -1)
        sizes, shape = tf.gather(features.sizes, images), tf.shape(features.stages[-1])
        widths = model.cells(sizes, stride)[:, 1, None, None]
        places = tf.range(shape[1])[:, None] * widths + tf.range(shape[2])
        x = tf.gather(tokens, tf.minimum(places, tf.shape(tokens)[1] - 1), batch_dims=1)
        x = tf.ensure_shape(x, [None, None, None, self.size.width + self.size.heads])
        on_image = model.inside(x, sizes, stride)
        x = self.refine[0](self.first(x * on_image, on_image), on_image)
        for stage, adapt, refine in zip(
            features.stages[-2::-1], self.adapt, self.refine[1:], strict=True
        ):
            finer, stride = tf.gather(adapt(stage), images), stride // 2
            doubled = tf.repeat(tf.repeat(x, 2, 1), 2, 2)[
                :, : tf.shape(finer)[1], : tf.shape(finer)[2]
            ]
            on_image = model.inside(finer, sizes, stride)
            x = refine(tf.ensure_shape(finer + doubled, finer.shape) * on_image, on_image)
        return self.last(x)[..., 0]


class _ConvGroupNorm(layers.Layer):
    """A convolution, group norm and ReLU, in which padding is zero and enters no statistic."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conv = Conv2D(width, 3, kernel_initializer="he_uniform", name="conv")

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        self.conv.build(x_shape)
        self.gamma = self.add_weight([self.conv.filters], "ones", autocast=False, name="gamma")
        self.beta = self.add_weight([self.conv.filters], "zeros", autocast=False, name="beta")

    def call(self, x: tf.Tensor, on_image: tf.Tensor) -> tf.Tensor:
        y, weights = tf.cast(self.conv(x), tf.float32), tf.cast(on_image, tf.float32)
        width = self.conv.filters

        def group_mean(values: tf.Tensor) -> tf.Tensor:
            means = tf.reduce_sum(values * weights, [1, 2]) / tf.reduce_sum(weights, [1, 2])
            groups = tf.reduce_mean(tf.reshape(means, [-1, _GROUPS, width // _GROUPS]), 2)
            return tf.reshape(tf.repeat(groups, width // _GROUPS, 1), [-1, 1, 1, width])

        y -= group_mean(y)
        y = y * tf.math.rsqrt(group_mean(tf.square(y)) + 1e-5) * self.gamma + self.beta
        return tf.cast(tf.nn.relu(y) * weights, x.dtype)
