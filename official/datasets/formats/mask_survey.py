"""Reads a segmentation data set once, to learn its classes, its pixel format and its brightness.

Every pair is read, so that a bad file shows at the start and not hours into the run.
"""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from official.arithmetic import ceil_div
from official.datasets import exif, folder_flags, sharing
from official.datasets.formats import (
    depths,
    label_maps,
    mask_classes,
    mask_values,
    masks,
    page_pairs,
    pages,
    pictures,
)
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.drawn_masks import DrawnMask
from official.datasets.formats.mask_classes import Classes
from official.datasets.formats.page_pairs import PagePair, PairedDataset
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
    brightest: float | None = None  # The largest value of any pixel, beyond 8 bits.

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
        if not np.isfinite(self.brightest or 0):
            raise ValueError("brightest must be finite")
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
    brightest: np.ndarray  # [], in the image's type.
    may_miss: bool  # Whether EXIF turns the image, and the mask would fit it unturned too.

    def as_arrays(self) -> sharing.Arrays:
        numbers = np.array([self.channels, self.may_miss])
        return [self.thumbnail, numbers, self.brightest, *self.mask.as_arrays()]

    @classmethod
    def from_arrays(cls, arrays: sharing.Arrays) -> "_PairSummary":
        thumbnail, (channels, may_miss), brightest, *mask = arrays
        summary = mask_values.Summary.from_arrays(mask)
        return cls(summary, thumbnail, int(channels), brightest, bool(may_miss))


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

    summaries = _summarize_pairs(all_pairs, brightness_pairs, dataset.classes.names, skip_bad_files)
    if not summaries:
        raise UserError(
            f"No image in {dataset.root} can be read with its mask.",
            advice="Drop --skip_bad_files to see why.",
        )

    classes = _find_classes(dataset.classes, summaries, num_classes, ignore_label)
    labels = _labels_of_values(classes, summaries, skip_bad_files)
    all_masks = [summary.mask.mask for summary in summaries.values()]
    _warn_of_ignored_pixels(classes.coding, all_masks)

    channels = max(summary.channels for summary in summaries.values())
    dtype, brightest = _common_depth(summaries)
    pictures.warn_of_turned([pair.image.path for pair, each in summaries.items() if each.may_miss])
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
        class_pixels=_class_pixels(labels, summaries, train_pairs, len(classes.names)),
        colours=_colours(classes.coding, all_masks),
        brightest=brightest,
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


def _find_classes(
    listed: ClassList,
    summaries: Mapping[PagePair, _PairSummary],
    num_classes: int | None,
    ignore_label: int | None,
) -> Classes:
    """The masks of the first list decide the values. Other lists only add to the names."""
    if all(isinstance(pair.mask, DrawnMask) for pair in summaries):
        mask_classes.check_count(len(listed.names))
        return Classes(masks.Coding(list(range(len(listed.names))), masks.IGNORED), listed.names)

    lists = dict.fromkeys(pair.classes for pair in summaries if pair.classes)
    listed = listed if listed in lists or not lists else next(iter(lists))
    others = [other for other in lists if not other.says_no_more_than(listed)]
    of_first = {
        pair.image if isinstance(pair.mask, DrawnMask) else pair.mask: summary.mask
        for pair, summary in summaries.items()
        if pair.classes not in others
    }
    classes = mask_classes.infer(
        of_first, listed, num_classes=num_classes, ignore_label=ignore_label
    )
    classes = label_maps.with_classes_of(others, classes)
    mask_classes.check_count(len(classes.names))
    return classes


def _labels_of_values(
    classes: Classes, summaries: Mapping[PagePair, _PairSummary], skip_bad_files: bool
) -> dict[PagePair, np.ndarray]:
    """The label of each distinct value of each mask. A value that is no class is an error."""
    lists = dict.fromkeys(pair.classes for pair in summaries)
    decoders = {listed: label_maps.decoder_for(listed, classes) for listed in lists}
    labels = {}
    for pair, summary in summaries.items():
        mask = summary.mask.mask
        if isinstance(pair.mask, DrawnMask):
            labels[pair] = mask.values
            continue
        try:
            labels[pair] = decoders[pair.classes].decode(mask, pair.mask)
        except UserError:
            if not skip_bad_files:
                raise
    return labels


