"""DETR: a ResNet, a transformer over its features, and heads on the decoder's queries.

Unlike the original's, its outputs do not depend on how far an image is padded. The backbone zeroes
the padding before every convolution that could see it, and the transformer takes each image's own
features only. So an image gives the same loss in any micro-batch.

The layers' `name=` are those of the transformers library, whose weights are loaded by them. Saved
weights are keyed by these names, and by the names of the layers' attributes and classes.
"""

import dataclasses
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import layers

from official.layers import Conv2D

from . import backbone, grids
from .transformer import Block, Linear, layer_norm, sine_positions


@dataclasses.dataclass(frozen=True)
class Size:
    """The dimensions of a DETR."""

    stages: tuple[int, ...]  # The number of residual blocks in each stage of the backbone.
    bottleneck: bool  # Whether those are bottleneck blocks, as in ResNet-50.
    stem_width: int  # The channels of the backbone's first convolution.
    width: int  # The channels of the transformer: the paper's d.
    hidden: int  # The channels inside its feed-forward networks.
    encoder_layers: int
    decoder_layers: int
    heads: int = 8

    @property
    def stride(self) -> int:
        """The stride of the backbone's last stage. The first has 4, and each other doubles it."""
        return 4 * 2 ** (len(self.stages) - 1)


SIZES = {
    "r50": Size(
        stages=(3, 4, 6, 3),
        bottleneck=True,
        stem_width=64,
        width=256,
        hidden=2048,
        encoder_layers=6,
        decoder_layers=6,
        heads=8,
    ),
    "small": Size(
        stages=(1, 1),
        bottleneck=False,
        stem_width=32,
        width=64,
        hidden=128,
        encoder_layers=1,
        decoder_layers=2,
        heads=4,
    ),
}


class Features(NamedTuple):
    """What the mask head works from."""

    queries: tf.Tensor  # [decoder layers, images, queries, width]: the decoder's outputs.
    memory: tf.Tensor  # [images, tokens, width]: the encoder's output.
    valid: tf.Tensor  # bool [images, tokens]: false for padding.
    stages: list[tf.Tensor]  # The backbone's grids, finest first.
    sizes: tf.Tensor  # [images, 2]: heights and widths in pixels, without padding.


class Predictions(NamedTuple):
    """The outputs of every decoder layer. The last is the result; the others help in training."""

    logits: tf.Tensor  # [decoder layers, images, queries, classes + 1], with "no object" last.
    # [decoder layers, images, queries, 4]: centre x, centre y, width and height, in fractions of
    # the image without its padding.
    boxes: tf.Tensor
    features: Features


class _Tokens(NamedTuple):
    """The encoder's input: each image's own cells, row by row, and then padding."""

    values: tf.Tensor  # [images, tokens, width]
    positions: tf.Tensor  # [images, tokens, width]: their positional encodings.
    valid: tf.Tensor  # bool [images, tokens]: false for padding.


