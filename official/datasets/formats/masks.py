"""Reads segmentation masks, and turns the values that they store into class labels.

A mask stores a value at each pixel: a class index, a shade of grey or a colour. Which of them is
meant shows only in the whole data set, so `mask_classes` works out a `Coding` from all the masks.
"""

import dataclasses

import numpy as np
from PIL import Image, ImageOps

from official.datasets import images
from official.datasets.formats import pages
from official.datasets.formats.pages import Page
from official.errors import UserError

__all__ = ["IGNORED", "Coding", "Mask", "read"]

IGNORED = 255  # The label of the pixels that count in no loss and no metric.
COLOUR = 1 << 24  # A colour's value is this plus 0xRRGGBB, so that it is never an index.

# A JPEG is taken for black and white if at most this fraction of it is nearer to middle grey.
_MAX_JPEG_GREY_FRACTION = 0.02


@dataclasses.dataclass(frozen=True)
class Mask:
    """The values of a mask as stored: indices, greys or colours."""

    values: np.ndarray  # Integers [height, width], or the distinct ones as a vector.
    palette: np.ndarray | None = None  # [256]: the colour of each index, if the file has a palette.

    def colours(self) -> np.ndarray:
        """Returns the colour that a viewer shows for each value."""
        if self.palette is not None:
            return np.asarray(self.palette[self.values])
        is_grey = self.values < 256
        return np.where(is_grey, pack_grey(self.values), self.values)


@dataclasses.dataclass(frozen=True)
class Coding:
    """What the values in a data set's masks mean. A run stores it among its facts."""

    values: list[int]  # The mask value of class 0, of class 1, and so on.
    ignored: int | None  # The mask value of the pixels that count nowhere.

    def decode(self, mask: Mask, page: Page) -> np.ndarray:
        """Turns a mask's values into labels.

        Args:
            mask: The values as stored.
            page: Where they came from, for the error message.

        Returns:
            Each value's class, or `IGNORED`, as uint8 in the shape of `mask.values`.

        Raises:
            UserError: If a value is neither a class nor ignored.
        """
        stored = mask.colours() if is_colour(self.values[0]) else mask.values
        known_values, known_labels = self.table()

        # A lookup table of all colours would be huge, so each pixel takes a binary search.
        positions = np.searchsorted(known_values, stored)
        positions = np.minimum(positions, len(known_values) - 1)
        unknown_values = stored[known_values[positions] != stored]
        if unknown_values.size:
            raise UserError(
                f"{page} has the label {show(int(unknown_values[0]))}, but the {len(self.values)} "
                f"classes are {show(self.values[0])} to {show(self.values[-1])}. Fix the mask, "
                "or set --num_classes or --ignore_label."
            )
        return np.asarray(known_labels[positions])

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values that a mask may hold, in ascending order, and the label of each."""
        label_of_value = {value: label for label, value in enumerate(self.values)}
        if self.ignored is not None:
            label_of_value[self.ignored] = IGNORED
        values = np.array(sorted(label_of_value))
        return values, np.array([label_of_value[value] for value in values], np.uint8)


def read(page: Page) -> Mask:
    """Reads a mask, without deciding what its values mean.

    Args:
        page: An image, one page of a stack, or a .npy file.

    Returns:
        The mask, with values [height, width]. An RGB file that is all grey gives its greys.

    Raises:
        UserError: If the file is damaged, or is a JPEG of more than black and white.
    """
    if pages.is_npy(page.path):
        return _read_npy(page)

    with images.opened(page.path, page.number) as stored:
        is_jpeg = stored.format == "JPEG"
        image = ImageOps.exif_transpose(stored)
        if image.mode == "P":
            return _from_palette_image(image)
        has_more_than_8_bits = image.mode == "F" or image.mode.startswith("I")
        if has_more_than_8_bits:
            return Mask(np.asarray(image, np.int32))
        rgb = np.asarray(image.convert("RGB"), np.int32)

    if is_jpeg:
        return _threshold_jpeg(rgb, page)
    red = rgb[..., 0]
    is_grey = (rgb == red[..., None]).all()
    return Mask(red if is_grey else pack_rgb(rgb))


def _read_npy(page: Page) -> Mask:
    with pages.reporting_read_errors(page):
        array = np.atleast_3d(pages.read_npy(page.path))
        integers = array.astype(np.int32)
        if array.shape[2] != 1 or (integers != array).any():
            raise ValueError("a mask must hold one whole number a pixel")
    return Mask(integers[..., 0])


def _from_palette_image(image: Image.Image) -> Mask:
    flat_palette = np.array(image.getpalette(), np.int32)
    palette = np.resize(flat_palette, (256, 3))  # A shorter palette is repeated.
    return Mask(np.asarray(image, np.int32), palette=pack_rgb(palette))


def _threshold_jpeg(rgb: np.ndarray, page: Page) -> Mask:
    """The noise of JPEG compression leaves only black and white recognisable."""
    is_middle_grey = (rgb >= 64) & (rgb < 192)
    if is_middle_grey.mean() > _MAX_JPEG_GREY_FRACTION:
        raise UserError(f"{page} is a JPEG, which blurs labels. Save masks as PNG.")
    return Mask(np.where(rgb[..., 0] > 127, 255, 0))


def pack_rgb(rgb: np.ndarray) -> np.ndarray:
    """Turns integers [..., (red, green, blue)] into one mask value for each colour."""
    return COLOUR + (rgb[..., 0] << 16) + (rgb[..., 1] << 8) + rgb[..., 2]


def pack_grey(grey: np.ndarray | int) -> np.ndarray | int:
    """The mask value of the colour whose red, green and blue are all `grey`."""
    return COLOUR + grey * 0x010101


def is_colour(value: int) -> bool:
    return value >= COLOUR


def show(value: int) -> str:
    """Writes a mask value for people: "7" for an index or a grey, and "#804080" for a colour."""
    return f"#{value - COLOUR:06x}" if is_colour(value) else str(value)
