"""Decides whether the numbers in grey or palette masks are shades or indices, and names them."""

import dataclasses
import logging

import numpy as np

from official.datasets.formats import mask_noise, masks
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_values import Values
from official.datasets.formats.masks import Coding
from official.errors import UserError

log = logging.getLogger(__name__)

_VOID_INDEX = 255
_WHITES = (1, 255, 65535)  # In 1, 8 and 16 bits.

# Greys are shades if the largest is above this, and they lie more than this far apart on average.
_MAX_SPARSE_INDEX = 49
_MAX_INDEX_SPACING = 4
_MAX_INDEX_BESIDE_WHITE = 240  # An index that is closer to white comes from a smoothed edge.

_LUMA = (0.299, 0.587, 0.114)  # How Pillow and OpenCV turn red, green and blue into grey.


def interpret(
    values: Values,
    drawn: list[int] | None,
    listed: ClassList,
    num_classes: int | None,
    ignore_label: int | None,
) -> tuple[Coding, list[str]]:
    """Returns the coding and the class names.

    Args:
        values: Those of all masks.
        drawn: The values without noise, if they have any.
        listed: The data set's class list, which may be empty.
        num_classes: As for `mask_classes.infer`.
        ignore_label: As for `mask_classes.infer`.
    """
    greys = [grey for grey in drawn or values.distinct.tolist() if grey != ignore_label]
    if listed.colours and not listed.values and not values.are_indices:
        listed = dataclasses.replace(listed, values=_colours_as_greys(listed, greys))
    if listed.ignores_others or listed.values != list(range(len(listed.values))):
        not_void = set(listed.values) - {_VOID_INDEX, ignore_label}
        if num_classes in (None, len(listed.values), len(not_void)):
            return _as_listed(greys, listed, ignore_label)
        listed = ClassList()  # --num_classes asks for other classes than those.

    count = num_classes or listed.count
    if ignore_label is None and not num_classes:
        _check_one_white(values, greys)
    if drawn or _are_shades(values, greys, count):
        if not count and len(greys) > mask_noise.FEW_VALUES:
            raise mask_noise.smoothed_error(values)
        if listed.colours and not listed.names_of_object() and not num_classes:
            raise UserError(
                f"The masks are grey, and lack the colours of {listed.path}.",
                advice="If its names go from dark to light, give --num_classes "
                f"{len(greys)}. Otherwise put each one's grey in the place of its colour.",
            )
        coding = Coding(greys, ignore_label)
    else:
        coding = _indices(values, greys, num_classes, listed, ignore_label)
    return coding, _names(coding, listed, num_classes)


def _colours_as_greys(listed: ClassList, greys: list[int]) -> list[int]:
    """The grey of each listed colour, if the masks are those colours saved in grey."""
    lumas = np.rint((np.array(listed.colours) * _LUMA).sum(axis=-1)).astype(int)
    is_near = np.abs(np.subtract.outer(greys, lumas)) <= 1  # Programs round differently.
    if (is_near.sum(axis=1) != 1).any() or (is_near.sum(axis=0) > 1).any():
        return []
    lumas[is_near.argmax(axis=1)] = greys
    return lumas.tolist() if len(set(lumas)) == len(lumas) else []


def _as_listed(
    greys: list[int], listed: ClassList, ignore_label: int | None
) -> tuple[Coding, list[str]]:
    """The list gives each name its value."""
    name_by_value = dict(zip(listed.values, listed.names, strict=True))
    ignored = _VOID_INDEX if ignore_label is None else ignore_label
    if ignore_label is None and ignored in name_by_value:
        ignored = ignored if listed.is_void(listed.values.index(ignored)) else -1
    name_by_value.pop(ignored, None)
    if listed.ignores_others:
        return Coding(list(name_by_value), None, others=masks.IGNORED), list(name_by_value.values())
    if 0 in greys and 0 not in name_by_value:
        raise _unnamed_zero_error(listed)
    return Coding(list(name_by_value), ignored), list(name_by_value.values())


def _are_shades(values: Values, greys: list[int], count: int | None) -> bool:
    if count not in (None, len(greys)):
        return False
    if greys in ([0, 255], [0, 65535]):
        return True
    if values.are_indices:
        return False
    largest = max((grey for grey in greys if grey != _VOID_INDEX), default=0)
    steps = set(np.diff(greys).tolist())
    are_evenly_spread = len(greys) > 2 and len(steps) == 1 and min(steps) > _MAX_INDEX_SPACING
    return are_evenly_spread or largest > max(_MAX_SPARSE_INDEX, _MAX_INDEX_SPACING * len(greys))


def _indices(
    values: Values,
    greys: list[int],
    num_classes: int | None,
    listed: ClassList,
    ignore_label: int | None,
) -> Coding:
    ignored = _VOID_INDEX if ignore_label is None else ignore_label
    indices = [grey for grey in greys if grey != ignored]
    largest = max(indices, default=1)
    if num_classes == len(indices):
        return Coding(indices, ignored)
    count = num_classes or listed.count
    if count is None:
        if ignored in greys and largest > _MAX_INDEX_BESIDE_WHITE and not values.are_indices:
            raise mask_noise.smoothed_error(values)
        count = max(largest + 1, 2)
        if 2 * len(indices) < count <= masks.IGNORED:
            log.warning(
                f"Only {len(indices)} of the labels 0 to {largest} occur. To make just those the "
                f"classes, give --num_classes {len(indices)}."
            )
        return Coding(indices if count > masks.IGNORED else list(range(count)), ignored)

    is_listed = count == len(listed.names)
    if 0 in indices:
        if is_listed and largest == count:
            raise _unnamed_zero_error(listed)
        return Coding(list(range(count)), ignored)
    first_name_is_real = is_listed and ignored == 0 and not listed.is_no_object(0)
    first = 1 if largest == count or first_name_is_real else 0
    return Coding(list(range(first, first + count)), ignored)


def _names(coding: Coding, listed: ClassList, num_classes: int | None) -> list[str]:
    if len(listed.names) == len(coding.values):
        return listed.names
    if len(coding.values) == 2 and listed.names_of_object():
        return listed.names_of_object()
    if listed.names and not num_classes:
        raise UserError(
            f"The masks have {len(coding.values)} classes, but {listed.path or 'their format'} "
            f"names {len(listed.names)}.",
            advice=f"Name them all, or give --num_classes {len(coding.values)}.",
        )
    return list(map(masks.show, coding.values))


def _check_one_white(values: Values, greys: list[int]) -> None:
    """Refuses black and white masks that were saved with different depths."""
    whites = greys[1:]
    if greys[0] != 0 or len(whites) < 2 or not set(whites) <= set(_WHITES) or values.are_indices:
        return
    if any(np.count_nonzero(mask) > 1 for mask in values.by_page.values()):
        return
    raise UserError(
        f"Some masks mark objects with {whites[0]}, and others with {whites[1]}.",
        advice=f"Make them alike, or give --ignore_label {whites[1]} if that is meant.",
    )


def _unnamed_zero_error(listed: ClassList) -> UserError:
    return UserError(
        f"{listed.path} names the labels from 1, but the masks also hold 0.",
        advice="If that is void, give --ignore_label 0. If it is a class, such as background, "
        "put it first in the list.",
    )
