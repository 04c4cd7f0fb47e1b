"""Reads a TIFF's directories one by one, whatever its metadata says of channels and slices."""

import numpy as np
import tifffile

from official import files
from official.datasets import images


def count(path: str) -> int:
    with files.open_bytes(path) as file, tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("it is cut off before its first page")
        return len(tiff.pages)


def read_beyond_pillow(path: str, number: int) -> np.ndarray | None:
    """Returns [height, width, channels], or None for grey and 8-bit colour, which Pillow reads."""
    with files.open_bytes(path) as file, tifffile.TiffFile(file) as tiff:
        stored = tiff.pages[number].aspage()
        has_alpha = any(stored.extrasamples)  # 0 is an extra channel that is not alpha.
        is_colour = stored.photometric > 1 and (has_alpha or not stored.extrasamples)
        if stored.samplesperpixel == 1 or (stored.bitspersample == 8 and is_colour):
            return None
        images.check_size(path, stored.imagelength, stored.imagewidth)
        return np.moveaxis(stored.asarray(), stored.axes.index("S"), -1)
