"""DETR's transformer. Positions are added to queries and keys, and each norm follows its sum."""

import math
from typing import Any

import tensorflow as tf
from keras import layers

from official.layers.keyed import Dropout


def sine_positions(y: tf.Tensor, x: tf.Tensor, width: int) -> tf.Tensor:
    """Encodes coordinates, given as fractions of the image, in `width` channels: y, then x."""
    periods = 10000 ** (tf.range(width // 4, dtype=tf.float32) / (width // 4))
    angles = 2 * math.pi * tf.stack([y, x], -1)[..., None] / periods
    waves = tf.stack([tf.sin(angles), tf.cos(angles)], -1)
    return tf.reshape(waves, [tf.shape(y)[0], tf.shape(y)[1], width])


class Linear(layers.Dense):
    """Dense on rows. Its gradient is then one matrix product, and not one for each image."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(inputs, [-1, inputs.shape[-1]])
        outputs = self.activation(tf.nn.bias_add(tf.matmul(rows, self.kernel), self.bias))
        outputs = tf.reshape(outputs, tf.concat([tf.shape(inputs)[:-1], [self.units]], 0))
        return tf.ensure_shape(outputs, [*inputs.shape[:-1], self.units])


def split_heads(x: tf.Tensor, heads: int) -> tf.Tensor:
    """From [images, tokens, width] to [images, heads, tokens, width / heads]."""
    shape = tf.shape(x)
    return tf.transpose(
        tf.reshape(x, [shape[0], shape[1], heads, x.shape[2] // heads]), [0, 2, 1, 3]
    )


def attention_weights(
    queries: tf.Tensor, keys: tf.Tensor, valid: tf.Tensor | None, heads: int
) -> tf.Tensor:
    """Returns float32 [images, heads, queries, keys]. Keys that are not `valid` get nothing."""
    queries = split_heads(queries * (queries.shape[-1] // heads) ** -0.5, heads)
    scores = tf.cast(tf.matmul(queries, split_heads(keys, heads), transpose_b=True), tf.float32)
    if valid is not None:
        scores += tf.where(valid, 0.0, -1e9)[:, None, None]
    return tf.nn.softmax(scores)


class Attention(layers.Layer):
    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.dropout = heads, Dropout(dropout)
        self.q, self.k, self.v, self.out = (
            Linear(width, name=f"{n}_proj") for n in ("q", "k", "v", "out")
        )

    def call(
        self,
        queries: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        valid: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        weights = attention_weights(self.q(queries), self.k(keys), valid, self.heads)
        mixed = self.dropout(weights, training=training) @ split_heads(self.v(values), self.heads)
        joined = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), tf.shape(queries))
        return self.out(tf.ensure_shape(joined, queries.shape))


class Block(layers.Layer):
    """A layer of the encoder or, with `attends_to_memory`, of the decoder."""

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
        self.own = Attention(width, heads, dropout, name="self_attn")
        self.own_norm = layer_norm("self_attn_layer_norm")
        if attends_to_memory:
            self.cross = Attention(width, heads, dropout, name="encoder_attn")
            self.cross_norm = layer_norm("encoder_attn_layer_norm")
        self.widen, self.narrow = Linear(hidden, "relu", name="fc1"), Linear(width, name="fc2")
        self.last_norm = layer_norm("final_layer_norm")
        self.dropout = Dropout(dropout)

    def call(
        self,
        x: tf.Tensor,
        positions: tf.Tensor,
        valid: tf.Tensor,
        memory: tf.Tensor | None = None,
        memory_keys: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """`valid` marks the image's tokens, which are `x` in the encoder and else `memory`."""

        def drop(y: tf.Tensor) -> tf.Tensor:
            return self.dropout(y, training=training)

        placed = x + positions
        own_valid = valid if memory is None else None
        x = self.own_norm(x + drop(self.own(placed, placed, x, own_valid, training=training)))
        if memory is not None:
            found = self.cross(x + positions, memory_keys, memory, valid, training=training)
            x = self.cross_norm(x + drop(found))
        return self.last_norm(x + drop(self.narrow(drop(self.widen(x)))))


def layer_norm(name: str) -> layers.Layer:
    return layers.LayerNormalization(epsilon=1e-5, name=name)
