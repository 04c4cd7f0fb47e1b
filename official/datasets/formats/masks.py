"""Reads segmentation masks, and turns the values that they store into class labels.

A mask stores a value at each pixel: a class index, a shade of grey or a colour. Which of them is
meant shows only in the whole data set, so `mask_classes` works out a `Coding` from all the masks.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from PIL import Image, ImageOps

from official.datasets import images
from official.datasets.formats import pages, tiff
from official.datasets.formats.pages import Page
from official.errors import UserError

__all__ = ["IGNORED", "Coding", "Mask", "read"]

IGNORED = 255  # The label of the pixels that count in no loss and no metric.
UNKNOWN = -1  # The label of a value that is neither a class nor ignored.
COLOUR = 1 << 24  # A colour's value is this plus 0xRRGGBB, so that it is never an index.

_JPEG_NOISE = 32  # Compression seldom moves a channel further, except at an edge.
_JPEG_EDGE_WIDTH = 5


@dataclasses.dataclass(frozen=True)
class Mask:
    """The values of a mask as stored: indices, greys or colours."""

    values: np.ndarray  # Integers [height, width], or the distinct ones as a vector.
    palette: np.ndarray | None = None  # [256]: the colour of each index, if the file has a palette.
    is_lossy: bool = False  # Whether compression has scattered the values.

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
    tolerance: float = 0  # Another value has the nearest of those meanings, if it is this near.
    others: int = UNKNOWN  # The label of all remaining values.

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "Coding":
        """The reverse of `as_facts`. Like the rest of a run's config, it passes over other keys."""
        return cls(**{f.name: facts[f.name] for f in dataclasses.fields(cls) if f.name in facts})

    def as_facts(self) -> dict[str, Any]:
        """Returns the fields that do not have their defaults."""
        fields = dataclasses.fields(self)
        return {f.name: vars(self)[f.name] for f in fields if vars(self)[f.name] != f.default}

    def decode(self, mask: Mask, page: object) -> np.ndarray:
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
        labels = np.asarray(known_labels[positions])
        is_stray = known_values[positions] != stored
        if not is_stray.any():
            return labels

        strays, stray_of_pixel = np.unique(stored[is_stray], return_inverse=True)
        distance = distances(strays, known_values)
        is_near = distance.min(axis=1) <= self.tolerance
        if self.others == UNKNOWN and not is_near.all():
            raise UserError(
                f"{page} has the label {show(int(strays[~is_near][0]))}, but the "
                f"{len(self.values)} classes are {show(self.values[0])} to "
                f"{show(self.values[-1])}.",
                advice="Fix the mask, or set --num_classes or --ignore_label.",
            )
        nearest_labels = known_labels[distance.argmin(axis=1)].astype(int)
        labels[is_stray] = np.where(is_near, nearest_labels, self.others)[stray_of_pixel]
        return labels

    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values that have a meaning, in ascending order, and the label of each."""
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
        The mask, with values [height, width]. An RGB file that is all grey gives its greys, and a
        JPEG of black and white gives only 0 and 255.
    """
    if pages.is_npy(page.path):
        return from_array(pages.read_npy(page.path), page)
    if page.rule == "directories":
        return _read_by_directory(page)

    number = 0
    if pages.is_tiff(page.path):
        with pages.reporting_read_errors(page):
            if plane := tiff.read(page.path, page.number):
                return _from_plane(plane, page)
            number = tiff.first_page(page.path, page.number)
    with images.opened(page.path, number) as image:
        mask = from_image(image, page)
        return _from_jpeg(mask) if image.format in ("JPEG", "MPO") else mask


def _read_by_directory(page: Page) -> Mask:
    """Under this rule, any JPEG is black and white."""
    with images.opened(page.path, page.number) as image:
        if image.format == "JPEG":
            red = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))[..., 0]
            return Mask(np.where(red > 127, 255, 0))
        if image.mode == "F":
            return Mask(np.asarray(ImageOps.exif_transpose(image), np.int32))
        return from_image(image, page)


def merge(mask: Mask, other: Mask, page: Page) -> Mask:
    """Adds the objects of `other`, which is read from `page`. The background is 0 or black."""
    palette = mask.palette
    first, second = mask.values, other.values
    palettes_differ = np.any(palette != other.palette)
    if palettes_differ or is_colour(max(first.max(), second.max())):
        first, second, palette = mask.colours(), other.colours(), None
    is_first, is_second = (values % COLOUR != 0 for values in (first, second))
    if (is_first & is_second & (first != second)).any():
        raise UserError(
            f"{page} contradicts another mask of the same image.", advice="Keep one, or fix it."
        )
    return Mask(np.where(is_second, second, first), palette, mask.is_lossy or other.is_lossy)


