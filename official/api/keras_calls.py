"""Keras's `fit`, `evaluate` and `predict`, on every strategy. docs/keras.md is their manual."""

import functools
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import keras

from official.command.process import FIT_FLAGS_VARIABLE
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit import batches, calls, settings
from official.keras_fit.batches import Epochs
from official.keras_fit.examination import Purpose

if FIT_FLAGS_VARIABLE in os.environ:  # Each of its runs must build the same model.
    keras.utils.set_random_seed(0)


def fit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    **flags: Any,
) -> keras.callbacks.History:
    """Does what `model.fit` does on one device, in the layout that `flags` choose.

    The arguments are those of Keras, and a batch is the global one. The model is left with the
    trained weights and optimizer. In a cluster, every worker's script makes this call.

    Raises:
        UserError: An argument is wrong, or the model does what cannot be shared out.
        Stopped: A signal came. The model has the weights of the last step.
        RunError: A worker was lost, or the loss is not finite.
    """
    given = settings.parse(flags, settings.FOR_TRAINING)
    is_verified = FIT_FLAGS_VARIABLE in os.environ
    if is_verified:
        given = settings.under_verifier(given)
    if isinstance(validation_freq, int) and validation_freq < 1:
        raise UserError(f"validation_freq is {validation_freq}, but must be at least 1.")

    train = x, y, sample_weight
    if validation_split and validation_data is None:
        train, validation_data = batches.split_off(train, validation_split)
    data: dict[Purpose, Any] = {
        "train": lambda draw: Epochs(
            train, batch_size, steps_per_epoch, shuffle, draw, class_weight
        )
    }
    if validation_data is not None:
        held_out = keras.utils.unpack_x_y_sample_weight(validation_data)
        size = validation_batch_size or batch_size
        data["test"] = lambda _: Epochs(held_out, size, validation_steps)

    conduct = functools.partial(
        calls.train,
        callbacks=callbacks,
        verbose=verbose,
        epochs=range(initial_epoch, epochs),
        validation_freq=validation_freq,
    )
    earlier = getattr(model, "history", None)
    attributes = calls.call(model, data, given, verbose, conduct)
    if is_verified:
        sys.exit(0)  # It checks a script's first fit.
    if getattr(model, "history", None) is earlier:  # The callbacks ran in the chief's script.
        model.history = keras.callbacks.History()
        model.history.set_model(model)
        vars(model.history).update(attributes)
    return model.history


def evaluate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    **flags: Any,
) -> Any:
    """Does what `model.evaluate` does, as `fit` does for its namesake."""
    given = settings.parse(flags, settings.FOR_INFERENCE)
    data: calls.DataMakers = {"test": lambda _: Epochs((x, y, sample_weight), batch_size, steps)}
    conduct = functools.partial(calls.infer, purpose="test", callbacks=callbacks, verbose=verbose)
    logs = calls.call(model, data, given, verbose, conduct)
    return logs if return_dict else keras_hooks.in_order_of_metrics(model, logs)


def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    **flags: Any,
) -> Any:
    """Does what `model.predict` does, as `fit` does for its namesake."""
    given = settings.parse(flags, settings.FOR_INFERENCE)
    data: calls.DataMakers = {"predict": lambda _: Epochs((x, None, None), batch_size, steps)}
    conduct = functools.partial(
        calls.infer, purpose="predict", callbacks=callbacks, verbose=verbose
    )
    return calls.call(model, data, given, verbose, conduct)
