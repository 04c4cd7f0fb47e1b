"""Reads a segmentation data set once, to learn its classes, its pixel format and its brightness.

Every pair is read, so that a bad file shows at the start and not hours into the run.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from official.arithmetic import ceil_div
from official.datasets import sharing
from official.datasets.formats import mask_classes, masks, pages, paired_files
from official.datasets.formats.paired_files import PagePair
from official.datasets.source import digest
from official.errors import UserError

__all__ = ["BRIGHTNESS_IMAGES", "Brightness", "Survey", "measure_brightness", "survey"]

log = logging.getLogger(__name__)

BRIGHTNESS_IMAGES = 32  # Brightness is measured on at most this many images.
_THUMBNAIL_SIDE = 256  # Those are thinned out, to between one and two times this side.
_MIN_STD = 0.01  # Models divide by the deviation, which is zero in a constant channel.


class Brightness(NamedTuple):
    """The mean and the standard deviation of each channel, in stored pixel values."""

    mean: list[float]
    std: list[float]


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a model must know of its data. Runs store these fields by name, as their facts."""

    class_names: list[str]
    coding: masks.Coding
    channels: int
    dtype: str  # "uint8" or "uint16"
    mean: list[float]  # [channels]
    std: list[float]  # [channels]

    def as_facts(self) -> dict[str, Any]:
        """Returns the fields as JSON, in which "coding" is {"values": [...], "ignored": ...}."""
        return dataclasses.asdict(self)


class _PairSummary(NamedTuple):
    """What the survey keeps of a pair, so that a large data set fits in memory."""

    mask: masks.Mask  # Only its distinct values.
    thumbnail: np.ndarray  # Only one pixel, for its format, unless brightness is measured on it.

    def as_arrays(self) -> sharing.Arrays:
        palette = [] if self.mask.palette is None else [self.mask.palette]
        return [self.thumbnail, self.mask.values, *palette]

    @classmethod
    def from_arrays(cls, arrays: sharing.Arrays) -> "_PairSummary":
        thumbnail, *values_and_palette = arrays
        return cls(masks.Mask(*values_and_palette), thumbnail)


def survey(
    splits: Mapping[str, Sequence[PagePair]],
    data_dir: Path,
    *,
    num_classes: int | None = None,
    ignore_label: int | None = None,
    skip_bad_files: bool = False,
) -> Survey:
    """Reads and checks every pair of a data set.

    Args:
        splits: The pairs under "train", "eval" or both, as `paired_files.find` lists them.
        data_dir: The data set's folder, which may hold a class list.
        num_classes: See `mask_classes.infer`.
        ignore_label: See `mask_classes.infer`.
        skip_bad_files: Whether a bad pair is left out of the survey, and not an error.

    Returns:
        The classes, the most channels and bits that any image has, and the brightness of the
        training images.
    """
    all_pairs = [*splits.get("train", []), *splits.get("eval", [])]
    train_pairs = splits.get("train", all_pairs)
    stride = max(ceil_div(len(all_pairs), BRIGHTNESS_IMAGES), 1)
    brightness_pairs = set(train_pairs[::stride])

    summaries = _summarize_pairs(all_pairs, brightness_pairs, skip_bad_files)
    if not summaries:
        raise UserError(
            f"No image in {data_dir} can be read with its mask. Drop --skip_bad_files to see why."
        )

    mask_by_page = {pair.mask: summary.mask for pair, summary in summaries.items()}
    classes = mask_classes.infer(
        mask_by_page, data_dir, num_classes=num_classes, ignore_label=ignore_label
    )
    if not skip_bad_files:
        for page, mask in mask_by_page.items():
            classes.coding.decode(mask, page)  # This raises for a value that is no class.
    _warn_of_ignored_pixels(classes.coding, mask_by_page.values())

    channels = max(summary.thumbnail.shape[-1] for summary in summaries.values())
    has_16_bits = any(summary.thumbnail.dtype == np.uint16 for summary in summaries.values())
    dtype = "uint16" if has_16_bits else "uint8"
    # All thumbnails are converted, since that raises for an image whose channels do not fit.
    thumbnails = {
        pair: pages.convert(summary.thumbnail, channels=channels, dtype=dtype, page=pair.image)
        for pair, summary in summaries.items()
    }

    measured = [thumbnail for pair, thumbnail in thumbnails.items() if pair in brightness_pairs]
    if not measured:  # All of those pairs were skipped, which leaves one pixel of each other pair.
        measured = list(thumbnails.values())
    brightness = measure_brightness(measured)

    return Survey(
        class_names=classes.names,
        coding=classes.coding,
        channels=channels,
        dtype=dtype,
        mean=brightness.mean,
        std=brightness.std,
    )


def measure_brightness(images: Iterable[np.ndarray]) -> Brightness:
    """Measures each channel over the pixels of all images together.

    Args:
        images: Arrays [height, width, channels], whose heights and widths may differ.

    Returns:
        The means and the standard deviations, rounded to two decimals.
    """
    pixels = np.concatenate([image.reshape(-1, image.shape[-1]) for image in images])
    mean = pixels.mean(axis=0)
    std = np.maximum(pixels.std(axis=0), _MIN_STD)
    return Brightness(mean=mean.round(2).tolist(), std=std.round(2).tolist())


def _summarize_pairs(
    pairs: Sequence[PagePair], brightness_pairs: set[PagePair], skip_bad_files: bool
) -> dict[PagePair, _PairSummary]:
    """The result is in the order of the pairs, without the skipped ones."""

    def summarize_or_skip(pair: PagePair) -> sharing.Arrays:
        try:
            return _summarize_pair(pair, for_brightness=pair in brightness_pairs).as_arrays()
        except UserError:
            if skip_bad_files:
                return []
            raise

    def identify() -> str:
        return digest(_name_and_size(page.path) for pair in pairs for page in pair)

    summaries = sharing.map_files(summarize_or_skip, pairs, identify)
    return {
        pair: _PairSummary.from_arrays(arrays)
        for pair, arrays in zip(pairs, summaries, strict=True)
        if arrays
    }


def _name_and_size(path: str) -> str:
    with contextlib.suppress(OSError):  # Reading the file names the fault.
        return f"{os.path.basename(path)} {os.path.getsize(path)}"
    return ""


def _summarize_pair(pair: PagePair, *, for_brightness: bool) -> _PairSummary:
    pixels, mask = paired_files.read_pair(pair)
    if for_brightness:
        longer_side = max(pixels.shape[:2])
        stride = max(longer_side // _THUMBNAIL_SIDE, 1)
        thumbnail = pixels[::stride, ::stride]
    else:
        thumbnail = pixels[:1, :1]
    distinct_values = masks.Mask(np.unique(mask.values), mask.palette)
    # Without the copy, the slice would keep the whole image in memory.
    return _PairSummary(distinct_values, thumbnail.copy())


def _warn_of_ignored_pixels(coding: masks.Coding, all_masks: Iterable[masks.Mask]) -> None:
    if coding.ignored is None:
        return
    if any(coding.ignored in mask.values for mask in all_masks):
        log.warning(f"Pixels of value {masks.show(coding.ignored)} are ignored (--ignore_label).")
