"""DETR in Keras's own layers, for images without padding. See `official.layers.stock`."""

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from official.layers import stock
from official.resnet import model as resnet

from .model import Detr
from .transformer import Attention, Block, wavelengths


def copy_of(network: Detr) -> keras.Model:
    """Returns a model from "images" to the last decoder layer's "logits" and "relative_boxes".

    Args:
        network: The trained one.
    """
    images = keras.Input([None, None, 3], name="images")
    grid = network.projection.as_stock(_backbone(network)(images))
    channels = grid.shape[-1]
    positions = _positions(grid)

    memory = layers.Reshape([-1, channels])(grid)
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


def _positions(grid: KerasTensor) -> KerasTensor:
    """As `transformer.sine_positions`, for each cell of the grid: [images, tokens, channels]."""
    channels = grid.shape[-1]
    ones = ops.ones_like(grid[..., :1])
    frequencies = np.repeat(2 * np.pi / wavelengths(channels).numpy(), 2)
    phases = np.resize(np.array([0, np.pi / 2], np.float32), len(frequencies))  # Sine, cosine.
    waves = []
    for axis in (1, 2):
        fractions = ops.cumsum(ones, axis) / ops.sum(ones, axis, keepdims=True)
        waves.append(ops.sin(fractions * frequencies + phases))
    return layers.Reshape([-1, channels])(ops.concatenate(waves, axis=-1))


def _backbone(network: Detr) -> keras.Model:
    """Images of one size have no padding, so this is a plain ResNet."""
    size = network.size
    pixels = keras.Input([None, None, 3])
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
    positions: KerasTensor,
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
