"""Works out a data set's classes from the values in all of its masks.

colours    RGB masks. Each colour is a class.
shades     A few greys far apart, such as 0, 128 and 255. Each grey is a class.
indices    Greys or palette indices that are the classes' numbers. 255 is ignored.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.datasets.formats import class_list, masks
from official.datasets.formats.masks import Coding, Mask
from official.datasets.formats.pages import Page
from official.errors import UserError

__all__ = ["Classes", "infer"]

_MAX_CLASSES = masks.IGNORED  # Labels are bytes, and the last one marks ignored pixels.
_IGNORE_NOTHING = -1  # As a value of --ignore_label.
_VOID_INDEX = 255
_VOC_VOID_COLOUR = masks.COLOUR + 0xE0E0C0
_BLACK_AND_WHITE = ([0, 255], [0, 65535])  # In 8 and in 16 bits.

# Greys are shades if the largest is above this, and they lie more than this far apart on average.
_MAX_SPARSE_INDEX = 49
_MAX_INDEX_SPACING = 4
# More shades than this, or an index this close to white, come from smoothed edges.
_MAX_SHADES = 32
_MAX_INDEX_BESIDE_WHITE = 240


class Classes(NamedTuple):
    """A data set's classes."""

    coding: Coding
    names: list[str]  # One for each of `coding.values`.


def infer(
    mask_by_page: Mapping[Page, Mask],
    data_dir: Path,
    *,
    num_classes: int | None = None,
    ignore_label: int | None = None,
) -> Classes:
    """Decides which mask value is which class.

    Args:
        mask_by_page: Every mask of the data set. Each need hold only its distinct values.
        data_dir: The folder that may hold a class list.
        num_classes: How many classes grey or palette masks have, if the user has said so.
        ignore_label: The mask value to ignore, or -1 for none. By default it is 255 among
            indices, and VOC's void colour among colours.

    Returns:
        The coding and the class names. Where no class list fits, classes are named by value.

    Raises:
        UserError: If the masks have only one class, or look smoothed, or contradict each other.
    """
    listed = class_list.read(data_dir)
    values = _distinct([mask.values for mask in mask_by_page.values()])
    if len(values) == 1:
        first_page = next(iter(mask_by_page))
        raise UserError(
            f"All masks hold only {masks.show(values[0])}, such as {first_page}. Save their "
            "labels as PNG, in the colours and not in the transparency."
        )

    if masks.is_colour(max(values)):
        coding = _colour_coding(mask_by_page, listed.colours, ignore_label)
        # Names without colours do not say which colour each belongs to.
        names = listed.names if listed.colours else []
    else:
        if not num_classes and len(listed.names) > 1:
            num_classes = len(listed.names)
        coding = _grey_coding(mask_by_page, values, num_classes, ignore_label)
        names = listed.names

    if len(coding.values) < 2:
        raise UserError("The masks have only one class.")
    if len(coding.values) > _MAX_CLASSES:
        raise _smoothed_masks_error(mask_by_page)
    if len(set(names)) != len(coding.values):
        names = [masks.show(value) for value in coding.values]
    if coding.ignored == _IGNORE_NOTHING:
        coding = Coding(coding.values, ignored=None)
    return Classes(coding, names)


def _colour_coding(
    mask_by_page: Mapping[Page, Mask],
    listed_colours: list[class_list.Colour],
    ignore_label: int | None,
) -> Coding:
    """The classes are the class list's colours, or else all colours in the masks."""
    ignored = _VOC_VOID_COLOUR if ignore_label is None else int(masks.pack_grey(ignore_label))
    if listed_colours:
        return Coding(masks.pack_rgb(np.array(listed_colours)).tolist(), ignored)
    colours = _distinct([mask.colours() for mask in mask_by_page.values()])
    return Coding([colour for colour in colours if colour != ignored], ignored)


def _grey_coding(
    mask_by_page: Mapping[Page, Mask],
    values: list[int],
    num_classes: int | None,
    ignore_label: int | None,
) -> Coding:
    """Tells shades from indices. `values` are the sorted, distinct values of all masks."""
    class_values = [value for value in values if value != ignore_label]
    may_be_binary = not num_classes or num_classes <= 2
    if may_be_binary and class_values in _BLACK_AND_WHITE:
        return Coding(class_values, ignored=ignore_label)

    ignored_index = _VOID_INDEX if ignore_label is None else ignore_label
    largest_index = max((value for value in values if value != ignored_index), default=1)

    # Palette masks always hold indices. Grey ones hold shades if most indices would be unused.
    has_palette = any(mask.palette is not None for mask in mask_by_page.values())
    is_sparse = largest_index > max(_MAX_SPARSE_INDEX, _MAX_INDEX_SPACING * len(class_values))
    count_fits_shades = not num_classes or num_classes == len(class_values)
    if is_sparse and count_fits_shades and not has_palette:
        if not num_classes and len(class_values) > _MAX_SHADES:
            raise _smoothed_masks_error(mask_by_page)
        return Coding(class_values, ignored=ignore_label)

    white_is_unexplained = _VOID_INDEX in values and not num_classes and ignore_label is None
    if white_is_unexplained and not has_palette:
        _check_that_white_is_void(mask_by_page, values, largest_index)
    num_classes = num_classes or max(largest_index + 1, 2)
    return Coding(list(range(num_classes)), ignored=ignored_index)


def _check_that_white_is_void(
    mask_by_page: Mapping[Page, Mask], values: list[int], largest_index: int
) -> None:
    """Refuses grey masks in which 255 more likely marks objects than pixels to ignore."""
    if largest_index > _MAX_INDEX_BESIDE_WHITE:
        raise _smoothed_masks_error(mask_by_page)
    if values != [0, 1, 255]:
        return
    one_mask_has_both = any(
        1 in mask.values and 255 in mask.values for mask in mask_by_page.values()
    )
    if not one_mask_has_both:
        raise UserError(
            "Some masks mark objects with 1, and others with 255. Make them alike, or give "
            "--ignore_label 255 if that is meant."
        )


def _smoothed_masks_error(mask_by_page: Mapping[Page, Mask]) -> UserError:
    """Names the mask with the most distinct values."""
    value_counts = {page: len(np.unique(mask.values)) for page, mask in mask_by_page.items()}
    worst_page = max(value_counts, key=lambda page: value_counts[page])
    return UserError(
        f"{worst_page} has {value_counts[worst_page]} different values, as masks do that were "
        "smoothed or resized. Export them without that, or give --num_classes "
        f"(at most {_MAX_CLASSES})."
    )


def _distinct(arrays: list[np.ndarray]) -> list[int]:
    """The values that occur in any of the arrays, in ascending order."""
    return np.unique(np.concatenate(arrays, axis=None)).tolist()
