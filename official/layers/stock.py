"""Rebuilds a model from Keras's own layers, so that it opens without Samestep, on any backend.

A layer of ours has a method `as_stock`, which takes the layer's symbolic input. It returns the
output of Keras's layers that compute the same in inference.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

__all__ = ["apply", "copy_of"]


def copy_of(model: keras.Model) -> keras.Model:
    """Returns a functional model, which shares the layers that have no `as_stock`.

    Args:
        model: A functional model, or a `Sequential` that starts from a `keras.Input`.
    """

    def call(layer: keras.Layer, *inputs: Any, **options: Any) -> Any:
        if hasattr(layer, "as_stock"):
            return layer.as_stock(*inputs)
        if isinstance(layer, keras.Model) and getattr(layer, "inputs", None):
            return copy_of(layer)(*inputs, **options)
        return layer(*inputs, **options)

    if isinstance(model, keras.Sequential):  # Keras clones only a functional one call by call.
        outputs = model.outputs if len(model.outputs) > 1 else model.outputs[0]
        model = keras.Model(model.inputs[0], outputs, name=model.name)
    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


def apply(layer: keras.Layer, weights: Sequence[Any], *inputs: keras.KerasTensor) -> Any:
    """Calls a new layer, and gives it its weights.

    Args:
        layer: One of Keras's.
        weights: Arrays or variables, in the order of its weights. Their axes may be merged.
        *inputs: Its symbolic inputs.
    """
    outputs = layer(*inputs)
    for variable, value in zip(layer.weights, weights, strict=True):
        variable.assign(np.reshape(np.asarray(value), variable.shape))
    return outputs
