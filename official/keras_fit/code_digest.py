"""Describes a Python function so that another process can tell whether it has the same one."""

import contextlib
import enum
import functools
import numbers
import sys
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_DEPTH = 12  # Properties may make new objects without end.
# Training changes these, or they have no value.
_LEFT_OUT = (
    keras.Optimizer,
    keras.Metric,
    keras.callbacks.History,
    keras.Variable,
    keras.KerasTensor,
    tf.Variable,
)


def describe(function: Any) -> Any:
    """Instructions, and the values that they take from around them, in nested lists.

    Of an object, only the attributes count that the code names, so `args.epochs` may change unless
    it is used. Text is mostly messages, and counts only as such an attribute.
    """
    names = {"__call__", "__wrapped__"}
    while True:  # Code that is met late may name attributes of an object that was met early.
        known = len(names)
        description = _describe(function, names, ())
        if len(names) == known:
            return description


def _describe(value: Any, names: set[str], path: tuple[int, ...]) -> Any:
    """Adds to `names` those that it finds in code. `path` has the ids of what led to `value`."""

    def inner(*parts: Any) -> list[Any]:
        return [_describe(part, names, (*path, id(value))) for part in parts]

    match value:
        case _ if id(value) in path or len(path) == _DEPTH:
            return None
        case None | str() | bytes() | types.BuiltinFunctionType() | types.MethodWrapperType():
            return None
        case _ if isinstance(value, _LEFT_OUT) or tf.is_symbolic_tensor(value):
            return None
        case _ if isinstance(value, numbers.Real) or hasattr(type(value), "__array__"):
            return np.asarray(value).tolist()
        case Mapping():
            return [inner(key, value[key]) for key in sorted(value, key=str)]
        case list() | tuple() | range():
            return inner(*value)
        case set() | frozenset():
            return inner(*sorted(value, key=str))
        case functools.partial():
            return inner(value.func, value.args, value.keywords)
        case types.CodeType():
            return [value.co_code, value.co_names, inner(value.co_consts)]
        case types.FunctionType() if _is_of_a_library(value):  # Such as a decorator's wrapper.
            return [value.__qualname__, inner(getattr(value, "__wrapped__", None))]
        case type() | types.ModuleType() if _is_of_a_library(value):
            return value.__name__
        case types.FunctionType():
            used = _names_in(value.__code__)
            names |= used
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            around = {name: value.__globals__[name] for name in used & value.__globals__.keys()}
            return inner(value.__code__, value.__defaults__, value.__kwdefaults__, cells, around)
        case types.MethodType():
            is_opaque = not path and _is_of_a_library(value.__func__)
            return inner(value.__func__, value.__self__, is_opaque and _settings(value.__self__))
    # The code of a library's schedule is not read, so all of its settings count.
    is_schedule = callable(value) and not isinstance(value, keras.Layer)
    attributes = _settings(value) if is_schedule and _is_of_a_library(type(value)) else {}
    for name in names:
        with contextlib.suppress(Exception):  # A property may raise anything.
            attributes[name] = getattr(value, name)
    return [
        [name, str(part) if isinstance(part, str | enum.Enum) else inner(part)]
        for name, part in sorted(attributes.items())
        if not isinstance(part, _LEFT_OUT)  # A model has no history at first.
    ]


def _names_in(code: types.CodeType) -> set[str]:
    """Those of globals and attributes, also in the functions and comprehensions inside it."""
    nested = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*nested)


def _is_of_a_library(value: Any) -> bool:
    if isinstance(value, types.FunctionType):  # A wrapper has the `__module__` of what it wraps.
        module, file = value.__globals__.get("__name__"), value.__code__.co_filename
    else:
        module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        file = getattr(sys.modules.get(module), "__file__", "")
    return "-packages" in str(file) or str(module).partition(".")[0] in sys.stdlib_module_names


def _settings(owner: Any) -> dict[str, Any]:
    return {name: part for name, part in getattr(owner, "__dict__", {}).items() if name[0] != "_"}
