"""Notices boxes that cannot be what their format says, and would train on the wrong pixels."""

import logging

import numpy as np

from official.datasets.formats.objects import Annotations
from official.errors import UserError

log = logging.getLogger(__name__)

_LEAST_BOXES = 4  # Fewer say too little about a file.
_ROUNDING = 2  # Pixels by which a box may pass the edge.
_USUAL_PAST_THE_EDGE = 0.05  # Some data sets draw the hidden parts of objects too.
_AREA_TOLERANCE = 0.02


@np.errstate(over="ignore", invalid="ignore")  # A box may be as large as any float.
def check(annotations: Annotations, clip_boxes: bool) -> None:
    """Raises a `UserError` if the boxes are likely something else than the format says.

    Args:
        annotations: A split whose images are measured, and whose boxes are not yet clipped.
        clip_boxes: Whether any number of them may pass their image's edge.
    """
    rows = np.fromiter(
        (
            (*thing.box, thing.area or np.nan, *picture.size)
            for picture in annotations.pictures
            if picture.size
            for thing in picture.things
        ),
        dtype=(np.float64, 7),
    )
    x, y, width, height, area, image_height, image_width = rows.T
    origin = annotations.origin
    if len(rows) and np.all((width <= 1) & (height <= 1) & (x <= 1) & (y <= 1)):
        raise UserError(
            f"All boxes in {origin} are smaller than a pixel, so they seem to be fractions of the "
            "image.",
            advice="Multiply them by its width and height.",
        )
    if len(rows) < _LEAST_BOXES:
        return

    right, bottom = x + width - image_width, y + height - image_height
    past_the_edge = np.mean(np.max([-x, -y, right, bottom], axis=0) > _ROUNDING)
    fit_as_corners = np.all(
        (x <= width) & (width <= image_width + _ROUNDING)
        & (y <= height) & (height <= image_height + _ROUNDING)
    )  # fmt: skip
    area_of_corners = (width - x) * (height - y)
    have_that_area = np.mean(
        _is_near(area, area_of_corners) & ~_is_near(area, width * height) & (area_of_corners > 0)
    )
    if have_that_area > 0.5 or (fit_as_corners and past_the_edge > 0.5):
        sign = "by their areas" if have_that_area > 0.5 else "as most would pass the image's edge"
        raise UserError(
            f"The boxes in {origin} seem to be [left, top, right, bottom], {sign}.",
            advice="Make them [left, top, width, height].",
        )
    if past_the_edge > _USUAL_PAST_THE_EDGE and not clip_boxes:
        raise UserError(
            f"{past_the_edge:.0%} of the boxes in {origin} pass their image's edge. If they are "
            "corners or centres, or the images were resized, they are wrong.",
            advice="If they are right, give --clip_boxes. --mode inspect then draws them.",
        )
    too_large = np.mean(area > (width + _ROUNDING) * (height + _ROUNDING) * (1 + _AREA_TOLERANCE))
    if too_large > 0.5:
        log.warning(
            f"{too_large:.0%} of the objects in {origin} have a larger area than their box. One "
            "of the two is wrong. --mode inspect draws the boxes."
        )


def _is_near(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(actual - expected) <= _AREA_TOLERANCE * np.abs(expected)
