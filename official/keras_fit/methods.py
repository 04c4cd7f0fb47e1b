"""What stands in for Keras's own `fit`, `evaluate` and `predict`.

Each takes the model, our flags as `settings.parse` returns them, and all of Keras's arguments.
"""

import functools
import types
from collections.abc import Mapping
from typing import Any

import keras

from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit import calls, fitting, overrides
from official.keras_fit.epochs import Data, split_off
from official.keras_fit.sources import is_source
from official.keras_fit.tracing import Purpose


def fit(model: keras.Model, flags: Mapping[str, Any], **arguments: Any) -> keras.callbacks.History:
    given = types.SimpleNamespace(**arguments)
    if isinstance(given.validation_freq, int) and given.validation_freq < 1:
        raise UserError(f"validation_freq is {given.validation_freq}, but must be at least 1.")

    train, held_out = (given.x, given.y, given.sample_weight), given.validation_data
    if given.validation_split and held_out is None:
        train, held_out = split_off(train, given.validation_split)

    size, steps = given.batch_size, given.steps_per_epoch
    data: dict[Purpose, Any] = {
        "train": lambda: Data(train, size, steps, given.shuffle, given.class_weight)
    }
    validation = {}
    if held_out is not None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(held_out)
        if is_source(x) and is_source(given.x) and y is None and sample_weight is None:
            y, sample_weight = given.y, given.sample_weight  # They name columns, or are None.
        validation = {"x": x, "y": y, "sample_weight": sample_weight}
        validation["batch_size"] = given.validation_batch_size or given.batch_size
        validation["steps"] = given.validation_steps
        data["test"] = lambda: _to_evaluate(overrides.validation_arguments(model, validation))

    drive = functools.partial(
        fitting.train,
        callbacks=given.callbacks,
        verbose=given.verbose,
        epochs=range(given.initial_epoch, given.epochs),
        validation_freq=given.validation_freq,
        validate_through=functools.partial(overrides.validate_through, model, validation),
    )
    earlier = getattr(model, "history", None)
    attributes = calls.call(model, data, flags, given.verbose, drive)
    if getattr(model, "history", None) is earlier:  # The callbacks ran in the chief's script.
        model.history = keras.callbacks.History()
        model.history.set_model(model)
        vars(model.history).update(attributes)
    return model.history


def evaluate(model: keras.Model, flags: Mapping[str, Any], **arguments: Any) -> Any:
    logs = _infer(model, "test", flags, arguments)
    return logs if arguments["return_dict"] else keras_hooks.in_order_of_metrics(model, logs)


def predict(model: keras.Model, flags: Mapping[str, Any], **arguments: Any) -> Any:
    return _infer(model, "predict", flags, arguments)


def _infer(
    model: keras.Model, purpose: Purpose, flags: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Any:
    callbacks, verbose = arguments["callbacks"], arguments["verbose"]
    drive = functools.partial(calls.infer, purpose=purpose, callbacks=callbacks, verbose=verbose)
    return calls.call(model, {purpose: lambda: _to_evaluate(arguments)}, flags, verbose, drive)


def _to_evaluate(arguments: Mapping[str, Any]) -> Data:
    data = arguments["x"], arguments.get("y"), arguments.get("sample_weight")
    return Data(data, arguments["batch_size"], arguments["steps"])
