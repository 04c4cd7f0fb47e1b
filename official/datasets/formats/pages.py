"""Reads images of any channel count and depth, and the slices of TIFF stacks."""

import contextlib
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import imagecodecs
import numpy as np
from PIL import ImageOps

from official import files
from official.datasets import images
from official.datasets.formats import npy, tiff, tiff_directories
from official.errors import FIX_OR_REMOVE, RunError, UserError

__all__ = ["Page", "convert", "list_pages", "read"]

_PNG_SIGNATURE = b"\x89PNG"
_PNG_DEPTH_AND_COLOUR = slice(24, 26)
_DEEP_RGB, _DEEP_RGBA = bytes([16, 2]), bytes([16, 6])


# What a TIFF's page is: a slice, with all the channels that its metadata gives it, or one of its
# directories as Pillow shows it. Weights keep the rule that they were trained with.
PixelRule = Literal["slices", "directories"]


class Page(NamedTuple):
    """One image: a whole file, or one slice of a stack with all its channels."""

    path: str
    number: int = 0  # It counts from 0, and messages count from 1.
    rule: PixelRule = "slices"

    def __str__(self) -> str:
        return f"{self.path} (page {self.number + 1})" if self.number else self.path


def list_pages(path: str, rule: PixelRule = "slices") -> list[Page]:
    """Lists the images in a file, without decoding them.

    Args:
        path: An image or a .npy file.
        rule: The "pixel_rule" of a run's facts, if they have one.

    Returns:
        Each slice of a TIFF, or the one page of any other file.
    """
    if not is_tiff(path):
        return [Page(path, 0, rule)]
    count = tiff.count_planes if rule == "slices" else tiff_directories.count
    with reporting_read_errors(path):
        return [Page(path, number, rule) for number in range(count(path))]


def read(page: Page) -> np.ndarray:
    """Reads an image with the channels and the values that it is stored with.

    A TIFF's band that is tagged as alpha is a channel like any other, since near infrared often is.

    Args:
        page: The image to read.

    Returns:
        [height, width, channels]: uint8 for 8 bits, uint16 for other whole numbers that fit it,
        and else float32.

    Raises:
        UserError: The file is damaged or too large, or has values that are not finite.
    """
    with reporting_read_errors(page):
        if page.rule == "directories":
            return _read_by_directory(page)
        return in_usual_type(_read_values(page))


