"""Honours a model that overrides `fit`, `evaluate` or `predict`, as keras-hub's tasks do."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from official import internals
from official.errors import UserError
from official.internals import keras_hooks

Arguments = dict[str, Any]


def call_through(
    model: keras.Model, method: str, arguments: Mapping[str, Any], ours: Callable[..., Any]
) -> Any:
    """Calls the model's own method, and `ours` where that calls Keras's.

    Args:
        model: The user's own.
        method: "fit", "evaluate" or "predict".
        arguments: By name. An override gets only those that are not Keras's defaults.
        ours: It gets all of the arguments that Keras's method would have, by name.
    """
    stock = getattr(keras.Model, method)
    signature = inspect.signature(stock)

    def with_defaults(*given: Any, **named: Any) -> Any:
        bound = signature.bind(model, *given, **named)
        bound.apply_defaults()
        found = dict(bound.arguments)
        del found["self"]
        return ours(**found.pop("kwargs", {}), **found)

    if not (isinstance(model, keras.Model) and keras_hooks.overrides(model, method)):
        return with_defaults(**arguments)
    calls = 0

    def in_place_of_keras(_: Any, target: keras.Model, *given: Any, **named: Any) -> Any:
        nonlocal calls
        if target is not model:
            return stock(target, *given, **named)
        calls += 1
        with _restored(method, stock):  # A callback that calls the method means Keras's.
            return with_defaults(*given, **named)

    code = getattr(inspect.unwrap(getattr(model, method)), "__code__", None)
    if code is None or method in code.co_names:
        defaults = {name: each.default for name, each in signature.parameters.items()}
        given = {k: v for k, v in arguments.items() if v is not defaults.get(k, signature)}
        with internals.replaced(keras.Model, **{method: in_place_of_keras}):
            result = getattr(model, method)(given.pop("x", None), **given)
    if not calls:
        raise UserError(
            f"{type(model).__name__} overrides `{method}` and does not call Keras's, so it has no "
            "steps to share out.",
            advice="Put what it does for a batch into a step, such as `train_step`.",
        )
    return result


class _Prepared(Exception):
    """Carries what an override has passed on, and keeps it from going further."""


def validation_arguments(model: keras.Model, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of `evaluate` in a fit. An override may prepare the data, if it drops Keras's cache."""

    def capture(**passed_on: Any) -> None:
        raise _Prepared(passed_on)

    try:
        validate_through(model, arguments, capture)
    except _Prepared as prepared:
        passed_on: Arguments = prepared.args[0]
    return arguments if passed_on.get(keras_hooks.CACHED_VALIDATION) else passed_on


def validate_through(
    model: keras.Model, arguments: Mapping[str, Any], ours: Callable[..., Any]
) -> Any:
    """Calls `evaluate` as Keras's `fit` does."""
    as_in_fit = {**arguments, "return_dict": True, keras_hooks.CACHED_VALIDATION: True}
    return call_through(model, "evaluate", as_in_fit, ours)


@contextlib.contextmanager
def _restored(method: str, stock: Callable[..., Any]) -> Iterator[None]:
    with internals.replaced(keras.Model, **{method: lambda _, *a, **k: stock(*a, **k)}):
        yield
