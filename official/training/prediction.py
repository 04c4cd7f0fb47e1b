"""Reads the inputs of prediction: files, and arrays in memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from PIL import Image

from official.datasets import images
from official.datasets.formats import depths, pages, pixel_range
from official.errors import UserError

__all__ = ["Input", "read_as", "read_rgb"]

Input: TypeAlias = Path | pages.Page | np.ndarray  # A file, a page of one, or an array in memory.
SavePicture = Callable[[Image.Image, str], Any]  # Under `api.load` it returns the pixels.

_IN_MEMORY = "The image"  # What messages call one.


@dataclasses.dataclass(frozen=True)
class Stages:
    """A `Serving` as prediction runs it, so that inputs are prepared while the model works.

    Args:
        prepare: From one input to the array that `run` takes a row of. It runs on threads.
        run: From arrays of one shape, stacked, to tensors by name with a row for each.
        finish: From an input and its rows of those, to its rows of what `Serving.serve` returns.
        batch_size: The most arrays to stack. Twice as many are held in memory.
    """

    prepare: Callable[[np.ndarray], np.ndarray]
    run: Callable[[np.ndarray], Any]
    finish: Callable[[np.ndarray, dict[str, np.ndarray]], dict[str, np.ndarray]]
    batch_size: int


def read_rgb(
    image: Path | np.ndarray, facts: Mapping[str, Any], converts: bool = False
) -> np.ndarray:
    """Returns uint8 [height, width, 3].

    Args:
        image: A file, or an array as [height, width] or [height, width, channels].
        facts: If they have a "pixel_range", that is the scale of images beyond 8 bits.
        converts: Whether to take an image that is on another scale. It is an error otherwise.
    """
    scale: Sequence[float] | None = facts.get("pixel_range")
    if isinstance(image, Path):
        return pixel_range.read_rgb(str(image), scale, converts)
    values = _checked(image, may_be_deep=scale is not None)
    if not converts:
        pixel_range.check(values, _IN_MEMORY, scale)
    if scale is not None:
        return pixel_range.as_rgb(values, scale)
    return images.as_rgb(_over_white(values))


def read_as(
    image: pages.Page | np.ndarray,
    channels: int,
    dtype: str,
    brightest: float | None = None,
    converts: bool = False,
) -> np.ndarray:
    """Returns `dtype` [height, width, channels].

    Args:
        image: A page of a file, or an array as for `read_rgb`.
        channels: Those that the model takes.
        dtype: "uint8", "uint16" or "float32".
        brightest: The largest value in the model's own data, if that is known.
        converts: As for `read_rgb`.
    """
    if isinstance(image, pages.Page):
        page, values = image, pages.read(image)
    else:
        page, values = pages.Page(_IN_MEMORY), _checked(image, may_be_deep=dtype != "uint8")
        if values.shape[-1] in (2, 4) and channels in (1, 3):
            values = _over_white(values)
    if not converts:
        depths.check_unscaled(pages.without_opaque_alpha(values), page, dtype, brightest)
    return pages.convert(values, channels=channels, dtype=dtype, page=page)


def as_row_of(spec: tf.TensorSpec, array: np.ndarray, name: str) -> np.ndarray:
    """Returns `array` in the type of `spec`, or refuses it if it is no row of such a batch."""
    if not spec.shape[1:].is_compatible_with(array.shape):
        raise UserError(
            f"{name} has the shape {array.shape}, but the model takes {spec.shape[1:]}."
        )
    with pages.reporting_read_errors(name):
        converted = array.astype(spec.dtype.as_numpy_dtype)
    if spec.dtype.is_integer and not np.array_equal(array, converted):
        raise UserError(f"{name} has values that do not fit the model's {spec.dtype.name}.")
    return converted


def _checked(array: np.ndarray, may_be_deep: bool) -> np.ndarray:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise UserError(
            f"An image is numbers as [height, width, channels], but this is {array.dtype} "
            f"{list(array.shape)}.",
            advice="Give several images as a list.",
        )
    images.check_size(_IN_MEMORY, *array.shape[:2])
    if not (may_be_deep or array.dtype.name in ("bool", "uint8", "uint16")):
        raise UserError(
            f"The image is {array.dtype}, which does not tell what value is white.",
            advice="Give uint8 pixels from 0 to 255.",
        )
    with pages.reporting_read_errors(_IN_MEMORY):
        return pages.in_usual_type(array)


def _over_white(values: np.ndarray) -> np.ndarray:
    """Takes the last of two or four channels for alpha, and returns the others."""
    values = pages.without_opaque_alpha(values)
    channels = values.shape[-1]
    if channels in (1, 3):
        return values
    if channels in (2, 4) and values.dtype == np.uint8:
        return images.pixels_of(Image.fromarray(values))
    raise UserError(
        f"The image has the shape {list(values.shape)}, and so {channels} channels.",
        advice="Give [height, width, 1 or 3], and several images as a list.",
    )
