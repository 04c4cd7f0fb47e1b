"""Refuses the stock Keras layers whose result would depend on how the batch is split."""

from collections.abc import Iterator

import keras

from official.errors import UserError
from official.internals import keras_hooks


def refuse(model: keras.Model) -> None:
    for layer in keras_hooks.all_layers(model):
        for fault, fix in _faults(layer):
            raise UserError(
                f"The layer {layer.name!r} ({type(layer).__name__}) {fault}, so each layout would "
                "train other weights.",
                advice=f"{fix}, or train the model with api.fit, which takes it as it is.",
            )


def _faults(layer: keras.Layer) -> Iterator[tuple[str, str]]:
    is_norm = isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    if is_norm and layer.synchronized:
        yield "sums over the replicas in each micro-batch", "Drop `synchronized`"
    if isinstance(layer, keras.layers.RNN) and layer.stateful:
        yield "carries its state from one batch to the next", "Drop `stateful`"
    if isinstance(layer, keras.layers.SpectralNormalization):
        yield "assigns to its kernel in the forward pass", "Use a `kernel_constraint`"
