"""DETR in Keras's own layers, for images of one size. See `official.layers.stock`."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers, ops

from official.layers import stock
from official.resnet import model as resnet

from .model import Detr
from .transformer import Attention, Block, sine_positions


def copy_of(network: Detr, sides: Sequence[int]) -> keras.Model:
    """Returns a model from "images" to the last decoder layer's "logits" and "relative_boxes".

    Args:
        network: The trained one.
        sides: The height and the width of the images.
    """
    images = keras.Input([*sides, 3], name="images")
    grid = network.projection.as_stock(_backbone(network, sides)(images))
    _, height, width, channels = grid.shape
    y, x = np.mgrid[1 : height + 1, 1 : width + 1].reshape(2, 1, -1).astype(np.float32)
    positions = sine_positions(tf.constant(y / height), tf.constant(x / width), channels).numpy()

    memory = layers.Reshape([height * width, channels])(grid)
    for block in network.encoder:
        memory = _block(block, memory, positions)

    embedding = network.query_positions
    num_queries = embedding.input_dim
    indices = ops.zeros_like(memory[:, 0, :1], "int32") + np.arange(num_queries, dtype=np.int32)
    table = layers.Embedding(num_queries, channels, name=embedding.name)
    query_positions = stock.apply(table, embedding.weights, indices)  # [images, queries, channels]
    queries = ops.zeros_like(query_positions)
    memory_keys = memory + positions
    for block in network.decoder:
        queries = _block(block, queries, query_positions, memory, memory_keys)
    queries = _norm(network.last_norm, queries, network.last_norm.name)

    boxes = queries
    for layer in network.box_head:
        boxes = _dense(layer, boxes, layer.name)
    logits = _dense(network.class_head, queries, network.class_head.name)
    return keras.Model(images, {"logits": logits, "relative_boxes": boxes}, name="detr")


def _backbone(network: Detr, sides: Sequence[int]) -> keras.Model:
    """Images of one size have no padding, so this is a plain ResNet."""
    size = network.size
    pixels = keras.Input([*sides, 3])
    stages = resnet.imagenet_stages(
        resnet.normalize(pixels), size.stages, size.bottleneck, size.stem_width
    )
    plain = keras.Model(pixels, stages[-1], name="backbone")
    for layer in plain.layers:
        if isinstance(layer, resnet.ConvNorm):
            trained = network.backbone.get_layer(layer.name)
            layer.kernel.assign(trained.kernel)
            layer.norm.set_weights(trained.norm.get_weights())
            layer.norm.trainable = False
    return stock.copy_of(plain)


def _block(
    block: Block,
    x: KerasTensor,
    positions: KerasTensor | np.ndarray,
    memory: KerasTensor | None = None,
    memory_keys: KerasTensor | None = None,
) -> KerasTensor:
    """As `Block.call`."""

    def name(layer: layers.Layer) -> str:
        return f"{block.name}.{layer.name}"

    x_with_positions = x + positions
    update = _attend(block.own, x_with_positions, x_with_positions, x, name(block.own))
    x = _norm(block.own_norm, x + update, name(block.own_norm))
    if memory is not None:
        update = _attend(block.cross, x + positions, memory_keys, memory, name(block.cross))
        x = _norm(block.cross_norm, x + update, name(block.cross_norm))
    hidden = _dense(block.widen, x, name(block.widen))
    update = _dense(block.narrow, hidden, name(block.narrow))
    return _norm(block.last_norm, x + update, name(block.last_norm))


def _attend(
    attention: Attention, queries: KerasTensor, keys: KerasTensor, values: KerasTensor, name: str
) -> KerasTensor:
    head_width = queries.shape[-1] // attention.heads
    layer = layers.MultiHeadAttention(attention.heads, head_width, name=name)
    projections = (attention.q, attention.k, attention.v, attention.out)
    weights = [weight for projection in projections for weight in projection.weights]
    return stock.apply(layer, weights, queries, values, keys)


def _dense(layer: layers.Dense, x: KerasTensor, name: str) -> KerasTensor:
    return stock.apply(layers.Dense(layer.units, layer.activation, name=name), layer.weights, x)


def _norm(layer: layers.LayerNormalization, x: KerasTensor, name: str) -> KerasTensor:
    return stock.apply(
        layers.LayerNormalization(epsilon=layer.epsilon, name=name), layer.weights, x
    )
