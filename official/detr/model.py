"""DETR: a ResNet, a transformer over its features, and heads on the decoder's queries.

Unlike the original's, its outputs do not depend on how far an image is padded. The backbone zeroes
the padding before every convolution that could see it, and the transformer takes each image's own
features only. So an image gives the same loss in any micro-batch.
"""

import dataclasses
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from official.layers.convolution import Conv2D
from official.resnet import model as resnet

from .transformer import Block, Linear, layer_norm, sine_positions


@dataclasses.dataclass(frozen=True)
class Size:
    stages: tuple[int, ...]
    bottleneck: bool
    stem_width: int
    width: int
    hidden: int
    encoder_layers: int
    decoder_layers: int
    heads: int = 8

    @property
    def stride(self) -> int:
        return 2 << len(self.stages)


SIZES = {
    "r50": Size((3, 4, 6, 3), True, 64, width=256, hidden=2048, encoder_layers=6, decoder_layers=6),
    "small": Size(
        (1, 1), False, 32, width=64, hidden=128, encoder_layers=1, decoder_layers=2, heads=4
    ),
}


class Features(NamedTuple):
    """What the heads work from."""

    queries: tf.Tensor  # [decoder layers, images, queries, width]
    memory: tf.Tensor  # [images, tokens, width]: each image's own cells, row by row.
    valid: tf.Tensor  # [images, tokens]
    stages: list[tf.Tensor]  # The backbone's, finest first.
    sizes: tf.Tensor  # [images, 2]: heights and widths without padding.


class Detr(keras.Model):
    """From padded RGB pixels between 0 and 255, and their true sizes, to logits and boxes."""

    def __init__(
        self,
        size: Size,
        classes: int,
        num_queries: int,
        dropout: float,
        mask_head: layers.Layer | None = None,
    ) -> None:
        super().__init__(name="detr")
        self.size, self.backbone = size, _backbone(size)
        self.projection = Conv2D(size.width, 1, name="input_projection")
        self.query_positions = layers.Embedding(
            num_queries,
            size.width,
            keras.initializers.RandomNormal(stddev=1),
            name="query_position_embeddings",
        )
        self.encoder, self.decoder = (
            [
                Block(
                    size.width,
                    size.heads,
                    size.hidden,
                    dropout,
                    part == "decoder",
                    name=f"{part}.layers.{i}",
                )
                for i in range(count)
            ]
            for part, count in (("encoder", size.encoder_layers), ("decoder", size.decoder_layers))
        )
        self.mask_head = mask_head
        self.last_norm = layer_norm("decoder.layernorm")
        self.class_head = Linear(classes + 1, name="class_labels_classifier", dtype="float32")
        self.box_head = [
            Linear(units, activation, name=f"bbox_predictor.layers.{i}", dtype="float32")
            for i, (units, activation) in enumerate([(size.width, "relu")] * 2 + [(4, "sigmoid")])
        ]
        _, _, features = self(
            tf.zeros([1, 32, 32, 3]), tf.constant([[32, 32]])
        )  # Makes the weights.
        if mask_head is not None:
            mask_head(features, tf.zeros([1, 2], tf.int32))

    def build(self, pixels_shape: tuple[int | None, ...]) -> None:
        """Each layer makes its own weights when it is first called."""

    def call(
        self, pixels: tf.Tensor, sizes: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, Features]:
        """Logits and boxes come for every layer of the decoder; the last is the prediction."""
        stages = self.backbone([pixels, sizes])
        memory, positions, valid = self._tokens(self.projection(stages[-1]), sizes)
        for block in self.encoder:
            memory = block(memory, positions, valid, training=training)
        places = tf.convert_to_tensor(
            self.query_positions(tf.range(self.query_positions.input_dim))
        )
        x, keys, outputs = (
            tf.zeros([tf.shape(pixels)[0], *places.shape], places.dtype),
            memory + positions,
            [],
        )
        for block in self.decoder:
            x = block(x, places, valid, memory, keys, training=training)
            outputs.append(x)
        boxes = queries = self.last_norm(tf.stack(outputs))
        for layer in self.box_head:
            boxes = layer(boxes)
        return self.class_head(queries), boxes, Features(queries, memory, valid, stages, sizes)

    def _tokens(self, grid: tf.Tensor, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Lists each image's own cells first, so that no token's place depends on padding."""
        heights, widths = tf.split(cells(sizes, self.size.stride), 2, axis=1)
        places = tf.range(tf.reduce_max(heights * widths))[None]
        y, x = tf.minimum(places // widths, heights - 1), places % widths
        tokens = pick(grid, y * tf.shape(grid)[2] + x)
        fractions = (tf.cast((v + 1) / n, tf.float32) for v, n in ((y, heights), (x, widths)))
        positions = sine_positions(next(fractions), next(fractions), self.size.width)
        return tokens, tf.cast(positions, tokens.dtype), places < heights * widths


def cells(sizes: tf.Tensor, stride: int) -> tf.Tensor:
    return (sizes + stride - 1) // stride


def inside(grid: tf.Tensor, sizes: tf.Tensor, stride: int) -> tf.Tensor:
    """For features at `stride`: 1 on each image and 0 on its padding, as [images, h, w, 1]."""
    own, shape = cells(sizes, stride), tf.shape(grid)
    rows, columns = (tf.sequence_mask(own[:, axis], shape[axis + 1], grid.dtype) for axis in (0, 1))
    return rows[:, :, None, None] * columns[:, None, :, None]


def pick(features: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Takes cells from [images, ..., channels], by their places within each image."""
    rows = tf.reshape(features, [tf.shape(features)[0], -1, features.shape[-1]])
    return tf.gather(rows, places, batch_dims=1)


class _ZeroPadding(layers.Layer):
    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, grid: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        return grid * inside(grid, sizes, self.stride)

    def compute_output_shape(self, grid_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return grid_shape


def _backbone(size: Size) -> keras.Model:
    pixels, sizes = keras.Input([None, None, 3]), keras.Input([2], dtype="int32")
    stages = resnet.imagenet_stages(
        resnet.normalize(pixels),
        size.stages,
        size.bottleneck,
        size.stem_width,
        last_scale=0.25,  # Frozen at zero, a block would never learn.
        clean=lambda x, stride: _ZeroPadding(stride)(x, sizes),
    )
    backbone = keras.Model([pixels, sizes], stages, name="backbone")
    for layer in backbone.layers:
        if isinstance(layer, resnet.ConvNorm):
            layer.norm.trainable = False
    return backbone
