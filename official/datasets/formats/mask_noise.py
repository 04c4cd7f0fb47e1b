"""Recognises mask values that are not classes: smoothed edges, JPEG noise and objects' numbers."""

import itertools
import logging
import math

import numpy as np

from official.datasets.formats import masks
from official.datasets.formats.mask_values import Values
from official.datasets.formats.masks import Coding
from official.errors import UserError

log = logging.getLogger(__name__)

FEW_VALUES = 32  # Up to so many shades or colours are believed to be classes.

_MAX_ROUNDING = 4  # How far a blend may lie off the line between its two colours, in RGB.
_MAX_NOISE = 64  # How far compression scatters a colour, in RGB.
_MIN_BLEND_SPAN = 50  # Greys that are closer may be indices, with thin classes between them.
_MIN_JPEG_CLASS_FRACTION = 0.001


def classes_under_noise(values: Values, num_classes: int | None) -> list[int] | None:
    """Returns the values that were drawn, if smoothing or compression has added others."""
    if values.lossy_pages:
        return _centres(values, num_classes)
    solid = values.distinct[values.is_solid]
    if values.are_indices or not 2 <= len(solid) <= FEW_VALUES:
        return None
    if not values.are_colours and values.distinct[values.distinct != 255].max() < _MIN_BLEND_SPAN:
        return None  # These are indices, and 255 is void.
    distance = _distance_from_blends(values.distinct, solid)
    is_blend = ~values.is_solid & (distance <= _MAX_ROUNDING)
    if is_blend.sum() < max(3, len(solid) // 2):
        return None
    # A thin line can be a class too, if it is common and has a colour of its own.
    is_line = (distance > _MAX_NOISE / 2) & (values.pixels >= values.pixels[is_blend].max())
    return values.distinct[values.is_solid | is_line].tolist()


def snapping(coding: Coding, values: Values) -> Coding:
    """Lets a coding take the values that noise has added, and says so."""
    meanings = np.intersect1d(coding.table()[0], [*coding.values, *values.distinct])
    if len(meanings) == 2:
        coding = Coding(coding.values, None, tolerance=2**20)
        outcome = "Each pixel gets the nearer of the two classes"
    else:
        # The blend of two classes may be nearest to a third, so only small errors are undone.
        gaps = masks.distances(meanings, meanings)
        tolerance = math.floor(min(gaps[gaps > 0].min() / 4, _MAX_NOISE))
        coding = Coding(coding.values, coding.ignored, tolerance, others=masks.IGNORED)
        outcome = f"Pixels that are close to none of the {len(coding.values)} classes are ignored"
    page, count = values.richest()
    cause = "JPEG noise" if values.lossy_pages else "smoothed edges"
    log.warning(f"The masks have {cause}: {page} has {count:,} different values. {outcome}.")
    return coding


def smoothed_error(values: Values) -> UserError:
    page, count = values.richest()
    return UserError(
        f"{page} has {count:,} different values, as masks do that were smoothed or resized.",
        advice="Export them without that, or list the classes' colours in class_dict.csv, or "
        f"give --num_classes (at most {masks.IGNORED}).",
    )


def merging_objects(values: Values, num_classes: int | None) -> Coding | None:
    """Returns a coding of background and object, if each object has a value of its own.

    Raises:
        UserError: The values seem to number objects, and `num_classes` does not settle it.
    """
    page, count = values.richest()
    counted = values.pieces[values.pieces > 0]
    are_single_regions = len(counted) > 0 and (counted == 1).mean() >= 0.9
    object_counts = _counts_from_one(values)
    count_far = len(object_counts) >= 3 and max(object_counts) >= 5
    count_a_few = len(object_counts) >= 2 and max(object_counts) >= 3
    is_likely = count_far or (are_single_regions and len(values.distinct) > FEW_VALUES)
    is_possible = is_likely or (are_single_regions and (count_a_few or count > FEW_VALUES // 3))
    if num_classes == 2 and is_possible:
        background = int(values.distinct[values.pixels.argmax()]) if values.are_colours else 0
        first_object = int(values.distinct[values.distinct != background][0])
        return Coding([background, first_object], None, others=1)
    if num_classes or not is_possible:
        return None

    raise UserError(
        f"The masks' values seem to number objects (instances), and not classes: {page} has "
        f"{count:,}.",
        advice="Give --num_classes 2 to tell objects from background, or else the number of "
        "classes.",
    )


def _counts_from_one(values: Values) -> set[int]:
    """Every n, if each mask has 1 to n with no gap. Classes come in any combination."""
    counts = set()
    for mask_values in values.by_page.values():
        numbers = mask_values[mask_values > 0]
        if len(numbers) and numbers[-1] == masks.IGNORED:
            numbers = numbers[:-1]
        if len(numbers) and numbers[-1] != len(numbers):
            return set()
        counts.add(len(numbers))
    return counts - {0}


def _centres(values: Values, num_classes: int | None) -> list[int]:
    """The commonest colours that are not within the noise of a commoner one."""
    centres: list[int] = []
    is_left = values.is_solid & (values.pixels >= _MIN_JPEG_CLASS_FRACTION * values.pixels.sum())
    while is_left.any():
        centre = values.distinct[np.argmax(values.pixels * is_left)]
        centres.append(int(centre))
        is_left &= masks.distances(values.distinct, centre[None])[:, 0] > _MAX_NOISE
    if len(centres) != (num_classes or 2):
        message = (
            f"{values.lossy_pages[0]} is a JPEG, which blurs labels. Save masks as PNG, or list "
            "the classes' colours in class_dict.csv."
        )
        if 2 <= len(centres) <= FEW_VALUES:
            found = ", ".join(map(masks.show, centres))
            message += f" If they are just {found}, give --num_classes {len(centres)}."
        raise UserError(message)
    return sorted(centres)


def _distance_from_blends(values: np.ndarray, solid: np.ndarray) -> np.ndarray:
    """How far each value is from the nearest mixture of two solid ones, in RGB."""
    points = masks.channels(values).astype(float)
    nearest = np.full(len(values), np.inf)
    for start, end in itertools.combinations(masks.channels(solid), 2):
        line = (end - start).astype(float)
        if np.abs(line).max() >= _MIN_BLEND_SPAN:
            share = ((points - start) @ line / (line @ line)).clip(0, 1)
            mixtures = start + share[:, None] * line
            nearest = np.minimum(nearest, np.linalg.norm(points - mixtures, axis=1))
    return nearest
