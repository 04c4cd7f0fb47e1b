"""DETR's transformer.

It differs from the usual one in that positions are added to the queries and keys of every
attention, and never to the values. Each layer norm comes after its residual sum.
"""

import math
from typing import Any

import tensorflow as tf
from keras import layers

from official.layers import Dropout

_TEMPERATURE = 10000  # The longest wavelength of the positional encodings, in image sides.
_MASKED_SCORE = -1e9  # After the softmax, a key with this score has a weight of exactly zero.


def sine_positions(y: tf.Tensor, x: tf.Tensor, width: int) -> tf.Tensor:
    """Computes the fixed positional encodings of the image's tokens.

    Args:
        y: float32 [images, tokens], each token's row as a fraction of its image's height.
        x: Likewise, its column as a fraction of the width.
        width: The channels of the result, a multiple of 4.

    Returns:
        [images, tokens, width]. The first half encodes y and the second x, each as a sine and a
        cosine for one wavelength after another.
    """
    coordinates = tf.stack([y, x], axis=-1)[..., None]  # [images, tokens, 2, 1]
    angles = 2 * math.pi * coordinates / wavelengths(width)  # [images, tokens, 2, wavelengths]
    waves = tf.stack([tf.sin(angles), tf.cos(angles)], axis=-1)

    num_images = tf.shape(y)[0]
    num_tokens = tf.shape(y)[1]
    return tf.reshape(waves, [num_images, num_tokens, width])


def wavelengths(width: int) -> tf.Tensor:
    """Those of positional encodings with `width` channels, as float32 [width / 4]."""
    count = width // 4
    return _TEMPERATURE ** (tf.range(count, dtype=tf.float32) / count)


