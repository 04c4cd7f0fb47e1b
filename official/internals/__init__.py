"""Every use of a private part of Keras or TensorFlow. Each module checks its own when imported.

Most of them would fail loudly once renamed. An override would not: it would just stop being
called, and Keras would then multiply the gradient by the number of replicas. Attributes that
only instances have cannot be looked up here, and are covered by the tests.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from official.errors import UserError


def check(hooks: Mapping[ModuleType, Sequence[str]]) -> None:
    """Raises `UserError` if one of these modules lacks one of its dotted names."""
    for module, paths in hooks.items():
        for path in paths:
            try:
                operator.attrgetter(path)(module)
            except AttributeError:
                raise UserError(
                    f"Samestep needs {module.__name__}.{path}, which TensorFlow {tf.__version__} "
                    f"with Keras {keras.__version__} lacks.",
                    advice="Install the tested versions, with `pip install --constraint "
                    "constraints.txt .` in a Samestep checkout.",
                ) from None


@contextlib.contextmanager
def replaced(owner: Any, **replacements: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, each of these functions of a class or module is `replacement(stock, ...)`."""
    wrapped = {name: _around(getattr(owner, name), each) for name, each in replacements.items()}
    with setting([(owner, *each) for each in wrapped.items()]):
        yield


def setting(attributes: Sequence[tuple[Any, str, Any]]) -> contextlib.ExitStack:
    """Sets each (owner, name, value) now. They stay so for good, unless the result is closed."""
    stack = contextlib.ExitStack()
    for owner, name, value in attributes:
        stock = getattr(owner, name)
        if name in vars(owner):
            stack.callback(setattr, owner, name, stock)
        else:  # It is inherited.
            stack.callback(delattr, owner, name)
        setattr(owner, name, value)
    return stack


def _around(stock: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def function(*given: Any, **named: Any) -> Any:
        return replacement(stock, *given, **named)

    return function
