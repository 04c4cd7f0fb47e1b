"""Reads a segmentation data set once, to learn its classes, its pixel format and its brightness.

Every pair is read, so that a bad file shows at the start and not hours into the run.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from official.arithmetic import ceil_div
from official.datasets import sharing
from official.datasets.formats import mask_classes, mask_values, masks, pages, paired_files
from official.datasets.formats.paired_files import PagePair, PairedDataset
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
    dtype: str  # "uint8", "uint16" or "float32"
    mean: list[float]  # [channels]
    std: list[float]  # [channels]
    class_pixels: list[int] | None = None  # Of each class, in the training masks.
    colours: list[int] | None = None  # 0xRRGGBB for each class, if the masks show colours.
    pixel_rule: pages.PixelRule | None = None  # By default "slices".

    def __post_init__(self) -> None:
        if self.dtype not in ("uint8", "uint16", "float32"):
            raise ValueError("dtype must be uint8, uint16 or float32")
        if not 0 < self.channels == len(self.mean) == len(self.std):
            raise ValueError("mean and std must have an item for each of the channels")
        if not (self.class_names and self.coding.values):
            raise ValueError("class_names and coding.values must not be empty")
        if len(self.coding.values) > masks.IGNORED + 1:
            raise ValueError("coding.values has more classes than a mask can")
        if max(map(abs, [*self.coding.values, self.coding.ignored or 0])) >= 2**63:
            raise ValueError("coding.values and coding.ignored must fit 64 bits")
        if not masks.UNKNOWN <= self.coding.others <= masks.IGNORED:
            raise ValueError("coding.others must be a label")
        for name, limit in (("class_pixels", 2**63), ("colours", masks.COLOUR)):
            values = getattr(self, name)
            if values and len(values) != len(self.class_names):
                raise ValueError(f"{name} must have an item for each class")
            if not all(0 <= value < limit for value in values or ()):
                raise ValueError(f"{name} must be from 0 to below {limit}")

    def as_facts(self) -> dict[str, Any]:
        """Returns the fields as JSON, in which "coding" holds the arguments of `masks.Coding`."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        return known | {"coding": self.coding.as_facts()}


class _PairSummary(NamedTuple):
    """What the survey keeps of a pair, so that a large data set fits in memory."""

    mask: mask_values.Summary
    thumbnail: np.ndarray  # Only one pixel, for its format, unless brightness is measured on it.
    channels: int  # Without an alpha channel that hides nothing.

    def as_arrays(self) -> sharing.Arrays:
        return [self.thumbnail, np.array(self.channels), *self.mask.as_arrays()]

    @classmethod
    def from_arrays(cls, arrays: sharing.Arrays) -> "_PairSummary":
        thumbnail, channels, *mask = arrays
        return cls(mask_values.Summary.from_arrays(mask), thumbnail, int(channels))


def survey(
    dataset: PairedDataset,
    *,
    num_classes: int | None = None,
    ignore_label: int | None = None,
    skip_bad_files: bool = False,
) -> Survey:
    """Reads and checks every pair of a data set.

    Args:
        dataset: What `paired_files.find` returns.
        num_classes: See `mask_classes.infer`.
        ignore_label: See `mask_classes.infer`.
        skip_bad_files: Whether a bad pair is left out of the survey, and not an error.

    Returns:
        The classes, the most channels and bits that any image has, and the brightness of the
        training images.
    """
    splits = dataset.splits
    all_pairs = [*splits.get("train", []), *splits.get("eval", [])]
    train_pairs = splits.get("train", all_pairs)
    stride = max(ceil_div(len(all_pairs), BRIGHTNESS_IMAGES), 1)
    brightness_pairs = set(train_pairs[::stride])

    summaries = _summarize_pairs(all_pairs, brightness_pairs, skip_bad_files)
    if not summaries:
        raise UserError(
            f"No image in {dataset.root} can be read with its mask.",
            advice="Drop --skip_bad_files to see why.",
        )

    mask_by_page = {pair.mask: summary.mask for pair, summary in summaries.items()}
    classes = mask_classes.infer(
        mask_by_page, dataset.classes, num_classes=num_classes, ignore_label=ignore_label
    )
    if not skip_bad_files:
        for page, summary in mask_by_page.items():
            classes.coding.decode(summary.mask, page)  # This raises for a value that is no class.
    _warn_of_ignored_pixels(classes.coding, (summary.mask for summary in mask_by_page.values()))

    channels = max(summary.channels for summary in summaries.values())
    dtype = _common_dtype(summaries)
    _warn_of_transparency(pair.image for pair in train_pairs[::stride] if pair in summaries)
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
        class_pixels=_class_pixels(classes.coding, mask_by_page, [p.mask for p in train_pairs]),
        colours=_colours(classes.coding, [summary.mask for summary in mask_by_page.values()]),
    )


