"""Reads masks, and works out from all their values what the classes are."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import ImageOps

from official.datasets import images
from official.errors import UserError

from . import class_list, pictures
from .pictures import Page
from .scores import IGNORED
from .settings import UNetSettings

COLOUR = 1 << 24  # A colour's value is this plus 0xRRGGBB, so that it is never an index.
_GREY = 0x010101
_VOC_VOID = COLOUR + 0xE0E0C0
_LARGEST_LONE_INDEX = 49  # A few greys that reach higher are shades, such as 0, 128 and 255.
_MOST_SHADES = 32


@dataclasses.dataclass(frozen=True)
class Mask:
    """The values of a mask as stored: indices, greys or colours."""

    values: np.ndarray
    palette: np.ndarray | None = None

    def colours(self) -> np.ndarray:
        if self.palette is not None:
            return np.asarray(self.palette[self.values])
        return np.where(self.values < 256, COLOUR + self.values * _GREY, self.values)


@dataclasses.dataclass(frozen=True)
class Coding:
    """The mask value of each class, and the one that is ignored."""

    values: list[int]
    ignored: int | None

    def decode(self, mask: Mask, page: Page) -> np.ndarray:
        """Returns each pixel's class, or `IGNORED`, as uint8."""
        stored = mask.colours() if self.values[0] >= COLOUR else mask.values
        labels = dict(zip(self.values, range(len(self.values)), strict=True))
        labels |= {} if self.ignored is None else {self.ignored: IGNORED}
        known = np.array(sorted(labels))
        places = np.minimum(np.searchsorted(known, stored), len(known) - 1)
        if (strangers := stored[known[places] != stored]).size:
            raise UserError(
                f"{page} has the label {show(int(strangers[0]))}, but the {len(self.values)} "
                f"classes are {show(self.values[0])} to {show(self.values[-1])}. Mend the mask, "
                "or set --num_classes or --ignore_label."
            )
        return np.asarray(np.array([labels[value] for value in known], np.uint8)[places])


def read(page: Page) -> Mask:
    if page.path.lower().endswith(".npy"):
        with pictures.refusing_by_name(page):
            values = np.atleast_3d(np.asarray(pictures.beyond_pillow(page)))
            if values.shape[2] != 1 or (values.astype(np.int32) != values).any():
                raise ValueError("a mask must hold one whole number a pixel")
        return Mask(values[..., 0].astype(np.int32))
    with images.opened(*page) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "P":
            palette = np.resize(np.array(image.getpalette(), np.int32), (256, 3))
            return Mask(np.asarray(image, np.int32), _pack(palette))
        is_deep = image.mode == "F" or image.mode.startswith("I")
        array = np.asarray(image if is_deep else image.convert("RGB"), np.int32)
    if stored.format == "JPEG":  # Its noise leaves only black and white recognisable.
        if np.mean(np.abs(array - 127.5) < 64) > 0.02:
            raise UserError(f"{page} is a JPEG, which blurs labels. Save masks as PNG.")
        return Mask(np.where(array[..., 0] > 127, 255, 0))
    if is_deep:
        return Mask(array)
    return Mask(array[..., 0] if (array == array[..., :1]).all() else _pack(array))


def infer(
    found: Mapping[Page, Mask], data_dir: Path, settings: UNetSettings
) -> tuple[Coding, list[str]]:
    """Returns the coding and the class names. `found` holds each mask's distinct values."""
    names, rgb = class_list.read(data_dir)
    listed_colours = [int(_pack(np.array(colour))) for colour in rgb]
    values = sorted({int(value) for mask in found.values() for value in mask.values})
    if len(values) == 1:
        raise UserError(
            f"All masks hold only {show(values[0])}, such as {next(iter(found))}. Save their "
            "labels as PNG, in the colours and not in the transparency."
        )
    ignored = settings.ignore_label
    if values[-1] >= COLOUR:
        colours = sorted({int(value) for mask in found.values() for value in mask.colours()})
        ignored = _VOC_VOID if ignored is None else COLOUR + ignored * _GREY
        classes = listed_colours or [colour for colour in colours if colour != ignored]
        names = names if listed_colours else []
    else:
        count = settings.num_classes or (len(names) if len(names) > 1 else 0)
        classes, ignored = _grey_classes(found, values, count, ignored)
    if not 2 <= len(classes) <= IGNORED:
        raise _smoothed(found) if classes[1:] else UserError("The masks have only one class.")
    if len(set(names)) != len(classes):
        names = list(map(show, classes))
    return Coding(classes, None if ignored == -1 else ignored), names


def _grey_classes(
    found: Mapping[Page, Mask], values: list[int], count: int, ignored: int | None
) -> tuple[list[int], int | None]:
    """Tells indices from shades. `count` is the stated number of classes, or 0."""
    shades = [value for value in values if value != ignored]
    if shades in ([0, 255], [0, 65535]) and count <= 2:
        return shades, ignored
    indices = [value for value in shades if value != 255 or ignored is not None]
    largest = max(indices, default=1)
    is_grey = all(mask.palette is None for mask in found.values())
    if (
        is_grey
        and count in (0, len(shades))
        and largest > max(_LARGEST_LONE_INDEX, 4 * len(shades))
    ):
        if not count and len(shades) > _MOST_SHADES:
            raise _smoothed(found)
        return shades, ignored
    if is_grey and not count and ignored is None and 255 in values:
        if largest > 240:
            raise _smoothed(found)
        if values == [0, 1, 255] and not any({1, 255} <= set(m.values) for m in found.values()):
            raise UserError(
                "Some masks mark objects with 1, and others with 255. Make them alike, or give "
                "--ignore_label 255 if that is meant."
            )
    return list(range(count or max(largest + 1, 2))), 255 if ignored is None else ignored


def _smoothed(found: Mapping[Page, Mask]) -> UserError:
    richest = max(found, key=lambda page: len(found[page].values))
    return UserError(
        f"{richest} has {len(found[richest].values)} different values, as masks do that were "
        f"smoothed or resized. Export them without that, or give --num_classes (at most {IGNORED})."
    )


def show(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _pack(rgb: np.ndarray) -> np.ndarray:
    return COLOUR + (rgb[..., 0] << 16) + (rgb[..., 1] << 8) + rgb[..., 2]
