"""The private parts of Keras: of its layers, its `fit`, its objects and its optimizers."""

import contextlib
import io
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as keras_loss
from keras.src.saving import keras_saveable, saving_lib
from keras.src.trainers import data_adapters
from keras.src.utils import backend_utils, python_utils, tracking
from tensorflow.python.distribute import (
    distribute_lib,
)
from tensorflow.python.eager import context

from official import internals

HOOKS = {
    keras: [
        "Layer._flatten_layers",
        "Model._get_metrics_result_or_logs",
        "Model._flatten_metrics_in_order",
        "src.backend.tensorflow.trainer",
        "src.utils.is_default",
        "Optimizer._backend_apply_gradients",
        "Optimizer._all_reduce_sum_gradients",
        "optimizers.Adam._get_variable_index",
    ],
    context: ["global_seed"],
    python_utils: ["pythonify_logs"],
    keras_loss: ["scale_loss_for_distribution", "unscale_loss_for_distribution"],
    saving_lib: ["H5IOStore", "_save_state", "save_model"],
    distribute_lib: [
        "UpdateContext",
        "_get_default_replica_mode",
        "_pop_per_thread_mode",
        "_push_per_thread_mode",
    ],
}
internals.check(HOOKS)


# Keras's layers


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model itself, and its layers at any depth."""
    return model._flatten_layers()


def weights_as_hdf5(model: keras.Model) -> bytes:
    """What `model.save_weights` would write."""
    content = io.BytesIO()
    store = saving_lib.H5IOStore(content, mode="w")
    saving_lib._save_state(model, store, assets_store=None, inner_path="", visited_saveables=set())
    store.close()
    return content.getvalue()


def as_keras_file(model: keras.Model) -> bytes:
    """What `model.save` would write."""
    content = io.BytesIO()
    saving_lib.save_model(model, content)
    return content.getvalue()


def has_seed_generator(layer: keras.Layer) -> bool:
    return bool(layer._seed_generators)


def mask_of(outputs: Any) -> tf.Tensor | None:
    return getattr(outputs, "_keras_mask", None)


def given_seeds(model: keras.Layer) -> dict[int, int]:
    """For each generator that was made with a seed: the id of its state, and that seed."""
    return {
        id(generator.state): generator._initial_seed
        for layer in all_layers(model)
        for generator in layer._seed_generators
        if generator._initial_seed is not None
    }


def is_seed_state(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def backing_variable(variable: keras.Variable) -> tf.Variable:
    """Unlike `variable.value`, it asks no scope."""
    return variable._value


@contextlib.contextmanager
def unscaled_losses() -> Iterator[None]:
    """Meanwhile, Keras's losses are not divided by the number of replicas."""

    def unchanged(value: tf.Tensor) -> tf.Tensor:
        return value

    names = ("scale_loss_for_distribution", "unscale_loss_for_distribution")
    with internals.setting([(keras_loss, name, unchanged) for name in names]):
        yield


# Keras's `fit`


CACHED_VALIDATION = "_use_cached_eval_dataset"  # With it, `evaluate` ignores the data it is given.


def overrides(model: keras.Model, method: str) -> bool:
    own = getattr(model, method)
    return getattr(own, "__func__", own) is not getattr(keras.Model, method)


def as_logs(returned: Any) -> dict[str, Any]:
    """What callbacks get of what a step returns."""
    return dict(python_utils.pythonify_logs(returned))


