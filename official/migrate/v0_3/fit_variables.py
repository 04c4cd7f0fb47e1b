"""The order of the variables in a checkpoint of 0.3.0's `api.fit`.

That release pickled the model for its workers, and numbered the variables as the pickler met them.
This takes the same way through the model, and keeps no pickle.
"""

import collections
import contextlib
import io
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import keras
import tensorflow as tf

from official.errors import UserError
from official.internals import keras_hooks

_LEFT_OUT = {"history", "train_function", "test_function", "predict_function"}


def in_order(model: keras.Model) -> list[tf.Variable]:
    finder = _Finder()
    try:
        with _own_modules_by_value():
            own = [*model.variables, *model.optimizer.variables]
            finder.dump([keras_hooks.backing_variable(variable) for variable in own])
            finder.dump(model)
            while finder.unvisited:
                owner = finder.unvisited.popleft()
                left_out = _LEFT_OUT if isinstance(owner, keras.Model) else ()
                finder.dump([part for name, part in vars(owner).items() if name not in left_out])
    except Exception as error:  # An object may raise anything when it is pickled.
        raise UserError(
            f"The run is of 0.3.0, which cannot have trained this model: {error}.",
            advice="Use a new model_dir.",
        ) from None
    return list(finder.variables.values())


class _Finder(cloudpickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.variables: dict[int, tf.Variable] = {}
        self.unvisited = collections.deque[Any]()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, tf.Variable):
            return None
        self.variables[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, keras_hooks.KERAS_OBJECTS):
            self.unvisited.append(value)
            return list, ([type(value)],)
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return list, ([value.python_function],)
        has_no_variables = (tf.distribute.Strategy, *keras_hooks.LOOKUP_TABLES)
        if isinstance(value, has_no_variables) or tf.is_symbolic_tensor(value):
            return list, ()
        return keras_hooks.reduce_tracked(value) or super().reducer_override(value)


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    """So the pickler goes into the globals that the user's functions use."""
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