class Linear(layers.Dense):
    """A `Dense` that flattens its leading axes.

    The kernel's gradient is then one matrix product, and not one for each image.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
        rows = tf.nn.bias_add(tf.matmul(rows, self.kernel), self.bias)
        rows = self.activation(rows)

        output_shape = tf.concat([tf.shape(inputs)[:-1], [self.units]], axis=0)
        outputs = tf.reshape(rows, output_shape)
        # The reshape forgets the sizes that are known at tracing, and the next layer needs them.
        return tf.ensure_shape(outputs, [*inputs.shape[:-1], self.units])


def split_heads(x: tf.Tensor, heads: int) -> tf.Tensor:
    """Reshapes [images, tokens, width] to [images, heads, tokens, width / heads]."""
    num_images = tf.shape(x)[0]
    num_tokens = tf.shape(x)[1]
    head_width = x.shape[2] // heads
    x = tf.reshape(x, [num_images, num_tokens, heads, head_width])
    return tf.transpose(x, [0, 2, 1, 3])


def attention_weights(
    queries: tf.Tensor, keys: tf.Tensor, valid: tf.Tensor | None, heads: int
) -> tf.Tensor:
    """Computes the weights of scaled dot-product attention.

    Args:
        queries: [images, queries, width], already projected.
        keys: [images, keys, width], already projected.
        valid: bool [images, keys], false for keys that get no attention. None if all are valid.
        heads: The number of attention heads.

    Returns:
        float32 [images, heads, queries, keys], which add up to 1 over the keys.
    """
    head_width = queries.shape[-1] // heads
    queries = split_heads(queries * head_width**-0.5, heads)
    keys = split_heads(keys, heads)
    scores = tf.matmul(queries, keys, transpose_b=True)
    scores = tf.cast(scores, tf.float32)  # The masked score would overflow float16.
    if valid is not None:
        key_bias = tf.where(valid, 0.0, _MASKED_SCORE)
        scores += key_bias[:, None, None, :]
    return tf.nn.softmax(scores)


class Attention(layers.Layer):
    """Multi-head attention, with dropout on its weights."""

    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.dropout = Dropout(dropout)
        self.q = Linear(width, name="q_proj")
        self.k = Linear(width, name="k_proj")
        self.v = Linear(width, name="v_proj")
        self.out = Linear(width, name="out_proj")

    def build(self, queries_shape: tuple[int | None, ...]) -> None:
        """Does nothing. Without it, Keras would trace `call` just to build the inner layers."""

    def call(
        self,
        queries: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        valid: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """Lets each query attend to the keys.

        Args:
            queries: [images, queries, width].
            keys: [images, keys, width].
            values: [images, keys, width].
            valid: bool [images, keys], false for keys that get no attention. None if all are valid.
            training: Whether to apply dropout.

        Returns:
            [images, queries, width].
        """
        weights = attention_weights(self.q(queries), self.k(keys), valid, self.heads)
        # As a Keras layer, the dropout also casts the weights from float32 to the values' dtype.
        weights = self.dropout(weights, training=training)
        head_values = split_heads(self.v(values), self.heads)
        attended = weights @ head_values  # [images, heads, queries, width / heads]

        attended = tf.transpose(attended, [0, 2, 1, 3])
        attended = tf.reshape(attended, tf.shape(queries))
        attended = tf.ensure_shape(attended, queries.shape)
        return self.out(attended)


class Block(layers.Layer):
    """A layer of the encoder or of the decoder.

    Args:
        width: The channels of its input and output.
        heads: The number of attention heads.
        hidden: The channels inside its feed-forward network.
        dropout: The rate of dropout.
        attends_to_memory: True for a decoder layer, which also attends to the encoder's output.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        dropout: float,
        attends_to_memory: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # Saved weights are keyed by these attribute names. `own` is the self-attention, `cross` is
        # the attention to the memory, and `widen` and `narrow` are the feed-forward network.
        self.own = Attention(width, heads, dropout, name="self_attn")
        self.own_norm = layer_norm("self_attn_layer_norm")
        if attends_to_memory:
            self.cross = Attention(width, heads, dropout, name="encoder_attn")
            self.cross_norm = layer_norm("encoder_attn_layer_norm")
        self.widen = Linear(hidden, activation="relu", name="fc1")
        self.narrow = Linear(width, name="fc2")
        self.last_norm = layer_norm("final_layer_norm")
        self.dropout = Dropout(dropout)

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        """Does nothing, as in `Attention`."""

    def call(
        self,
        x: tf.Tensor,
        positions: tf.Tensor,
        valid: tf.Tensor,
        memory: tf.Tensor | None = None,
        memory_keys: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """Applies self-attention, in the decoder cross-attention, and the feed-forward network.

        Args:
            x: [images, length, width]: the image's tokens in the encoder, and else the queries.
            positions: The positional encodings of `x`, which broadcast against it.
            valid: bool [images, tokens], false for the image's tokens that are padding.
            memory: In the decoder, the encoder's output, as [images, tokens, width].
            memory_keys: In the decoder, the memory plus its positional encodings.
            training: Whether to apply dropout.

        Returns:
            The new `x`.
        """
        is_decoder = memory is not None

        x_with_positions = x + positions
        valid_keys = None if is_decoder else valid  # The decoder's `x` has no padding to hide.
        update = self.own(
            queries=x_with_positions,
            keys=x_with_positions,
            values=x,
            valid=valid_keys,
            training=training,
        )
        x = self.own_norm(x + self.dropout(update, training=training))

        if is_decoder:
            update = self.cross(
                queries=x + positions,
                keys=memory_keys,
                values=memory,
                valid=valid,
                training=training,
            )
            x = self.cross_norm(x + self.dropout(update, training=training))

        hidden = self.dropout(self.widen(x), training=training)
        update = self.narrow(hidden)
        return self.last_norm(x + self.dropout(update, training=training))


def layer_norm(name: str) -> layers.Layer:
    """Makes a layer norm with PyTorch's epsilon, which the published weights were trained with.

    Args:
        name: The layer's name.

    Returns:
        The layer.
    """
    return layers.LayerNormalization(epsilon=1e-5, name=name)
