"""The examples of a segmentation data set, before any is decoded, and how to read one."""

import contextlib
import itertools
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.datasets import sharing
from official.datasets.formats import masks, pages, pictures
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.drawn_masks import DrawnMask
from official.datasets.formats.pages import Page
from official.datasets.listing import Account
from official.errors import UserError

_MAX_FOLDERS_AS_STRATA = 5


class PagePair(NamedTuple):
    """Where one example is stored."""

    image: Page
    mask: Page | DrawnMask
    more_masks: tuple[Page, ...] = ()  # Their objects are added to those of `mask`.
    classes: ClassList | None = None  # The file that says what the values of its masks mean.

    def pages(self) -> tuple[Page, ...]:
        if isinstance(self.mask, DrawnMask):
            return (self.image,)
        return (self.image, self.mask, *self.more_masks)


class PairedDataset(NamedTuple):
    """A segmentation data set whose images have not been decoded yet."""

    root: Path
    splits: dict[str, list[PagePair]]  # "train", "eval" or both.
    classes: ClassList  # If there are several lists, this is the one that numbers the classes.
    account: Account | None = None
    eval_is_test: bool = False
    folders_are_strata: bool = False  # Whether the format says so, however many there are.

    def kinds(self) -> np.ndarray:
        """Numbers the training examples by folder, if a few folders sort them by kind.

        Many folders are more likely patients or videos, which should each stay in one split.
        """
        parents = [os.path.dirname(pair.image.path) for pair in self.splits["train"]]
        _, numbers, sizes = np.unique(parents, return_inverse=True, return_counts=True)
        are_few = len(sizes) <= _MAX_FOLDERS_AS_STRATA and sizes.min() > 2
        return numbers if are_few or self.folders_are_strata else np.zeros_like(numbers)


def possible_stacks(paths: Sequence[str]) -> set[str]:
    """The TIFFs, and the files that cannot be read. The workers share the looking."""

    def may_be_one(path: str) -> list[bool]:
        try:
            return [pages.is_tiff(path)]
        except UserError:
            return [True]

    return set(itertools.compress(paths, sharing.map_headers(may_be_one, paths).ravel()))


def of_files(
    image: str,
    mask_paths: Sequence[str],
    classes: ClassList | None,
    skip_bad_files: bool,
    may_be_stacks: Container[str] | None = None,
) -> list[PagePair]:
    """Each slice of a TIFF stack is an example. An image without masks is all background.

    `may_be_stacks` is what `possible_stacks` has returned, if it has been asked.
    """
    if not mask_paths:
        return [PagePair(Page(image), DrawnMask(image))]
    paths = (image, *mask_paths)
    if may_be_stacks is not None and not any(path in may_be_stacks for path in paths):
        first, mask, *more = map(Page, paths)
        return [PagePair(first, mask, tuple(more), classes)]
    stacks = _list_what_can_be(paths) if skip_bad_files else list(map(pages.list_pages, paths))
    for path, stack in zip(paths, stacks, strict=True):
        if len(stack) != len(stacks[0]):
            raise UserError(
                f"{image} has {len(stacks[0])} pages, but {path} has {len(stack)}. If pages "
                'are channels, the file must say so, as tifffile does with the axes "CYX".'
            )
    slices = zip(*stacks, strict=True)
    return [PagePair(page, mask, tuple(more), classes) for page, mask, *more in slices]


def read(pair: PagePair, class_names: Sequence[str]) -> tuple[np.ndarray, masks.Mask]:
    """Reads an image and its mask as they are stored, and checks that they have one size.

    Args:
        pair: The example to read.
        class_names: A mask that is drawn gets their indices as its values.

    Returns:
        The pixels, as `pages.read` returns them, and the mask.
    """
    pixels = pages.read(pair.image)
    height, width = pixels.shape[:2]
    if isinstance(pair.mask, DrawnMask):
        return pixels, masks.Mask(pair.mask.draw(height, width, class_names).astype(np.int32))

    def read_mask(page: Page) -> masks.Mask:
        mask = masks.read(page)
        mask_height, mask_width = mask.values.shape
        if (height, width) != (mask_height, mask_width):
            is_turned = (height, width) == (mask_width, mask_height)
            raise UserError(
                f"{pair.image} is {width} x {height}, but its mask {page} is {mask_width} x "
                f"{mask_height}.",
                pictures.advice_on_turning(pair.image.path) if is_turned else "Give them one size.",
            )
        return mask

    mask = read_mask(pair.mask)
    for page in pair.more_masks:
        mask = masks.merge(mask, read_mask(page), page)
    return pixels, mask


def _list_what_can_be(paths: Sequence[str]) -> list[list[Page]]:
    """A bad file gets as many pages as its partner, each of which the run later skips."""
    listed = {}
    for path in paths:
        with contextlib.suppress(UserError):
            listed[path] = pages.list_pages(path)
    count = max(map(len, listed.values()), default=1)
    for path, stack in list(listed.items()):
        if len(stack) < count:
            try:
                pages.read(stack[-1])
            except UserError:
                del listed[path]
    return [listed.get(path) or [Page(path, number) for number in range(count)] for path in paths]
