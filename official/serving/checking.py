"""Runs an export and the checkpoint on the same made-up input, and compares their outputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import ndimage

from official.errors import UserError
from official.training.export import ENCODED_IMAGES

Arrays = dict[str, np.ndarray]

_EXAMPLES = 2
_FREE_SIDE = 128  # Of any other axis whose size is not fixed. A U-Net can halve it seven times.
_BLUR = 2  # In pixels.
_MOST_UNEQUAL = 1e-3  # Of labels and the like, which rounding may tip.


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How near an export is to the checkpoint."""

    float_error: float  # The largest, as a part of its output's largest value or of 1.
    unequal_part: float  # Of the values of any other output.

    def __str__(self) -> str:
        return (
            f"floats within {self.float_error:.1e}, and {1 - self.unequal_part:.2%} of other "
            "values equal"
        )


def probe(spec: tf.TensorSpec, facts: Mapping[str, Any]) -> tf.Tensor:
    """Returns an input that fits `spec`, and is the same every time."""
    sizes = [None] if spec.shape.rank is None else spec.shape.as_list()
    shape = [size or (_FREE_SIDE if axis else _EXAMPLES) for axis, size in enumerate(sizes)]
    if spec.name == ENCODED_IMAGES:
        images = _blots([*shape, _FREE_SIDE, _FREE_SIDE, 3]).astype(np.uint8)
        return tf.io.encode_png(images)
    if spec.name == "images" and len(shape) == 4:
        pixels = _blots([*shape[:3], sizes[3] or 3])
        if facts.get("dtype", "uint8") != "uint8" and "std" in facts:  # They have another scale.
            pixels = facts["mean"] + (pixels / 255 - 0.5) * facts["std"]
        return tf.saturate_cast(pixels, spec.dtype)
    if spec.dtype == tf.string:
        return tf.fill(shape, "")
    fractions = np.random.default_rng(0).random(shape)
    return tf.cast(fractions if spec.dtype.is_floating else fractions.round(), spec.dtype)


def by_name(outputs: Any) -> dict[str, Any]:
    """Names the outputs as a SavedModel's signature does."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {f"output_{index}": value for index, value in enumerate(tf.nest.flatten(outputs))}


def as_arrays(outputs: Any) -> Arrays:
    return {name: np.asarray(value) for name, value in by_name(outputs).items()}


def compare(found: Arrays, expected: Arrays, tolerance: float | None, what: str) -> Agreement:
    """Raises a `UserError` that names `what` unless they agree. With no tolerance, it measures."""
    float_error = unequal_part = 0.0
    for name, reference in expected.items():
        if name not in found or found[name].shape != reference.shape:
            raise _refusal(what, f"it has no {name} of the shape {list(reference.shape)}")
        if reference.dtype.kind in "fV":  # NumPy takes bfloat16 for a void.
            error = _float_error(found[name], reference)
            if tolerance is not None and not error <= tolerance:
                raise _refusal(what, f"its {name} is off by {error:.1e}, not {tolerance:.0e}")
            float_error = max(float_error, error)
        else:
            unequal = _unequal_part(found[name], reference)
            if tolerance is not None and unequal > _MOST_UNEQUAL:
                raise _refusal(what, f"{unequal:.1%} of its {name} differs")
            unequal_part = max(unequal_part, unequal)
    return Agreement(float_error, unequal_part)


def _float_error(found: np.ndarray, reference: np.ndarray) -> float:
    found, reference = found.astype(np.float64), reference.astype(np.float64)
    differs = ~np.isclose(found, reference, rtol=0, atol=0, equal_nan=True)
    scale = np.abs(reference[np.isfinite(reference)]).max(initial=1)
    return float(np.abs(found[differs] - reference[differs]).max(initial=0) / scale)


def _unequal_part(found: np.ndarray, reference: np.ndarray) -> float:
    """A mask that is sent as a PNG counts by its pixels."""
    if reference.size and all(_is_png(value) for value in reference.flat):
        found, reference = (
            np.stack(list(map(tf.io.decode_png, a.flat))) for a in (found, reference)
        )
    return np.count_nonzero(found != reference) / max(reference.size, 1)


def _is_png(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(b"\x89PNG")


def _blots(shape: list[int]) -> np.ndarray:
    """Images of smooth light and dark patches, from 0 to 255. Noise would look like flat grey."""
    noise = np.random.default_rng(0).normal(size=shape)
    smooth = ndimage.gaussian_filter(noise, _BLUR, axes=(-3, -2))
    return np.clip(128 + 100 * smooth / smooth.std(), 0, 255)


def _refusal(what: str, fault: str) -> UserError:
    return UserError(
        f"{what} does not compute what the checkpoint does: {fault}. It was not kept.",
        advice="Try another --export_format.",
    )
