"""Turns the global gradient into an update: regularize once, clip, and apply a Keras optimizer."""

import collections
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from official.engine import fused_updates, muon
from official.engine.weight_average import WeightAverage
from official.internals import keras_hooks
from official.training.settings import Settings
from official.training.task import Task


def learning_rate(settings: Settings, start: float, end: float) -> float:
    """The rate for the step that goes from epoch `start` to epoch `end`.

    The schedule follows the position in the data, so that it survives a change of batch size.
    """
    done = start / settings.train_epochs
    decay = {
        "constant": 1.0,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "linear": 1 - done,
        "step": 0.1 ** sum(done >= fraction for fraction in settings.lr_steps),
    }[settings.lr_schedule]
    warmup = min(end / settings.warmup_epochs, 1) if settings.warmup_epochs else 1
    return settings.learning_rate * decay * warmup


class _Group(NamedTuple):
    """The variables that share a learning rate."""

    rate_factor: float
    indices: list[int]  # Among the model's trainable variables.
    optimizer: keras.Optimizer


class Optimizer:
    """A Keras optimizer for each group of variables that share a rate. Make it in the scope."""

    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._settings = task.settings
        self._trainable = task.model.trainable_variables
        indices_by_factor = collections.defaultdict(list)
        for index, variable in enumerate(self._trainable):
            indices_by_factor[task.rate_factor(variable)].append(index)
        self._groups = [
            _Group(factor, indices, self._build([self._trainable[i] for i in indices]))
            for factor, indices in indices_by_factor.items()
        ]
        decay = task.settings.weight_average_decay
        self.average = WeightAverage(task.model, decay) if decay else None

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for group in self._groups for variable in group.optimizer.variables]

    @property
    def steps_taken(self) -> tf.Variable:
        return self._groups[0].optimizer.iterations.value

    def on_first_replica(self) -> contextlib.AbstractContextManager[None]:
        """In this context, only the first replica's copy of any variable is changed."""
        return keras_hooks.updating_first_replica([group.optimizer for group in self._groups])

    def set_rate(self, rate: tf.Tensor) -> None:
        for group in self._groups:
            group.optimizer.learning_rate.value.assign(rate * group.rate_factor)

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        """Takes gradients that are already global sums."""
        pairs = zip(gradients, self._trainable, strict=True)
        gradients = [self._regularize(gradient, variable) for gradient, variable in pairs]
        if self._settings.clip_norm:
            gradients = _clip_by_global_norm(gradients, self._settings.clip_norm)
        for group in self._groups:
            group.optimizer.apply([gradients[index] for index in group.indices])
        if self.average:
            self.average.update(step=self.steps_taken)

    def _regularize(self, gradient: tf.Tensor, variable: keras.Variable) -> tf.Tensor:
        if variable.regularizer is not None:
            weights = tf.convert_to_tensor(variable.value)
            with tf.GradientTape() as tape:
                tape.watch(weights)
                penalty = variable.regularizer(weights)
            gradient += tape.gradient(penalty, weights, unconnected_gradients="zero")
        decay = self._settings.weight_decay
        name = self._settings.optimizer
        is_decoupled = name == "adamw" or (name == "muon" and muon.updates(variable))
        if decay and not is_decoupled and self._task.decays(variable):
            gradient += decay * variable.value
        return gradient

    def _build(self, variables: list[keras.Variable]) -> keras.Optimizer:
        name = self._settings.optimizer
        if name == "adamw":
            optimizer = _Adam(weight_decay=self._settings.weight_decay, name=name)
            optimizer.exclude_from_weight_decay([v for v in variables if not self._task.decays(v)])
        elif name == "adam":
            optimizer = _Adam(name=name)
        elif name == "muon":
            decay = muon.DECAY_FACTOR * self._settings.weight_decay
            optimizer = _Muon(momentum=0.9, nesterov=True, weight_decay=decay, name=name)
            others = [v for v in variables if not (muon.updates(v) and self._task.decays(v))]
            optimizer.exclude_from_weight_decay(others)
        else:
            optimizer = _SGD(
                momentum=0.0 if name == "sgd" else 0.9, nesterov=name == "nesterov", name=name
            )
        optimizer.build(variables)
        return optimizer


def _clip_by_global_norm(gradients: Sequence[tf.Tensor], largest: float) -> list[tf.Tensor]:
    # In float64, so that hosts that add in different orders still clip alike.
    half_squares = [tf.nn.l2_loss(tf.cast(gradient, tf.float64)) for gradient in gradients]
    norm = tf.cast(tf.sqrt(2 * tf.add_n(half_squares)), tf.float32)
    factor = largest / tf.maximum(norm, largest)
    return [gradient * factor for gradient in gradients]


class _Adam(keras_hooks.OptimizerWithoutAllReduce, keras.optimizers.Adam):
    def apply(self, gradients: Sequence[tf.Tensor], variables: Any = None) -> None:
        # Keras would wrap a tuple that is an attribute, so these go into a function.
        powers = fused_updates.beta_powers(self)
        self._update = functools.partial(fused_updates.apply_adam, powers=powers)
        super().apply(gradients, variables)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: Any) -> None:
        self._update(self, gradient, variable, rate)


class _SGD(keras_hooks.OptimizerWithoutAllReduce, keras.optimizers.SGD):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: Any) -> None:
        if self.momentum:
            fused_updates.apply_momentum(self, gradient, variable, rate)
        else:
            super().update_step(gradient, variable, rate)


class _Muon(_SGD):
    """Muon for the kernels of convolutions, and Nesterov's SGD for all else."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: Any) -> None:
        if muon.updates(variable):
            muon.apply(self, gradient, variable, rate)
        else:
            super().update_step(gradient, variable, rate)