def in_usual_type(values: np.ndarray) -> np.ndarray:
    """Gives an image the axes and the type that `read` does. Raises `ValueError` if it has gaps."""
    values = np.atleast_3d(values)
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values * np.uint8(255)
    fits_16_bits = values.dtype.kind != "f" and values.min() >= 0 and values.max() < 2**16
    with np.errstate(over="ignore"):
        values = values.astype(np.uint16 if fits_16_bits else np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or infinite values, which need a number in their place")
    return values


def convert(pixels: np.ndarray, *, channels: int, dtype: str, page: Page) -> np.ndarray:
    """Brings an image to the channel count and the type that a model was made for.

    Args:
        pixels: What `read` returns.
        channels: The count to convert to. Grey and RGB can be turned into each other, and an
            alpha channel that hides nothing can be dropped.
        dtype: "uint8", "uint16" or "float32".
        page: Where the pixels came from, for the error message.

    Returns:
        `dtype` [height, width, channels]. Only between 8 and 16 bits do the values change.
    """
    if pixels.shape[-1] != channels:
        pixels = without_opaque_alpha(pixels)
    stored_channels = pixels.shape[-1]
    if stored_channels == 3 and channels == 1:
        grey = pixels.mean(axis=-1, keepdims=True, dtype=np.float32)
        pixels = grey.astype(pixels.dtype)
    elif stored_channels == 1 and channels == 3:
        pixels = pixels.repeat(3, axis=-1)
    elif stored_channels != channels:
        raise UserError(f"{page} has {stored_channels} channels, but the model takes {channels}.")

    if pixels.dtype == dtype or dtype == "float32":
        return pixels.astype(dtype, copy=False)
    if pixels.dtype == np.uint8:
        return pixels * np.uint16(257)  # This takes 255 to 65535.
    if pixels.dtype == np.uint16:
        return (pixels // 256).astype(np.uint8)
    # Floats may still be on the model's scale, but not if they are fractions of one.
    if pixels.min() < 0 or pixels.max() > np.iinfo(dtype).max or 0 < pixels.max() <= 1:
        raise UserError(
            f"{page} has values from {pixels.min():g} to {pixels.max():g}, but the model takes "
            f"{dtype}.",
            advice="Save it as the training images were.",
        )
    return np.rint(pixels).astype(dtype)


def without_opaque_alpha(pixels: np.ndarray) -> np.ndarray:
    """Drops the last of two or four channels, if it has the largest possible value throughout."""
    may_have_alpha = pixels.shape[-1] in (2, 4) and pixels.dtype.kind == "u"
    if may_have_alpha and pixels[..., -1].min() == np.iinfo(pixels.dtype).max:
        return pixels[..., :-1]
    return pixels


def is_mostly_translucent(page: Page) -> bool:
    """Whether `read` blends most pixels with white. It does not do that to a TIFF's."""
    if is_npy(page.path) or is_tiff(page.path):
        return False
    with images.opened(page.path) as image:
        if "A" not in image.getbands():
            return False
        alpha = np.asarray(image.getchannel("A"))
    return bool(np.mean((alpha > 0) & (alpha < 255)) > 0.5)


def _read_values(page: Page) -> np.ndarray:
    if is_npy(page.path):
        return read_npy(page.path)
    start = _start_of(page.path)
    number = 0
    if start.startswith(tiff.SIGNATURES):
        if plane := tiff.read(page.path, page.number):
            return _with_gaps_filled(plane) if plane.palette is None else _in_colour(plane)
        number = tiff.first_page(page.path, page.number)

    with images.opened(page.path, number) as image:
        if image.mode == "F" or image.mode.startswith("I"):
            return np.asarray(ImageOps.exif_transpose(image))
    if start.startswith(_PNG_SIGNATURE) and start[_PNG_DEPTH_AND_COLOUR] in (_DEEP_RGB, _DEEP_RGBA):
        # Pillow would keep only the upper 8 bits.
        return imagecodecs.png_decode(files.read_bytes(page.path))[..., :3]
    return images.read(page.path, number)


def _read_by_directory(page: Page) -> np.ndarray:
    """Returns uint8 or uint16. Pillow reads at most four channels, and 16 bits of one only."""
    array = read_npy(page.path) if is_npy(page.path) else None
    if is_tiff(page.path):
        array = tiff_directories.read_beyond_pillow(page.path, page.number)
    if array is None:
        return images.read(page.path, page.number)
    return np.atleast_3d(array if array.dtype == np.uint8 else images.as_16_bits(array))


def _with_gaps_filled(plane: tiff.Plane) -> np.ndarray:
    """A marker such as -32768 would set the scale, so the lowest measured value takes its place."""
    if plane.no_data == 0 or plane.values.itemsize == 1:
        return plane.values
    is_gap = np.isclose(plane.values, np.float64(plane.no_data), equal_nan=True)
    lowest = 0 if is_gap.all() else plane.values[~is_gap].min()
    return np.where(is_gap, lowest, plane.values)


def _in_colour(plane: tiff.Plane) -> np.ndarray:
    assert plane.palette is not None
    return plane.palette[plane.values[..., 0].astype(np.intp)]


def is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def read_npy(path: str) -> np.ndarray:
    """Returns the numbers in a .npy file, as [height, width] or [height, width, channels]."""
    with reporting_read_errors(path), files.open_bytes(path) as file:
        shape, _, dtype = npy.read_header(file)
        is_numeric = dtype.kind in "buif"  # Boolean, unsigned, signed or float.
        if len(shape) not in (2, 3) or not is_numeric:
            raise ValueError(f"it holds {dtype} {shape}, not height x width x channels")
        images.check_size(path, height=shape[0], width=shape[1])
        if math.prod(shape) * dtype.itemsize > files.size(path):
            raise ValueError("it is cut off")
        file.seek(0)
        return np.load(file, allow_pickle=False)


def is_tiff(path: str) -> bool:
    return _start_of(path).startswith(tiff.SIGNATURES)


def is_plain_png(path: str) -> bool:
    """Whether it is a PNG of at most 8 bits. This is much quicker than opening it."""
    start = _start_of(path)
    return start.startswith(_PNG_SIGNATURE) and start[_PNG_DEPTH_AND_COLOUR] < bytes([16])


def _start_of(path: str) -> bytes:
    with reporting_read_errors(path):
        return files.read_bytes(path, range(32))


@contextlib.contextmanager
def reporting_read_errors(name: object) -> Iterator[None]:
    """Turns what a decoder raises for a damaged file, which may be anything, into a `UserError`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise UserError(f"{name} cannot be read ({error}).", advice=FIX_OR_REMOVE) from None
