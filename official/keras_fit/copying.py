"""Copies a compiled model into a worker, whose variables must be made in the strategy's scope.

Keras's own saving rebuilds a model from `get_config`, which many subclassed models and losses lack.
This copies each object's attributes instead. A worker unpickles only what its parent process gave
it, over a socket in a private folder.
"""

import collections
import contextlib
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import keras
import tensorflow as tf

from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit import scoring

# What Keras leaves on a model from earlier calls.
_LEFT_BEHIND = {"history", "train_function", "test_function", "predict_function"}
_KERAS_SETTINGS = ("epsilon", "floatx", "image_data_format")


class Copy(NamedTuple):
    content: bytes  # It has the variables' shapes, and not their values.
    variables: list[tf.Variable]  # All that the model reaches, as `load` will number them.


def dump(model: keras.Model, trains: bool) -> Copy:
    # `compute_loss` may read the optimizer's step.
    is_read = scoring.computes_own_loss(model) and model.compiled and model.optimizer is not None
    with_optimizer = trains or is_read
    file = io.BytesIO()
    pickler = _Pickler(file, with_optimizer)
    owners = [model, model.optimizer] if with_optimizer else [model]
    try:
        with _own_modules_by_value():
            pickler.dump({name: getattr(keras.config, name)() for name in _KERAS_SETTINGS})
            pickler.dump([keras_hooks.backing_variable(v) for o in owners for v in o.variables])
            pickler.dump(model)
            # One object at a time, since a deep network would pass Python's limit of recursion.
            while pickler.unfilled:
                pickler.dump(_attributes(pickler.unfilled.popleft()))
            pickler.dump(None)
    except Exception as error:  # An object may raise anything when it is pickled.
        raise UserError(
            f"The model cannot be sent to a worker: {error}. Keep that object out of its layers, "
            "losses and metrics, and out of the globals that they use."
        ) from None
    return Copy(file.getvalue(), pickler.variables)


def load(content: bytes) -> tuple[keras.Model, list[tf.Variable]]:
    """Call it in the strategy's scope. The variables start as zeros."""
    unpickler = _Unpickler(io.BytesIO(content))
    for name, value in unpickler.load().items():
        getattr(keras.config, f"set_{name}")(value)
    unpickler.load()  # The variables that come first.
    model = unpickler.load()
    for blank, attributes in iter(unpickler.load, None):
        vars(blank).update(attributes)
    return model, unpickler.variables


def _attributes(value: Any) -> tuple[Any, dict[str, Any]]:
    left_out = _LEFT_BEHIND if isinstance(value, keras.Model) else ()
    return value, {name: None if name in left_out else part for name, part in vars(value).items()}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, with_optimizer: bool) -> None:
        super().__init__(file)
        self.variables: list[tf.Variable] = []
        self.unfilled = collections.deque[Any]()
        self._indices: dict[int, int] = {}
        self._with_optimizer = with_optimizer

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, tf.Variable):
            return None
        index = self._indices.setdefault(id(value), len(self.variables))
        if index == len(self.variables):
            self.variables.append(value)
        shape, key = tuple(value.shape), keras_hooks.optimizer_key(value)
        return index, shape, value.dtype.name, value.trainable, key

    def reducer_override(self, value: Any) -> Any:
        is_idle = isinstance(value, keras.Optimizer) and not self._with_optimizer
        if is_idle or tf.is_symbolic_tensor(value):  # The second is left from an earlier trace.
            return type(None), ()
        if isinstance(value, keras_hooks.KERAS_OBJECTS):
            self.unfilled.append(value)
            return _blank, (type(value),)
        if isinstance(value, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return tf.function, (value.python_function, value.input_signature)
        if isinstance(value, keras_hooks.LOOKUP_TABLES):
            return _table, keras_hooks.table_content(value)
        return keras_hooks.reduce_tracked(value) or super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: list[tf.Variable] = []

    def persistent_load(self, description: Any) -> tf.Variable:
        index, shape, dtype, trainable, key = description
        if index == len(self.variables):
            variable = tf.Variable(lambda: tf.zeros(shape, dtype), trainable=trainable)
            keras_hooks.set_optimizer_key(variable, key)
            self.variables.append(variable)
        return self.variables[index]


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _table(keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    with tf.device("CPU:0"):
        if not len(keys):  # Such as the counts that `adapt` has used. A static one cannot be empty.
            return tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """A worker that imported the user's modules would run them again, and get other globals."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name not in registered and _is_users(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_users(name: str, module: Any) -> bool:
    if type(module) is not ModuleType or module.__name__ != name:
        return False
    file = vars(module).get("__file__") or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or any(
        part in ("site-packages", "dist-packages") for part in Path(file).parts
    )
    return file.endswith(".py") and not is_installed and name.partition(".")[0] != "official"
