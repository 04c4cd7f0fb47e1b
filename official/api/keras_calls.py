"""Keras's `fit`, `evaluate` and `predict`, on every strategy. docs/keras.md is their manual."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import keras

from official.keras_fit import methods, overrides, settings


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
        UserError: An argument is wrong, or the model's step cannot be run on workers.
        Stopped: A signal came. The model has the weights of the last step.
        RunError: A worker was lost, or the loss is not finite.
    """
    given = settings.parse(flags, settings.FOR_TRAINING)
    arguments = {
        "x": x,
        "y": y,
        "batch_size": batch_size,
        "epochs": epochs,
        "verbose": verbose,
        "callbacks": callbacks,
        "validation_split": validation_split,
        "validation_data": validation_data,
        "shuffle": shuffle,
        "class_weight": class_weight,
        "sample_weight": sample_weight,
        "initial_epoch": initial_epoch,
        "steps_per_epoch": steps_per_epoch,
        "validation_steps": validation_steps,
        "validation_batch_size": validation_batch_size,
        "validation_freq": validation_freq,
    }
    return overrides.call_through(
        model, "fit", arguments, functools.partial(methods.fit, model, given)
    )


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
    arguments = {
        "x": x,
        "y": y,
        "batch_size": batch_size,
        "verbose": verbose,
        "sample_weight": sample_weight,
        "steps": steps,
        "callbacks": callbacks,
        "return_dict": return_dict,
    }
    ours = functools.partial(methods.evaluate, model, given)
    return overrides.call_through(model, "evaluate", arguments, ours)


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
    arguments = {
        "x": x,
        "batch_size": batch_size,
        "verbose": verbose,
        "steps": steps,
        "callbacks": callbacks,
    }
    ours = functools.partial(methods.predict, model, given)
    return overrides.call_through(model, "predict", arguments, ours)