class Detr(keras.Model):
    """The detector. All its weights exist once it is constructed.

    Args:
        size: Its dimensions.
        classes: The number of classes, without "no object".
        num_queries: The number of predictions for an image.
        dropout: The rate of dropout in the transformer.
        mask_head: A `MaskHead`, or None. The model holds it and does not call it, because only the
            caller knows which queries need a mask.
    """

    def __init__(
        self,
        size: Size,
        classes: int,
        num_queries: int,
        dropout: float,
        mask_head: layers.Layer | None = None,
    ) -> None:
        super().__init__(name="detr")
        self.size = size
        self.backbone = backbone.build(size.stages, size.bottleneck, size.stem_width)
        self.projection = Conv2D(size.width, kernel_size=1, name="input_projection")
        # The paper's object queries: a learned positional encoding for each query.
        self.query_positions = layers.Embedding(
            input_dim=num_queries,
            output_dim=size.width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=1),
            name="query_position_embeddings",
        )

        def block(name: str, attends_to_memory: bool) -> Block:
            return Block(size.width, size.heads, size.hidden, dropout, attends_to_memory, name=name)

        self.encoder = [
            block(f"encoder.layers.{index}", attends_to_memory=False)
            for index in range(size.encoder_layers)
        ]
        self.decoder = [
            block(f"decoder.layers.{index}", attends_to_memory=True)
            for index in range(size.decoder_layers)
        ]
        self.mask_head = mask_head
        self.last_norm = layer_norm("decoder.layernorm")

        # The heads stay in float32 under mixed precision, because the loss is taken from them.
        self.class_head = Linear(classes + 1, name="class_labels_classifier", dtype="float32")
        self.box_head = [
            Linear(size.width, activation="relu", name="bbox_predictor.layers.0", dtype="float32"),
            Linear(size.width, activation="relu", name="bbox_predictor.layers.1", dtype="float32"),
            Linear(4, activation="sigmoid", name="bbox_predictor.layers.2", dtype="float32"),
        ]
        self._create_weights()

    def build(self, pixels_shape: tuple[int | None, ...]) -> None:
        """Does nothing: each layer creates its own weights when it is first called."""

    def call(
        self,
        pixels: tf.Tensor,
        sizes: tf.Tensor,
        training: bool = False,
        static_shapes: bool = False,
    ) -> Predictions:
        """Predicts a class and a box for each query.

        Args:
            pixels: float [images, height, width, 3], RGB from 0 to 255. Images are padded at the
                bottom and on the right, with any values.
            sizes: int32 [images, 2], their heights and widths without padding.
            training: Whether to apply dropout.
            static_shapes: Makes every shape follow from that of `pixels` alone, as XLA needs. The
                transformer then computes more padding.

        Returns:
            The logits and boxes of every decoder layer, and the features for the mask head.
        """
        stages = self.backbone([pixels, sizes])
        tokens = self._tokenize(self.projection(stages[-1]), sizes, static_shapes)

        memory = tokens.values
        for block in self.encoder:
            memory = block(memory, tokens.positions, tokens.valid, training=training)

        queries = self._decode(memory, tokens, training)

        boxes = queries
        for layer in self.box_head:
            boxes = layer(boxes)
        logits = self.class_head(queries)

        features = Features(queries, memory, tokens.valid, stages, sizes)
        return Predictions(logits, boxes, features)

    def _tokenize(self, grid: tf.Tensor, sizes: tf.Tensor, static_shapes: bool) -> _Tokens:
        """Lists each image's own cells row by row, and puts all padding after them.

        A plain reshape would mix the padding in. A token's index, and with it its dropout, would
        then depend on the other images in the batch.
        """
        cell_counts = grids.unpadded_sizes(sizes, self.size.stride)
        heights, widths = cell_counts[:, :1], cell_counts[:, 1:]  # Each is [images, 1].
        token_counts = heights * widths
        padded_height, padded_width = tf.unstack(tf.shape(grid)[1:3])
        num_tokens = padded_height * padded_width if static_shapes else tf.reduce_max(token_counts)
        token_indices = tf.range(num_tokens)[None]  # [1, tokens]
        valid = token_indices < token_counts

        # Tokens past the end of an image repeat its last row, so that they stay within the grid.
        rows = tf.minimum(token_indices // widths, heights - 1)
        columns = token_indices % widths
        values = grids.gather_cells(grid, rows * padded_width + columns)

        # As in the original, positions count from one and are fractions of the unpadded image.
        y = tf.cast(rows + 1, tf.float32) / tf.cast(heights, tf.float32)
        x = tf.cast(columns + 1, tf.float32) / tf.cast(widths, tf.float32)
        positions = sine_positions(y, x, self.size.width)
        return _Tokens(values, tf.cast(positions, values.dtype), valid)

    def _decode(self, memory: tf.Tensor, tokens: _Tokens, training: bool) -> tf.Tensor:
        """Returns the queries after each layer, as [decoder layers, images, queries, width]."""
        num_images = tf.shape(memory)[0]
        num_queries = self.query_positions.input_dim
        query_positions = self.query_positions(tf.range(num_queries))  # [queries, width]

        # The queries start at zero, so at first only their positions tell them apart.
        queries = tf.zeros([num_images, num_queries, self.size.width], query_positions.dtype)
        memory_keys = memory + tokens.positions
        layer_outputs = []
        for block in self.decoder:
            queries = block(
                queries,
                positions=query_positions,
                valid=tokens.valid,
                memory=memory,
                memory_keys=memory_keys,
                training=training,
            )
            layer_outputs.append(queries)
        return self.last_norm(tf.stack(layer_outputs))

    def _create_weights(self) -> None:
        """Calls every layer once, on a small blank image."""
        pixels = tf.zeros([1, 32, 32, 3])
        sizes = tf.constant([[32, 32]])
        predictions = self(pixels, sizes)
        if self.mask_head is not None:
            first_image_and_query = tf.constant([[0, 0]])
            self.mask_head(predictions.features, first_image_and_query)
