"""Describes a Python function so that another process can tell whether it has the same one."""

import functools
import inspect
import numbers
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

_DEPTH = 8  # It also ends the circles that functions and objects may make.


def describe(value: Any, depth: int = _DEPTH) -> Any:
    """Instructions, and the numbers that they take from around them, in nested lists.

    Text is left out, since it is mostly messages.
    """

    def inner(*parts: Any) -> list[Any]:
        return [describe(part, depth - 1) for part in parts]

    match value:
        case _ if depth == 0:
            return None
        case numbers.Real() | np.ndarray():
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
        case types.FunctionType() if "-packages" in value.__code__.co_filename:  # A library's.
            return value.__qualname__
        case types.FunctionType():
            around = inspect.getclosurevars(value)
            given = value.__defaults__, value.__kwdefaults__, around.nonlocals, around.globals
            return inner(value.__code__, *given)
        case types.MethodType():
            return inner(value.__func__, _settings(value.__self__))
        case _ if callable(value) and depth == _DEPTH:
            return inner(type(value).__call__, _settings(value))
    return None


def _settings(owner: Any) -> dict[str, Any]:
    return {name: part for name, part in getattr(owner, "__dict__", {}).items() if name[0] != "_"}
