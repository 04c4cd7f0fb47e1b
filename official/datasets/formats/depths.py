"""Refuses an image whose values are on another scale than those that a model has learned from.

A file does not say what value is white: one of 16 bits may hold 10, 12 or 16. So 8 bits and 16 are
converted into each other only where the deeper values use a quarter of their range.
"""

import numpy as np

from official.datasets.images import OUTLIERS
from official.errors import UserError

_FILLS_16_BITS = 2**14  # The brightest value of such data is at least this.
_FILLS_8_BITS = 2**6


def check_for_8_bits(values: np.ndarray, name: object) -> None:
    """For a model of 8 bits, which takes an image of 16 by its upper 8."""
    if values.dtype == np.uint16 and 0 < values.max() < _FILLS_16_BITS:
        raise _error(values, name, "8 bits")


def check_within(values: np.ndarray, name: object, black: float, white: float) -> None:
    """For a model of deeper images, and one such image. It may be up to twice as bright."""
    are_fractions = values.dtype.kind == "f" and 0 < np.abs(values).max() <= 1 and white > 255
    if are_fractions or np.mean(values > white + (white - black)) > OUTLIERS:
        raise _error(values, name, f"values from {black:g} to {white:g}")


def check_unscaled(values: np.ndarray, name: object, dtype: str, brightest: float | None) -> None:
    """For a model that takes values as they are stored, as the U-Net does.

    Args:
        values: What `pages.read` returns.
        name: What messages call the image.
        dtype: That of the model's input.
        brightest: The largest value in the model's data, if its run has stored that.
    """
    if dtype == "uint8":
        check_for_8_bits(values, name)
    elif values.dtype == np.uint8:
        fills_16_bits = dtype == "uint16" and (brightest or 0) >= _FILLS_16_BITS
        is_of_8_bits = dtype == "float32" and _FILLS_8_BITS <= (brightest or 0) <= 255
        if not (fills_16_bits or is_of_8_bits):
            up_to = "" if brightest is None else f" up to {brightest:g}"
            raise _error(values, name, f"{dtype} values{up_to}")
    elif brightest is not None and brightest > 0:
        white = 2 ** int(brightest).bit_length() - 1 if dtype == "uint16" else brightest
        check_within(values, name, 0, white)


def _error(values: np.ndarray, name: object, of_model: str) -> UserError:
    return UserError(
        f"{name} has {values.dtype} values up to {values.max():g}, but the model's images have "
        f"{of_model}.",
        advice="Save it on that scale, or give --convert_images to take it as it is.",
    )
