"""Brings images of 12 or 16 bits, signed or float, to 8-bit RGB on one scale for a data set."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from official.datasets import folder_flags, images, sharing
from official.datasets.formats import depths, pages
from official.datasets.formats.pages import Page
from official.errors import UserError

__all__ = ["describe", "measure", "read_rgb"]

_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")  # Only these formats have such images.
_WHOLE_SCALES = ([0, 1], [0, 255], [0, 65535])  # On these, white is white in 8 bits too.
_MAX_VALUES_MEASURED = 1 << 18

# What is measured of each file.
_MEASURES = np.dtype(
    [(name, float) for name in ("is_deep", "is_float", "low", "high", "has_more", "has_bands")]
)


def measure(paths: Sequence[str]) -> list[float] | None:
    """Returns the values that stand for black and for white, or None if all images are ordinary.

    Args:
        paths: All image files of a data set. Any that cannot be read is passed over.
    """
    candidates = [path for path in paths if path.lower().endswith(_SUFFIXES)]
    if not candidates:
        return None
    found = sharing.map_headers(_measure_file, candidates).astype(float).view(_MEASURES)[:, 0]
    deep = found[found["is_deep"] > 0]

    scale: list[float] | None
    if len(deep):
        scale = _black_and_white(
            deep["low"].min(), deep["high"].max(), bool(deep["is_float"].any())
        )
    else:
        scale = [0, 255] if found["has_bands"].any() else None

    def first_with(measure: str) -> str:
        return candidates[found[measure].argmax()]

    fault = None
    if found["has_more"].any():
        fault = f"{first_with('has_more')} is a stack, of which the model takes the first slice"
    elif found["has_bands"].any():
        fault = f"{first_with('has_bands')} is neither grey nor RGB, and the model takes 3 channels"
    elif 0 < len(deep) < len(paths) and scale not in _WHOLE_SCALES:
        fault = f"{first_with('is_deep')} has more than 8 bits, and other images have only 8"
    if fault and not folder_flags.current().convert_images:
        raise UserError(f"{fault}.", advice="Convert the files, or give --convert_images.")
    return scale


def read_rgb(path: str, pixel_range: Sequence[float] | None, converts: bool = False) -> np.ndarray:
    """Returns uint8 [height, width, 3].

    Args:
        path: An image.
        pixel_range: What `measure` returned for the data set. It leaves 8-bit images as they are.
        converts: Whether to take an image that is on another scale. It is an error otherwise.
    """
    if pixel_range is None and (converts or not images.is_deep(path)):
        return images.read_rgb(path)
    values = pages.read(Page(path))
    if not converts:
        check(values, path, pixel_range)
    return images.read_rgb(path) if pixel_range is None else as_rgb(values, pixel_range)


def check(values: np.ndarray, name: str, pixel_range: Sequence[float] | None) -> None:
    """Refuses what `pages.read` has returned, if it is on another scale than the data set's."""
    values = pages.without_opaque_alpha(values)[..., :3]
    if pixel_range is not None and values.dtype != np.uint8:
        depths.check_within(values, name, *pixel_range)
    elif values.dtype.kind == "f" and values.max() > 1:  # Those are rounded to 16 bits.
        depths.check_for_8_bits(values.clip(0, 2**16 - 1).astype(np.uint16), name)
    else:
        depths.check_for_8_bits(values, name)


def as_rgb(values: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """From what `pages.read` returns to uint8 [height, width, 3]."""
    pixels = pages.without_opaque_alpha(values)[..., :3]
    if pixels.dtype != np.uint8:
        black, white = pixel_range
        fractions = (pixels - np.float32(black)) / np.float32(white - black)
        pixels = np.rint(255 * fractions.clip(0, 1)).astype(np.uint8)
    if pixels.shape[-1] == 1:
        return pixels.repeat(3, axis=-1)
    return np.pad(pixels, [(0, 0), (0, 0), (0, 3 - pixels.shape[-1])])


def reader(pixel_range: Sequence[float] | None, converts: bool) -> Callable[[str], np.ndarray]:
    """The `read_unusual` of an `Encoded` image."""
    return functools.partial(read_rgb, pixel_range=pixel_range, converts=converts)


def describe(pixel_range: Sequence[float]) -> str:
    """Puts a range into words, for the first line of output.

    Args:
        pixel_range: What `measure` returns.
    """
    return "pixels from {:g} to {:g}".format(*pixel_range)


def _measure_file(path: str) -> list[float]:
    """Returns the fields of `_MEASURES`."""
    ordinary = [0.0] * len(_MEASURES.descr)
    try:
        if pages.is_plain_png(path):
            return ordinary
        has_more = len(pages.list_pages(path)) > 1
        pixels = pages.without_opaque_alpha(pages.read(Page(path)))
    except UserError:
        return ordinary
    values = pixels[..., :3].ravel()
    stride = values.size // _MAX_VALUES_MEASURED | 1
    low, high = np.quantile(
        values[::stride], [images.OUTLIERS, 1 - images.OUTLIERS], method="nearest"
    )
    is_deep = pixels.dtype != np.uint8
    has_bands = pixels.shape[-1] not in (1, 3)
    return [is_deep, pixels.dtype.kind == "f", low, high, has_more, has_bands]


def _black_and_white(low: float, high: float, is_float: bool) -> list[float]:
    """Takes the whole scale, such as 0 to 4095 or 0 to 1, if the values use a fair part of it."""
    bits = max(int(high).bit_length(), 8)
    full_scale = 1 if is_float and high <= 1 else 2**bits - 1
    uses_full_scale = low >= 0 and (high - low >= full_scale / 4 or high == low)
    if uses_full_scale:
        return [0, full_scale]
    return [float(low), float(high if high > low else low + 1)]
