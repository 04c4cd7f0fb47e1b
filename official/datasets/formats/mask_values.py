"""Gathers what the masks of a data set hold: which values, how often, and in what shapes."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy

from official.datasets.formats import masks
from official.datasets.formats.masks import Mask
from official.datasets.formats.pages import Page

log = logging.getLogger(__name__)

_MAX_VALUES_KEPT = 2048  # Of one mask. Only noise has more, and then the commonest are kept.
_SOLID_SIDE = 3  # A value that fills such a square is not just the blend along an edge.
_MIN_SOLID_FRACTION = 0.2  # Of the masks that have the value. A blend may fill a square by chance.


class Summary(NamedTuple):
    """What is kept of one mask. Each array has an entry for each of its distinct values."""

    mask: Mask  # Only the distinct values.
    pixels: np.ndarray
    is_solid: np.ndarray
    pieces: np.ndarray  # How many separate regions have the value, or 0 if they were not counted.

    def as_arrays(self) -> list[np.ndarray]:
        mask = self.mask
        palette = [] if mask.palette is None else [mask.palette]
        return [np.array([mask.values, *self[1:]], np.int32), np.array(mask.is_lossy), *palette]

    @classmethod
    def from_arrays(cls, arrays: list[np.ndarray]) -> "Summary":
        (values, pixels, is_solid, pieces), is_lossy, *palette = arrays
        mask = Mask(values, palette[0] if palette else None, bool(is_lossy))
        return cls(mask, pixels, is_solid > 0, pieces)


def summarize(mask: Mask, *, count_pieces: bool) -> Summary:
    values, pixels = _count(mask.values.ravel())
    kept = np.sort(np.argsort(-pixels, kind="stable")[:_MAX_VALUES_KEPT])
    values, pixels = values[kept], pixels[kept]
    solid_values, _ = _count(masks.inside_squares(mask.values, _SOLID_SIDE))
    is_solid = np.isin(values, solid_values)
    pieces = np.zeros_like(pixels)
    if count_pieces and is_solid.mean() > 0.5:  # Scattered values would take long.
        pieces = _count_pieces(mask.values, values)
    return Summary(dataclasses.replace(mask, values=values), pixels, is_solid, pieces)


class Values:
    """The values of all masks. `pixels` and `is_solid` have an entry for each of `distinct`.

    Args:
        summaries: Every mask of the data set.
        by_colour: Takes what a viewer shows, and not the stored indices. If that is all grey, the
            values are the greys.
    """

    def __init__(self, summaries: Mapping[Page, Summary], *, by_colour: bool) -> None:
        self.by_page = {
            page: summary.mask.colours() if by_colour else summary.mask.values
            for page, summary in summaries.items()
        }
        self.are_shown_greys = by_colour and masks.are_grey(self._joined())
        if self.are_shown_greys:
            self.by_page = {page: colours & 255 for page, colours in self.by_page.items()}
        self.distinct, value_of_entry = np.unique(self._joined(), return_inverse=True)

        def total(field: str) -> np.ndarray:
            entries = np.concatenate([getattr(summary, field) for summary in summaries.values()])
            return np.bincount(value_of_entry, entries)

        self.pixels = total("pixels")
        self.is_solid = total("is_solid") >= _MIN_SOLID_FRACTION * np.bincount(value_of_entry)
        # Objects may cut the background to pieces, so it does not count.
        self.pieces = np.concatenate([s.pieces[s.mask.values != 0] for s in summaries.values()])
        self.lossy_pages = [page for page, summary in summaries.items() if summary.mask.is_lossy]
        # Of a palette, only an index that shows as its own grey may be a shade.
        self.are_indices = not by_colour and not all(
            summary.mask.palette is None
            or (summary.mask.colours() == masks.pack_grey(summary.mask.values)).all()
            for summary in summaries.values()
        )

    @property
    def are_colours(self) -> bool:
        return masks.is_colour(self.distinct[-1])

    def richest(self) -> tuple[Page, int]:
        """The mask with the most distinct values, and their number."""
        page = max(self.by_page, key=lambda page: len(self.by_page[page]))
        return page, len(self.by_page[page])

    def _joined(self) -> np.ndarray:
        return np.concatenate(list(self.by_page.values()))


def gather(summaries: Mapping[Page, Summary]) -> Values:
    """Goes by the stored indices where they mean the same in every file, and else by colour."""
    stored = Values(summaries, by_colour=False)
    paletted = {page: s.mask for page, s in summaries.items() if s.mask.palette is not None}
    if not (paletted or stored.are_colours):
        return stored
    shown = Values(summaries, by_colour=True)
    if stored.are_colours:
        return shown

    entries = [np.stack([mask.values, mask.colours()], axis=1) for mask in paletted.values()]
    indices, colours = np.unique(np.concatenate(entries), axis=0).T
    palettes_agree = len(set(indices)) == len(indices)
    if any(len(set(mask.colours())) < len(mask.values) for mask in paletted.values()):
        if not palettes_agree:
            log.warning("The masks' palettes differ, and repeat colours. The indices are used.")
        return stored
    # A program that makes its own palette may put white before black.
    greys_are_shuffled = shown.are_shown_greys and (np.diff(colours) < 0).any()
    if palettes_agree and greys_are_shuffled:
        log.warning("The masks' palette is not from dark to light. The classes go by its shades.")
    colours_agree_better = len(shown.distinct) < len(stored.distinct)
    return stored if palettes_agree and not (greys_are_shuffled or colours_agree_better) else shown


def _count(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with counts. Masks have long runs, so only the start of each is sorted."""
    is_start = np.ones(len(vector), bool)
    is_start[1:] = vector[1:] != vector[:-1]
    starts = np.flatnonzero(is_start)
    values, value_of_run = np.unique(vector[starts], return_inverse=True)
    run_lengths = np.diff(starts, append=len(vector))
    return values, np.bincount(value_of_run, run_lengths).astype(np.int64)


def _count_pieces(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    ranks = np.searchsorted(values, mask).clip(max=len(values) - 1) + 1
    boxes = scipy.ndimage.find_objects(ranks)
    with_diagonals = np.ones([3, 3])
    pieces = [
        scipy.ndimage.label(mask[box] == value, with_diagonals)[1]
        for value, box in zip(values, boxes, strict=True)
    ]
    return np.array(pieces)
