"""Compares an export's outputs with those of prediction."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.serving.predicting import Arrays

_MOST_UNEQUAL = 1e-3  # Of labels and the like, which rounding may tip.
_IN_16_BITS = 30  # Rounding is this much coarser, and so are both limits.


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How near an export is to prediction."""

    float_error: float  # The largest, as a part of its output's largest value or of 1.
    unequal_part: float  # Of the values of any other output.

    def __str__(self) -> str:
        return (
            f"floats differ by at most {self.float_error:.1e}, and {1 - self.unequal_part:.2%} of "
            "the labels are equal"
        )


def compare(
    pairs: Iterable[tuple[Arrays, Arrays]], tolerance: float, what: str, dtype: str = "fp32"
) -> Agreement:
    """Raises a `UserError` unless the outputs agree.

    Args:
        pairs: For each input, what the export has found and what is expected.
        tolerance: The largest `Agreement.float_error`.
        what: What the message calls the export.
        dtype: The type that both compute in.
    """
    scale = 1 if dtype == "fp32" else _IN_16_BITS
    float_error = 0.0
    is_unequal: dict[str, list[np.ndarray]] = {}
    for found, expected in pairs:
        for name, reference in expected.items():
            if name not in found or found[name].shape != reference.shape:
                raise _refusal(what, f"it has no {name} of the shape {list(reference.shape)}")
            if reference.dtype.kind not in "fV":  # NumPy takes bfloat16 for a void.
                unequal = _decoded(found[name]) != _decoded(reference)
                is_unequal.setdefault(name, []).append(np.ravel(unequal))
                continue
            error, limit = _float_error(found[name], reference), scale * tolerance
            if not error <= limit:
                raise _refusal(what, f"its {name} is off by {error:.1e}, not {limit:.0e}")
            float_error = max(float_error, error)

    unequal_part = 0.0
    for name, by_input in is_unequal.items():
        values = np.concatenate(by_input)
        part = np.count_nonzero(values) / max(values.size, 1)
        if part > scale * _MOST_UNEQUAL:
            raise _refusal(what, f"{part:.1%} of its {name} differs")
        unequal_part = max(unequal_part, part)
    return Agreement(float_error, unequal_part)


def _float_error(found: np.ndarray, reference: np.ndarray) -> float:
    found, reference = found.astype(np.float64), reference.astype(np.float64)
    differs = ~np.isclose(found, reference, rtol=0, atol=0, equal_nan=True)
    scale = np.abs(reference[np.isfinite(reference)]).max(initial=1)
    return float(np.abs(found[differs] - reference[differs]).max(initial=0) / scale)


def _decoded(values: np.ndarray) -> np.ndarray:
    """A mask that is sent as a PNG counts by its pixels."""
    content = values.item() if values.size == 1 else None
    is_png = isinstance(content, bytes) and content.startswith(b"\x89PNG")
    return tf.io.decode_png(content).numpy() if is_png else values


def _refusal(what: str, fault: str) -> UserError:
    return UserError(
        f"{what} does not compute what the checkpoint does: {fault}. It was not kept.",
        advice="Check that `Serving.standalone` and `keras_model` follow any change to the task, "
        "and that no output is random. Or try another --export_format.",
    )
