"""Makes Keras's own layers compute the same in every layout.

They keep their state in variables, which each replica would change on its own. Here a forward pass
changes none. Random layers take their seeds from the micro-batch's key, and what batch norm assigns
is averaged over the global batch. Both then depend on where a batch is cut, so the micro-batch size
becomes part of the recipe.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from official import seeded_random
from official.datasets.source import Batch
from official.engine.tracing import linearity
from official.engine.tracing.linearity import Kind, Linearity
from official.errors import UserError
from official.internals import keras_hooks, tf_hooks
from official.layers import context, device_side
from official.training.task import Outputs, Task

BATCH_NORM_GROUP = 32
_APART_FROM_THE_SOURCE = (0, 1 << 32)  # That draws from the same key, whose words are smaller.
LOSS_TERM = "added_by_layers"  # What `add_loss` and activity regularizers add to a task's loss.


class Scope(keras.StatelessScope):
    """Holds a forward pass of `model` on one micro-batch, in a graph.

    Args:
        model: Its layers' seeds are replaced.
        keys: int64 [examples, 2], the examples' keys.
        withheld: Variables whose assignments are only noted. Others are assigned as usual.
    """

    def __init__(
        self, model: keras.Model, keys: tf.Tensor, withheld: Iterable[keras.Variable]
    ) -> None:
        super().__init__(collect_losses=True)
        self.has_drawn_out_of_reach = False
        self.added_losses: list[tf.Tensor] = []
        self.updates: dict[int, tuple[keras.Variable, tf.Tensor]] = {}
        self._graph = tf.compat.v1.get_default_graph()
        self._withheld = {id(variable) for variable in withheld}
        self._key = tf.cast(keys[0], tf.int32)
        # Layers that were given the same seed draw alike, as for an image and its mask.
        self._streams = keras_hooks.given_seeds(model)
        self._draws = collections.Counter[int]()

    @property
    def has_drawn(self) -> bool:
        return bool(self._draws)

    def get_current_value(self, variable: keras.Variable) -> Any:
        if self._replaces_seed(variable):
            return self._next_seed(variable)
        if id(variable) in self.updates:
            return self.updates[id(variable)][1]
        return keras_hooks.backing_variable(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if self._replaces_seed(variable):
            return
        # What a branch or an inner function computes cannot leave it.
        is_in_reach = tf.compat.v1.get_default_graph() is self._graph
        if id(variable) in self._withheld and is_in_reach:
            self.updates[id(variable)] = update
        else:
            self.has_drawn_out_of_reach |= keras_hooks.is_seed_state(variable)
            keras_hooks.backing_variable(variable).assign(value)

    def add_loss(self, loss: tf.Tensor) -> None:
        super().add_loss(loss)
        self.added_losses.append(loss)

    def _replaces_seed(self, variable: keras.Variable) -> bool:
        """A loop would repeat one seed, and a `tf.function` would keep it for its later callers."""
        return keras_hooks.is_seed_state(variable) and tf_hooks.is_traced_into(self._graph)

    def _next_seed(self, state: keras.Variable) -> tf.Tensor:
        stream = self._streams.setdefault(id(state), -1 - len(self._draws))
        self._draws[id(state)] += 1
        offset = tf.constant([stream % 2**31, self._draws[id(state)]])
        return tf.cast(tf.bitwise.bitwise_xor(self._key, offset), state.dtype)


def average(updates: Iterable[tuple[keras.Variable, tf.Tensor]], examples: tf.Tensor) -> None:
    """Has the step give each variable the mean of its new values over the global batch."""
    for variable, value in updates:
        context.current().add_to_average(variable, 0.0, tf.cast(value, tf.float32), examples)


def forward(task: Task[Any], batch: Batch, training: bool, batch_size: Any) -> Outputs:
    """Calls `task.forward`, and adds what its stock layers leave aside.

    Args:
        task: Its model may hold any of Keras's layers.
        batch: A micro-batch.
        training: Whether this is a training step.
        batch_size: That of the global batch, for a penalty that is a sum over it.
    """
    statistics = [v for layer in _batch_norms(task.model) for v in layer.non_trainable_weights]
    scope = Scope(task.model, batch["key"], statistics)
    tf_random = seeded_random.SeededRandom(batch["key"][0] + _APART_FROM_THE_SOURCE)
    with keras_hooks.unscaled_losses(), scope, tf_random.replacing_tf_random():
        outputs = task.forward(batch, training=training)
    if scope.has_drawn_out_of_reach:
        raise seeded_random.out_of_reach("A Keras layer")
    if scope.has_drawn or tf_random.count:
        _check_size_is_fixed(task, training, "The model draws its random numbers")
    examples = device_side.size(batch["id"], 0, tf.float32)
    if training:
        average(scope.updates.values(), examples)

    # A task may have read `model.losses`, and made a term of them itself.
    unread = [loss for loss in scope.added_losses if not _is_used(loss)]
    if not unread:
        return outputs
    penalties = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in unread]
    kinds = list(map(Linearity().of_figure, penalties))
    if Kind.COUPLED in kinds and training:
        what = "A loss from `add_loss` is neither a sum nor a mean over the examples. It is taken"
        _check_size_is_fixed(task, training, what)
    parts = [
        linearity.times_examples(penalty, kind, examples, batch_size)
        for penalty, kind in zip(penalties, kinds, strict=True)
    ]
    return dataclasses.replace(outputs, losses={**outputs.losses, LOSS_TERM: tf.add_n(parts)})


def _check_size_is_fixed(task: Task[Any], training: bool, what: str) -> None:
    """For a result that depends on where the batch is cut into micro-batches."""
    settings = task.settings
    is_chosen = (
        settings.micro_batch_size
        or settings.deterministic
        or depends_on_micro_batch_size(task.model)
    )
    if is_chosen and not (training and settings.couples_whole_batch):
        return
    if task.eval_micro_batch_size and not training:
        return
    way_out = "Give --micro_batch_size"
    if settings.couples_whole_batch:
        way_out = "Give --nosync_bn, or draw with official.layers.Dropout"
    raise UserError(
        f"{what} for one micro-batch at a time, whose size now follows the hardware.",
        advice=f"{way_out}, and all layouts will agree.",
    )


def depends_on_micro_batch_size(model: keras.Model) -> bool:
    """Whether another micro-batch size gives other results, and not just other rounding."""
    return has_batch_norm(model) or has_random_layer(model)


def has_batch_norm(model: keras.Model) -> bool:
    return bool(_batch_norms(model))


def has_random_layer(model: keras.Model) -> bool:
    def draws(layer: keras.Layer) -> bool:
        # Recurrent and attention layers have a generator even when their dropout is off.
        rates = [getattr(layer, name, None) for name in ("rate", "dropout", "recurrent_dropout")]
        rates = [rate for rate in rates if isinstance(rate, int | float)]
        return keras_hooks.has_seed_generator(layer) and (any(rates) or not rates)

    return any(map(draws, keras_hooks.all_layers(model)))


def _batch_norms(model: keras.Model) -> list[keras.Layer]:
    return [
        layer
        for layer in keras_hooks.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]


def _is_used(tensor: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and bool(tensor.consumers())