def measure_brightness(images: Iterable[np.ndarray]) -> Brightness:
    """Measures each channel over the pixels of all images together.

    Args:
        images: Arrays [height, width, channels], whose heights and widths may differ.

    Returns:
        The means and the standard deviations, rounded to two decimals if the pixels are integers.
    """
    pixels = np.concatenate([image.reshape(-1, image.shape[-1]) for image in images])
    mean = pixels.mean(axis=0, dtype=np.float64)
    std = pixels.std(axis=0, dtype=np.float64)
    if pixels.dtype.kind == "f":  # Floats may be on any scale.
        std = np.where(std > 0, std, 1)
        return Brightness(mean.astype(np.float32).tolist(), std.astype(np.float32).tolist())
    return Brightness(mean.round(2).tolist(), np.maximum(std, _MIN_STD).round(2).tolist())


def _class_pixels(
    coding: masks.Coding,
    summaries: Mapping[pages.Page, mask_values.Summary],
    counted: Iterable[pages.Page],
) -> list[int]:
    totals = np.zeros(masks.IGNORED + 1, np.int64)
    for page in filter(summaries.__contains__, counted):
        with contextlib.suppress(UserError):  # Only --skip_bad_files gets here with such a mask.
            np.add.at(totals, coding.decode(summaries[page].mask, page), summaries[page].pixels)
    return totals[: len(coding.values)].tolist()


def _colours(coding: masks.Coding, all_masks: Sequence[masks.Mask]) -> list[int] | None:
    """The colours that a viewer shows for the classes, if they tell the classes apart."""
    values, palette = np.array(coding.values), all_masks[0].palette
    if not masks.is_colour(values[0]):
        if palette is None or values.min() < 0 or values.max() >= len(palette):
            return None
        values = palette[values]
    are_grey = not np.ptp(masks.channels(values), axis=-1).any()
    if are_grey or len(set(values)) < len(values):
        return None
    return (values - masks.COLOUR).tolist()


def _common_dtype(summaries: Mapping[PagePair, _PairSummary]) -> str:
    page_by_dtype = {
        summary.thumbnail.dtype.name: pair.image for pair, summary in summaries.items()
    }
    dtype = np.result_type(*page_by_dtype).name
    if "uint8" in page_by_dtype and dtype != "uint8":
        outcome = "stretched to 16 bits" if dtype == "uint16" else "left at 0 to 255"
        log.warning(
            f"{page_by_dtype['uint8']} has 8 bits, but {page_by_dtype[dtype]} has more. The 8-bit "
            f"images are {outcome}, which may be another scale, so save all alike."
        )
    return dtype


def _warn_of_transparency(images: Iterable[pages.Page]) -> None:
    if page := next(filter(pages.is_mostly_translucent, images), None):
        log.warning(
            f"{page} is mostly translucent, and is read as it looks over white. If its alpha is a "
            "measured band, save the images as TIFF."
        )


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
        return sharing.identify_files(page.path for pair in pairs for page in pair.pages())

    summaries = sharing.map_files(summarize_or_skip, pairs, identify)
    return {
        pair: _PairSummary.from_arrays(arrays)
        for pair, arrays in zip(pairs, summaries, strict=True)
        if arrays
    }


def _summarize_pair(pair: PagePair, *, for_brightness: bool) -> _PairSummary:
    pixels, mask = paired_files.read_pair(pair)
    if for_brightness:
        longer_side = max(pixels.shape[:2])
        stride = max(longer_side // _THUMBNAIL_SIDE, 1)
        thumbnail = pixels[::stride, ::stride]
    else:
        thumbnail = pixels[:1, :1]
    summary = mask_values.summarize(mask, count_pieces=for_brightness)
    channels = pages.without_opaque_alpha(pixels).shape[-1]
    # Without the copy, the slice would keep the whole image in memory.
    return _PairSummary(summary, thumbnail.copy(), channels)


def _warn_of_ignored_pixels(coding: masks.Coding, all_masks: Iterable[masks.Mask]) -> None:
    if coding.ignored is None:
        return
    if any(coding.ignored in mask.values for mask in all_masks):
        log.warning(f"Pixels of value {masks.show(coding.ignored)} are ignored (--ignore_label).")