def from_array(array: np.ndarray, page: Page) -> Mask:
    """Takes whole numbers of any type, as [height, width] or [height, width, 1]."""
    array = np.atleast_3d(array)
    if array.shape[2] != 1:
        raise UserError(
            f"{page} has the shape {array.shape}, but a mask has one number a pixel.",
            advice="Save a volume as a TIFF stack or a file for each slice, and one-hot masks as "
            "their argmax.",
        )
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int32)
    if (integers != array).any():
        example = array[integers != array][0]
        raise UserError(f"{page} has the value {example:g}, but labels are whole numbers.")
    return Mask(integers[..., 0])


def from_image(stored: Image.Image, page: Page) -> Mask:
    image = ImageOps.exif_transpose(stored)
    if image.mode == "P":
        return Mask(np.asarray(image, np.int32), _packed_palette(np.array(image.getpalette())))
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        return from_array(np.asarray(image), page)
    return _from_rgb(np.asarray(image.convert("RGB")))


def _from_plane(plane: tiff.Plane, page: Page) -> Mask:
    values = plane.values
    if values.dtype == bool and plane.palette is None:
        values = values * np.uint8(255)  # As in a PNG of one bit.
    if values.dtype == np.uint8 and values.shape[-1] in (3, 4):
        return _from_rgb(values[..., :3])
    mask = from_array(pages.without_opaque_alpha(values), page)
    if plane.palette is None or len(plane.palette) > 256:
        return mask
    return Mask(mask.values, _packed_palette(plane.palette))


def _from_rgb(rgb: np.ndarray) -> Mask:
    rgb = rgb.astype(np.int32)
    red = rgb[..., 0]
    is_grey = (rgb == red[..., None]).all()
    return Mask(red if is_grey else pack_rgb(rgb))


def _packed_palette(colours: np.ndarray) -> np.ndarray:
    return pack_rgb(np.resize(colours.astype(np.int32), (256, 3)))  # A shorter one is repeated.


def _from_jpeg(mask: Mask) -> Mask:
    rgb = channels(mask.colours())
    green = rgb[..., 1]
    is_coloured = np.ptp(rgb, axis=-1) > _JPEG_NOISE
    is_grey = (green >= _JPEG_NOISE) & (green < 256 - _JPEG_NOISE)
    if is_coloured.any() or inside_squares(is_grey, _JPEG_EDGE_WIDTH).any():
        return dataclasses.replace(mask, is_lossy=True)
    return Mask(np.where(green > 127, 255, 0))


def inside_squares(values: np.ndarray, side: int) -> np.ndarray:
    """Returns, as a vector, the value of each square of this side that holds only one value."""
    height, width = (max(length - side + 1, 0) for length in values.shape)
    is_flat_row = np.ones([len(values), width], bool)
    for right in range(1, side):
        is_flat_row &= values[:, right : right + width] == values[:, :width]
    corners = values[:height, :width]
    is_flat = is_flat_row[:height].copy()
    for down in range(1, side):
        rows = slice(down, down + height)
        is_flat &= is_flat_row[rows] & (values[rows, :width] == corners)
    return corners[is_flat]


def channels(values: np.ndarray) -> np.ndarray:
    """Turns mask values [...] into [..., 3]. A grey or an index is repeated."""
    rgb = np.stack([values >> 16 & 255, values >> 8 & 255, values & 255], axis=-1)
    return np.where(values[..., None] >= COLOUR, rgb, values[..., None])


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far apart two vectors of mask values are in RGB, as [first, second]."""
    return np.asarray(scipy.spatial.distance.cdist(channels(first), channels(second)))


def pack_rgb(rgb: np.ndarray) -> np.ndarray:
    """Turns integers [..., (red, green, blue)] into one mask value for each colour."""
    return COLOUR + (rgb[..., 0] << 16) + (rgb[..., 1] << 8) + rgb[..., 2]


def pack_grey(grey: np.ndarray | int) -> np.ndarray | int:
    """The mask value of the colour whose red, green and blue are all `grey`."""
    return COLOUR + grey * 0x010101


def are_grey(colours: np.ndarray | Sequence[int]) -> bool:
    values = np.asarray(colours, np.int64)
    return bool((values == pack_grey(values & 255)).all())


def is_colour(value: int) -> bool:
    return value >= COLOUR


def show(value: int) -> str:
    """Writes a mask value for people: "7" for an index or a grey, and "#804080" for a colour."""
    return f"#{value - COLOUR:06x}" if is_colour(value) else str(value)
