"""Finds stock Keras layers whose result still depends on how the batch is split."""

from collections.abc import Iterator

import keras

from official.internals import keras_hooks


def find(model: keras.Model) -> list[str]:
    """Returns a sentence for each kind of such layer in `model`, with the fix."""
    found: dict[str, str] = {}
    for layer in keras_hooks.all_layers(model):
        for fault in _faults(layer):
            found.setdefault(fault, f"The layer {layer.name!r} ({type(layer).__name__}) {fault}")
    return list(found.values())


def _faults(layer: keras.Layer) -> Iterator[str]:
    is_norm = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    if is_norm and layer.synchronized:
        yield (
            "sums over the replicas in each micro-batch. Drop `synchronized`, and choose its "
            "groups with --micro_batch_size."
        )
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        yield "carries its state from one batch to the next. Drop `stateful`, and pass it in."
    if isinstance(layer, keras.layers.SpectralNormalization):
        yield "assigns to its kernel in the forward pass. Use a `kernel_constraint` instead."
