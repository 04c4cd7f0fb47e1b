"""Weights for the classes in a loss: the user's own, or ones that favour rare classes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from official.errors import UserError

__all__ = ["ClassWeights", "check", "resolve"]

ClassWeights = tuple[float, ...] | Literal["auto"]  # The type of --class_weights.


def check(given: ClassWeights) -> None:
    """Refuses weights that no data could make sense of.

    Args:
        given: The flag's value.
    """
    if given == "auto":
        return
    if not all(weight >= 0 for weight in given):
        raise UserError("--class_weights must not be negative.")
    if given and not any(given):
        raise UserError("--class_weights are all 0, so nothing would be learned.")


def resolve(
    given: ClassWeights, classes: int, counts: Sequence[int] | None, power: float
) -> list[float]:
    """Returns a weight for each class.

    Args:
        given: The flag's value. Without any, all weights are 1.
        classes: The number of classes.
        counts: How often each occurs in the training data, if that is known.
        power: "auto" gives a class its count to the minus this, scaled so that the weights of all
            examples average 1. A class that never occurs is weighted as the rarest that does.
    """
    if given != "auto":
        if given and len(given) != classes:
            raise UserError(f"--class_weights needs a weight for each of the {classes} classes.")
        return list(given or [1.0] * classes)
    if not (counts and any(counts)):
        raise UserError(
            "--class_weights auto needs the classes' counts in the training data, which this run "
            "has not stored.",
            advice="Give numbers.",
        )
    rarest = min(count for count in counts if count)
    weights = np.maximum(counts, rarest).astype(np.float64) ** -power
    weights /= np.average(weights, weights=counts)
    return [float(f"{weight:.4g}") for weight in weights]