def _class_pixels(
    labels: Mapping[PagePair, np.ndarray],
    summaries: Mapping[PagePair, _PairSummary],
    counted: Iterable[PagePair],
    num_classes: int,
) -> list[int]:
    totals = np.zeros(masks.IGNORED + 1, np.int64)
    for pair in filter(labels.__contains__, counted):
        np.add.at(totals, labels[pair], summaries[pair].mask.pixels)
    return totals[:num_classes].tolist()


def _colours(coding: masks.Coding, all_masks: Sequence[masks.Mask]) -> list[int] | None:
    """The colours that a viewer shows for the classes, if they tell the classes apart."""
    values, palette = np.array(coding.values), all_masks[0].palette
    if not masks.is_colour(values[0]):
        if palette is None or values.min() < 0 or values.max() >= len(palette):
            return None
        values = palette[values]
    if masks.are_grey(values) or len(set(values)) < len(values):
        return None
    return (values - masks.COLOUR).tolist()


def _common_depth(summaries: Mapping[PagePair, _PairSummary]) -> tuple[str, float | None]:
    """Returns the type that holds all images, and beyond 8 bits their brightest value."""
    dtype = np.result_type(*{summary.brightest.dtype for summary in summaries.values()}).name
    deep = [
        float(each.brightest) for each in summaries.values() if each.brightest.dtype != np.uint8
    ]
    brightest = max(deep, default=None)
    if not folder_flags.current().convert_images:
        for pair, summary in summaries.items():
            depths.check_unscaled(summary.brightest, pair.image, dtype, brightest)
    return dtype, brightest


def _warn_of_transparency(sample: Iterable[pages.Page]) -> None:
    if page := next(filter(pages.is_mostly_translucent, sample), None):
        log.warning(
            f"{page} is mostly translucent, and is read as it looks over white. If its alpha is a "
            "measured band, save the images as TIFF."
        )


def _summarize_pairs(
    pairs: Sequence[PagePair],
    brightness_pairs: set[PagePair],
    names: Sequence[str],
    skip_bad_files: bool,
) -> dict[PagePair, _PairSummary]:
    """The result is in the order of the pairs, without the skipped ones. `names` are to draw by."""

    def summarize_or_skip(pair: PagePair) -> sharing.Arrays:
        try:
            return _summarize_pair(pair, names, for_brightness=pair in brightness_pairs).as_arrays()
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


def _summarize_pair(pair: PagePair, names: Sequence[str], *, for_brightness: bool) -> _PairSummary:
    pixels, mask = page_pairs.read(pair, names)
    if for_brightness:
        longer_side = max(pixels.shape[:2])
        stride = max(longer_side // _THUMBNAIL_SIDE, 1)
        thumbnail = pixels[::stride, ::stride]
    else:
        thumbnail = pixels[:1, :1]
    summary = mask_values.summarize(mask, count_pieces=for_brightness)
    measured = pages.without_opaque_alpha(pixels)
    may_miss = _may_miss(pair, is_square=pixels.shape[0] == pixels.shape[1])
    # Without the copy, the slice would keep the whole image in memory.
    return _PairSummary(
        summary, thumbnail.copy(), measured.shape[-1], np.array(measured.max()), may_miss
    )


def _may_miss(pair: PagePair, is_square: bool) -> bool:
    if isinstance(pair.mask, DrawnMask):  # `pictures.measure` has looked at those.
        return False
    orientation = pictures.orientation_of(pair.image.path)
    if orientation == exif.UPRIGHT or orientation == pictures.orientation_of(pair.mask.path):
        return False
    return is_square or not exif.swaps_sides(orientation)


def _warn_of_ignored_pixels(coding: masks.Coding, all_masks: Iterable[masks.Mask]) -> None:
    if coding.ignored is None:
        return
    if any(coding.ignored in mask.values for mask in all_masks):
        log.warning(f"Pixels of value {masks.show(coding.ignored)} are ignored (--ignore_label).")