def final_logs(model: keras.Model, logs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an epoch or an evaluation, whose last batch had `logs`."""
    return as_logs(model._get_metrics_result_or_logs(logs))


def weighing_losses_as_keras(
    model: keras.Model, is_first_size: bool
) -> contextlib.AbstractContextManager[None]:
    """For a trace. In each output's `NAME_loss`, Keras weighs a batch by its static size.

    Its own graphs know only the size of the first batch, so any other counts as one example.
    """

    def update(stock: Any, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
        trackers = model._compile_loss.metrics if getattr(model, "_compile_loss", None) else ()
        is_tracker = any(metric is tracker for tracker in trackers)
        return stock(
            metric, values, None if is_tracker and isinstance(sample_weight, int) else sample_weight
        )

    if is_first_size:
        return contextlib.nullcontext()
    return internals.replaced(keras.metrics.Mean, update_state=update)


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given."""
    return context.global_seed()


def in_order_of_metrics(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """What `evaluate` returns."""
    return model._flatten_metrics_in_order(logs)


def restored_epoch(model: keras.Model) -> int | None:
    """Where the callback `BackupAndRestore` wants training to start."""
    return model._initial_epoch


def data_adapter(x: Any, y: Any, sample_weight: Any, shuffle: bool) -> Any:
    return data_adapters.get_data_adapter(x, y, sample_weight, shuffle=shuffle)


def acts_on_batches(callbacks: keras.callbacks.CallbackList, purpose: str) -> bool:
    """Whether a callback has code for a batch, which may use or change the model."""
    prefixes = [f"on_{purpose}_batch", *["on_batch"] * (purpose == "train")]
    return any(
        not keras.src.utils.is_default(getattr(callback, f"{prefix}_{moment}"))
        for callback in callbacks.callbacks
        if type(callback) is not keras.callbacks.ProgbarLogger
        and not getattr(callback, "async_safe", False)
        for prefix in prefixes
        for moment in ("begin", "end")
    )


# The parts of Keras's objects

KERAS_OBJECTS = (keras_saveable.KerasSaveable, backend_utils.DynamicBackend)
LOOKUP_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)


def reduce_tracked(value: Any) -> tuple[Any, ...] | None:
    """Pickles the containers that Keras puts into attributes as plain ones."""
    if type(value).__module__ != tracking.__name__:
        return None
    if isinstance(value, dict):
        return dict, (), None, None, iter(value.items())
    if isinstance(value, list):
        return list, (), None, iter(value)
    return (set, (list(value),)) if isinstance(value, set) else None


# Keras's optimizers


@contextlib.contextmanager
def around_optimizers(scale_loss: Callable[..., Any], apply: Callable[..., Any]) -> Iterator[None]:
    """Replaces two methods of all optimizers, as `internals.replaced` does.

    `apply` is the part that changes variables. It takes the optimizer, the gradients that are not
    None, and their variables.
    """
    with (
        internals.replaced(keras.Optimizer, scale_loss=scale_loss, _backend_apply_gradients=apply),
        internals.replaced(keras.optimizers.LossScaleOptimizer, scale_loss=scale_loss),
    ):
        yield


class OptimizerWithoutAllReduce(keras.Optimizer):
    """For gradients that are global sums already. Keras has no switch for its own all-reduce."""

    def _all_reduce_sum_gradients(self, gradients_and_variables: Any) -> Any:
        return gradients_and_variables


@contextlib.contextmanager
def updating_first_replica(optimizers: Sequence[keras.Optimizer]) -> Iterator[None]:
    """Meanwhile, assignments and `optimizers` change only the first copy of a mirrored variable.

    Otherwise each of them would be repeated for every copy.
    """

    def update(variable: Any, function: Any, args: Sequence[Any] = (), group: bool = True) -> Any:
        return function(variable, *args)

    direct = types.SimpleNamespace(extended=types.SimpleNamespace(update=update))
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            strategy = optimizer._distribution_strategy
            stack.callback(object.__setattr__, optimizer, "_distribution_strategy", strategy)
            object.__setattr__(optimizer, "_distribution_strategy", direct)
        # The caller may be in a strategy's scope, where Keras would take yet another way.
        distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
        stack.callback(distribute_lib._pop_per_thread_mode)
        with distribute_lib.UpdateContext(0):
            yield


def adam_slots(adam: keras.optimizers.Adam, variable: tf.Variable) -> tuple[Any, Any]:
    """The first and the second moment of `variable`."""
    index = adam._get_variable_index(variable)
    return adam._momentums[index].value, adam._velocities[index].value


def momentum_slot(sgd: keras.optimizers.SGD, variable: tf.Variable) -> Any:
    return sgd.momentums[sgd._get_variable_index(variable)].value
