"""Reads images of any channel count and bit depth, and the pages of TIFF stacks."""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tifffile

from official.datasets import images
from official.errors import UserError

__all__ = ["Page", "convert", "list_pages", "read"]

# Classic TIFF and BigTIFF, each in both byte orders.
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_TIFFS = (tifffile.PHOTOMETRIC.MINISWHITE, tifffile.PHOTOMETRIC.MINISBLACK)


class Page(NamedTuple):
    """One image: a whole file, or one page of a stack."""

    path: str
    number: int = 0  # It counts from 0, and messages count from 1.

    def __str__(self) -> str:
        return f"{self.path} (page {self.number + 1})" if self.number else self.path


def list_pages(path: str) -> list[Page]:
    """Lists the images in a file, without decoding them.

    Args:
        path: An image or a .npy file.

    Returns:
        Each page of a TIFF, or the one page of any other file.
    """
    if not _is_tiff(path):
        return [Page(path)]
    with reporting_read_errors(path), tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it is cut off before its first page")
        return [Page(path, number) for number in range(len(tiff.pages))]


def read(page: Page) -> np.ndarray:
    """Reads an image with the channels and the bit depth that it is stored with.

    Args:
        page: The image to read.

    Returns:
        uint8 or uint16 [height, width, channels].

    Raises:
        UserError: If the file is damaged or too large, or if its values do not fit 16 bits.
    """
    with reporting_read_errors(page):
        array = read_without_pillow(page)
        if array is None:
            return images.read(page.path, page.number)
        if array.dtype != np.uint8:
            array = images.as_16_bits(array)
        return np.atleast_3d(array)


def convert(pixels: np.ndarray, *, channels: int, dtype: str, page: Page) -> np.ndarray:
    """Brings an image to the channel count and the bit depth that a model was made for.

    Args:
        pixels: uint8 or uint16 [height, width, any channels].
        channels: The count to convert to. Only grey and RGB can be turned into each other.
        dtype: "uint8" or "uint16".
        page: Where the pixels came from, for the error message.

    Returns:
        `dtype` [height, width, channels].
    """
    stored_channels = pixels.shape[-1]
    if stored_channels == 3 and channels == 1:
        grey = pixels.mean(axis=-1, keepdims=True, dtype=np.float32)
        pixels = grey.astype(pixels.dtype)
    elif stored_channels == 1 and channels == 3:
        pixels = pixels.repeat(3, axis=-1)
    elif stored_channels != channels:
        raise UserError(f"{page} has {stored_channels} channels, but the model takes {channels}.")

    if pixels.dtype == dtype:
        return pixels
    if pixels.dtype == np.uint8:
        return pixels * np.uint16(257)  # This takes 255 to 65535.
    return (pixels // 256).astype(np.uint8)


def read_without_pillow(page: Page) -> np.ndarray | None:
    """Reads the files that Pillow cannot, or not in full.

    Args:
        page: Any image.

    Returns:
        The values as stored, as [height, width] or [height, width, channels]. None if the file is
        one for Pillow.
    """
    if is_npy(page.path):
        return read_npy(page.path)
    if not _is_tiff(page.path):
        return None
    with tifffile.TiffFile(page.path) as tiff:
        tiff_page = tiff.pages[page.number].aspage()
        if _pillow_reads_in_full(tiff_page):
            return None
        images.check_size(page.path, tiff_page.imagelength, tiff_page.imagewidth)
        channel_axis = tiff_page.axes.index("S")  # TIFF calls channels samples.
        return np.moveaxis(tiff_page.asarray(), channel_axis, -1)


def _pillow_reads_in_full(tiff_page: tifffile.TiffPage) -> bool:
    """Pillow reads one channel of any depth, and 8-bit colour with or without alpha."""
    if tiff_page.samplesperpixel == 1:
        return True
    extra_channels = tiff_page.extrasamples
    has_alpha = any(kind != tifffile.EXTRASAMPLE.UNSPECIFIED for kind in extra_channels)
    if extra_channels and not has_alpha:
        return False
    is_colour = tiff_page.photometric not in _GREY_TIFFS
    return is_colour and tiff_page.bitspersample == 8


def is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def read_npy(path: str) -> np.ndarray:
    """Returns the numbers in a .npy file, as [height, width] or [height, width, channels]."""
    # Mapping the file lets its size be checked before it is loaded.
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    is_numeric = mapped.dtype.kind in "buif"  # Boolean, unsigned, signed or float.
    if mapped.ndim not in (2, 3) or not is_numeric:
        raise ValueError(f"it holds {mapped.dtype} {mapped.shape}, not height x width x channels")
    images.check_size(path, height=mapped.shape[0], width=mapped.shape[1])
    return np.array(mapped)


def _is_tiff(path: str) -> bool:
    with reporting_read_errors(path), open(path, "rb") as file:
        return file.read(4) in _TIFF_SIGNATURES


@contextlib.contextmanager
def reporting_read_errors(name: object) -> Iterator[None]:
    """Turns what NumPy and tifffile raise for a damaged file into a `UserError` with its name."""
    try:
        yield
    except (OSError, ValueError, EOFError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{name} cannot be read ({error}). Fix or remove it.") from None
