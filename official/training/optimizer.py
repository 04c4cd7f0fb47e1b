"""Turns the global gradient into an update: regularize once, clip, and apply a Keras optimizer."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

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


class Optimizer:
    """A Keras optimizer for each group of variables that share a rate. Make it in the scope."""

    def __init__(self, task: Task[Any]) -> None:
        self._task, self._settings = task, task.settings
        self._trained = task.model.trainable_variables
        factors = [task.rate_factor(variable) for variable in self._trained]
        self._groups = []
        for factor in dict.fromkeys(factors):
            members = [i for i, own in enumerate(factors) if own == factor]
            optimizer = self._build([self._trained[i] for i in members])
            self._groups.append((factor, members, optimizer))

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for *_, optimizer in self._groups for variable in optimizer.variables]

    def set_rate(self, rate: tf.Tensor) -> None:
        for factor, _, optimizer in self._groups:
            optimizer.learning_rate.value.assign(rate * factor)

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        """Updates one replica's variables from gradients that are already global sums."""
        gradients = [self._regularize(g, v) for g, v in zip(gradients, self._trained, strict=True)]
        if self._settings.clip_norm:
            # In float64, so that hosts that add in different orders still clip alike.
            squares = [tf.nn.l2_loss(tf.cast(gradient, tf.float64)) for gradient in gradients]
            norm = tf.cast(tf.sqrt(2 * tf.add_n(squares)), tf.float32)
            factor = self._settings.clip_norm / tf.maximum(norm, self._settings.clip_norm)
            gradients = [gradient * factor for gradient in gradients]
        for _, members, optimizer in self._groups:
            optimizer.apply([gradients[i] for i in members])

    def _regularize(self, gradient: tf.Tensor, variable: keras.Variable) -> tf.Tensor:
        if variable.regularizer is not None:
            weights = tf.convert_to_tensor(variable.value)
            with tf.GradientTape() as tape:
                tape.watch(weights)
                penalty = variable.regularizer(weights)
            gradient += tape.gradient(penalty, weights, unconnected_gradients="zero")
        decay = self._settings.weight_decay
        if decay and self._settings.optimizer != "adamw" and self._task.decays(variable):
            gradient += decay * variable.value
        return gradient

    def _build(self, variables: list[keras.Variable]) -> keras.Optimizer:
        name = self._settings.optimizer
        if name == "adamw":
            optimizer = _Adam(weight_decay=self._settings.weight_decay, name=name)
            optimizer.exclude_from_weight_decay([v for v in variables if not self._task.decays(v)])
        elif name == "adam":
            optimizer = _Adam(name=name)
        else:
            optimizer = _SGD(
                momentum=0.0 if name == "sgd" else 0.9, nesterov=name == "nesterov", name=name
            )
        optimizer.build(variables)
        return optimizer


class _AlreadySummed(keras.Optimizer):
    """Keras sums gradients over replicas in `apply`, and has no switch for it."""

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs


class _Adam(_AlreadySummed, keras.optimizers.Adam):
    """Keras's formula in one op, which passes over the weights once and not ten times."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: Any) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class _SGD(_AlreadySummed, keras.optimizers.SGD):
    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: Any) -> None:
        if not self.momentum:
            return super().update_step(gradient, variable, rate)
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].value.handle,
            lr=rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )
