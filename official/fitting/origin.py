"""What a fit started from. Its `config.json` keeps that, to tell a resume from another fit."""

from pathlib import Path
from typing import Any, TypedDict

import keras

from official.datasets.source import digest
from official.errors import UserError
from official.fitting.batches import Epochs
from official.outputs.config import DataIdentity, RunConfig
from official.outputs.stored import typed


class _Facts(TypedDict):
    first_iteration: int
    optimizer: dict[str, Any]


def first_iteration(model: keras.Model, stored: RunConfig | None) -> int:
    if stored:
        return typed(stored.data.facts, _Facts, "config.json", "data.facts")["first_iteration"]
    optimizer = getattr(model, "optimizer", None)
    return int(optimizer.iterations) if optimizer else 0


def describe(model: keras.Model, data: Epochs) -> DataIdentity:
    """A dataset may shuffle anew in each process, so only arrays have a digest."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    try:
        settings = optimizer.get_config()
    except NotImplementedError:  # A schedule need not have one.
        settings = {}
    numbers = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    facts = {
        "first_iteration": first_iteration(model, None),
        "optimizer": {"class": type(optimizer).__name__, **numbers},
    }
    first_batch = digest(data.first.fields.values())[:12] if data.are_arrays else None
    return DataIdentity(train=first_batch, eval=None, facts=facts)


def check_same(stored: DataIdentity, now: DataIdentity, folder: Path) -> None:
    """Raises if a resume would overwrite what the user has chosen for this call."""
    advice = "To resume, restore that. For another fit, use a new model_dir."
    if stored.train != now.train:
        raise UserError(f"{folder} holds a run on other arrays, or in other batches. {advice}")
    if stored.facts["first_iteration"] != now.facts["first_iteration"]:
        return  # This process has trained the model since, and callbacks may have set its rate.
    before, after = stored.facts["optimizer"], now.facts["optimizer"]
    for name in before | after:
        if before.get(name) != after.get(name):
            raise UserError(
                f"{folder} holds a run whose optimizer had the {name} {before.get(name)}, and not "
                f"{after.get(name)}. {advice}"
            )
