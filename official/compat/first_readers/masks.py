"""Reads a mask: a TIFF's page is its n-th directory, and any JPEG is black and white."""

import numpy as np
from PIL import ImageOps

from official.datasets import images
from official.datasets.formats import masks, pages


def read(page: pages.Page) -> masks.Mask:
    if pages.is_npy(page.path):
        return masks.from_array(pages.read_npy(page.path), page)
    with images.opened(page.path, page.number) as stored:
        if stored.format == "JPEG":
            red = np.asarray(ImageOps.exif_transpose(stored).convert("RGB"))[..., 0]
            return masks.Mask(np.where(red > 127, 255, 0))
        if stored.mode == "F":
            return masks.Mask(np.asarray(ImageOps.exif_transpose(stored), np.int32))
        return masks.from_image(stored, page)
