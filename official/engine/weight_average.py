"""An exponential moving average of a model's weights, which often scores better than the last."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from official.engine.sums import moving_averages
from official.internals import keras_hooks


class WeightAverage:
    """Follows the weights that training changes, batch norm's statistics included.

    Every replica updates its own copy from its own weights, which are the same. Make it in the
    strategy's scope.

    Args:
        model: Its frozen layers are left out.
        decay: The part of the average that a step keeps.
    """

    def __init__(self, model: keras.Model, decay: float) -> None:
        self._decay = decay
        self.pairs = [(weight, _zeros_like(weight)) for weight in _changing_weights(model)]

    def restart(self) -> None:
        for weight, average in self.pairs:
            average.assign(weight.value)

    def update(self, step: tf.Tensor) -> None:
        """Call it in the step's graph, after the update. The first `step` is 1."""
        rate = moving_averages.rate_at(step, self._decay)
        for weight, average in self.pairs:
            average.value.assign_sub((average.value - weight.value) * rate)

    @contextlib.contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Meanwhile, the model has the averages in place of its weights."""
        trained = [weight.value.read_value() for weight, _ in self.pairs]
        try:
            for weight, average in self.pairs:
                weight.assign(average.value.read_value())
            yield
        finally:
            for (weight, _), value in zip(self.pairs, trained, strict=True):
                weight.assign(value)


def _changing_weights(model: keras.Model) -> list[keras.Variable]:
    frozen_layers = [layer for layer in keras_hooks.all_layers(model) if not layer.trainable]
    frozen = {id(weight) for layer in frozen_layers for weight in layer.weights}

    def is_statistic(weight: keras.Variable) -> bool:
        """A count cannot be averaged, and nor can a mask of infinities."""
        is_float = weight.dtype == "float32"
        return is_float and id(weight) not in frozen and bool(np.isfinite(weight.numpy()).all())

    return [weight for weight in model.weights if weight.trainable or is_statistic(weight)]


def _zeros_like(weight: keras.Variable) -> keras.Variable:
    return keras.Variable(
        "zeros", weight.shape, weight.dtype, trainable=False, autocast=False, name="average"
    )
