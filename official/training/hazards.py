"""Finds stock Keras layers whose result depends on how the batch is split."""

from collections.abc import Iterator

import keras

from official import internals


def find(model: keras.Model) -> list[str]:
    """Returns a sentence for each kind of such layer in `model`, with the fix."""
    found: dict[str, str] = {}
    for layer in internals.all_layers(model):
        for fault in _faults(layer):
            found.setdefault(fault, f"The layer {layer.name!r} ({type(layer).__name__}) {fault}")
    return list(found.values())


def _faults(layer: keras.Layer) -> Iterator[str]:
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        yield (
            "takes batch norm's statistics over a replica's share. "
            "Use official.layers.batch_norm.BatchNorm."
        )
    # Recurrent and attention layers have a generator even when their dropout is off.
    rates = [getattr(layer, name, None) for name in ("rate", "dropout", "recurrent_dropout")]
    rates = [rate for rate in rates if isinstance(rate, int | float)]
    if internals.has_seed_generator(layer) and (any(rates) or not rates):
        yield (
            "draws from Keras's own generator, as its dropout does, and not from each example's "
            "key. Use official.layers.keyed."
        )
    if layer.activity_regularizer is not None:
        yield "has an activity regularizer, which is not read. Return a loss term from the task."
