"""Reads images of any channel count and depth, and the pages of TIFF stacks."""

import contextlib
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tifffile

from official.datasets import images
from official.datasets.formats.pages import Page
from official.errors import UserError


def pages(path: str) -> list[Page]:
    if not _is_tiff(path):
        return [Page(path)]
    with refusing_by_name(path), tifffile.TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it is cut off before its first page")
        return [Page(path, number) for number in range(len(tiff.pages))]


def read(page: Page) -> np.ndarray:
    """Returns uint8 or uint16 [height, width, channels]."""
    with refusing_by_name(page):
        array = beyond_pillow(page)
        if array is None:
            return images.read(*page)
        return np.atleast_3d(array if array.dtype == np.uint8 else images.as_16_bits(array))


def conform(pixels: np.ndarray, facts: Mapping[str, Any], page: Page) -> np.ndarray:
    """Brings an image to the channel count and the depth that the model was made for."""
    have, want = pixels.shape[-1], facts["channels"]
    if (have, want) == (3, 1):
        pixels = pixels.mean(-1, keepdims=True, dtype=np.float32).astype(pixels.dtype)
    elif (have, want) == (1, 3):
        pixels = pixels.repeat(3, -1)
    elif have != want:
        raise UserError(f"{page} has {have} channels, but the model takes {want}.")
    if pixels.dtype == facts["dtype"]:
        return pixels
    return pixels * np.uint16(257) if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)


def beyond_pillow(page: Page) -> np.ndarray | None:
    """Pillow reads at most four channels, and keeps 16 bits of one only."""
    if page.path.lower().endswith(".npy"):
        array = np.load(page.path, mmap_mode="r", allow_pickle=False)
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
            raise ValueError(f"it holds {array.dtype} {array.shape}, not height x width x channels")
        images.check_size(page.path, *array.shape[:2])
        return np.array(array)
    if not _is_tiff(page.path):
        return None
    with tifffile.TiffFile(page.path) as tiff:
        stored = tiff.pages[page.number].aspage()
        has_alpha = any(stored.extrasamples)  # 0 is an extra channel that is not alpha.
        is_colour = stored.photometric > 1 and (has_alpha or not stored.extrasamples)
        if stored.samplesperpixel == 1 or (stored.bitspersample == 8 and is_colour):
            return None
        images.check_size(page.path, stored.imagelength, stored.imagewidth)
        return np.moveaxis(stored.asarray(), stored.axes.index("S"), -1)


def _is_tiff(path: str) -> bool:
    with refusing_by_name(path), open(path, "rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextlib.contextmanager
def refusing_by_name(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, IndexError, struct.error, zlib.error) as error:
        raise UserError(f"{name} cannot be read ({error}). Mend or remove it.") from None
