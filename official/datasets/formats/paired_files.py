"""A source of segmentation examples, read from image files and their mask files.

With `mask_survey`, a task's own data takes three calls:

    dataset = paired_files.find(root)
    survey = mask_survey.survey(dataset)
    train = paired_files.PairedFiles(dataset.splits["train"], survey.as_facts(), root)
"""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets import file_hashes, folders, hashing, progress
from official.datasets.caching import ExampleCache
from official.datasets.entries import Entries
from official.datasets.formats import (
    class_list,
    mask_layouts,
    masks,
    pages,
    pair_decoding,
    searches,
)
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_pairs import Pair
from official.datasets.formats.pages import Page
from official.datasets.listing import Account, Listing
from official.datasets.source import Example, Source, digest, on_host
from official.errors import UserError

__all__ = ["PagePair", "PairedDataset", "PairedFiles", "find"]

log = logging.getLogger(__name__)

# Decoding a whole image for one crop is costly, so each source keeps this much in memory.
_CACHE_BYTES = 256 * 2**20
_MAX_FOLDERS_AS_KINDS = 5


class PagePair(NamedTuple):
    """Where one example is stored."""

    image: Page
    mask: Page
    more_masks: tuple[Page, ...] = ()  # Their objects are added to those of `mask`.

    def pages(self) -> tuple[Page, ...]:
        return (self.image, self.mask, *self.more_masks)


class PairedDataset(NamedTuple):
    """A segmentation data set whose images have not been decoded yet."""

    root: Path
    splits: dict[str, list[PagePair]]  # "train", "eval" or both.
    classes: ClassList
    account: Account | None = None
    eval_is_test: bool = False

    def kinds(self) -> np.ndarray:
        """Numbers the training examples by folder, if a few folders sort them by kind.

        Many folders are more likely patients or videos, which should each stay in one split.
        """
        parents = [os.path.dirname(pair.image.path) for pair in self.splits["train"]]
        _, numbers, sizes = np.unique(parents, return_inverse=True, return_counts=True)
        are_kinds = len(sizes) <= _MAX_FOLDERS_AS_KINDS and sizes.min() > 2
        return numbers if are_kinds else np.zeros_like(numbers)


def find(
    data_dir: Path,
    *,
    images_dir: str | None = None,
    masks_dir: str | None = None,
    class_list_file: str | None = None,
    skip_bad_files: bool = False,
) -> PairedDataset:
    """Lists a data set's examples. Each slice of a TIFF stack is one.

    Args:
        data_dir: The data set's folder.
        images_dir: The name of the images' folders in it, or the end of their path.
        masks_dir: Likewise. By default, both are recognised.
        class_list_file: The file that names the classes. By default, it is looked for.
        skip_bad_files: Whether a file that cannot be opened is listed, and not an error.
    """
    if (search := searches.chosen()) and not (images_dir or masks_dir):
        return search.paired_files(data_dir, skip_bad_files)
    if data_dir.is_file():
        raise UserError(
            f"{data_dir} is a file.", advice="Give --data_dir the folder that holds the data."
        )
    listing = Listing(data_dir)
    found = mask_layouts.find(listing, images_dir, masks_dir)
    if class_list_file:
        class_files = [folders.existing(class_list_file, "--class_list")]
        classes = class_list.read(class_files[0])
    else:
        class_files = class_list.files(listing)
        classes = class_list.find(listing)
    if not classes.names:
        classes = found.layout.classes or classes
    _warn_of_several_masks([pair for pairs in found.splits.values() for pair in pairs])

    used = {
        use: [[pair.image for pair in pairs], [path for pair in pairs for path in pair.masks]]
        for use, pairs in found.splits.items()
    }
    account = listing.account(found.layout.name, used, [*found.lists, *class_files])
    splits = {
        use: [
            page_pair
            for pair in progress.over(pairs, "Counting slices")
            for page_pair in _pair_pages(pair, skip_bad_files)
        ]
        for use, pairs in found.splits.items()
    }
    return PairedDataset(data_dir, splits, classes, account, found.eval_is_test)


def _warn_of_several_masks(pairs: Sequence[Pair]) -> None:
    if several := [pair for pair in pairs if len(pair.masks) > 1]:
        log.warning(
            f"{len(several):,} of the images, such as {several[0].image}, have several masks. "
            "The objects of all are used."
        )


def _pair_pages(files: Pair, skip_bad_files: bool) -> list[PagePair]:
    paths = (files.image, *files.masks)
    stacks = _list_what_can_be(paths) if skip_bad_files else list(map(pages.list_pages, paths))
    for path, stack in zip(paths, stacks, strict=True):
        if len(stack) != len(stacks[0]):
            raise UserError(
                f"{files.image} has {len(stacks[0])} pages, but {path} has {len(stack)}. If pages "
                'are channels, the file must say so, as tifffile does with the axes "CYX".'
            )
    return [PagePair(image, mask, tuple(more)) for image, mask, *more in zip(*stacks, strict=True)]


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


class PairedFiles(Source):
    """Whole images with their labels, each at its own size.

    An example has:
        "image": uint8, uint16 or float32 [height, width, channels], not normalized.
        "mask": uint8 [height, width], each pixel's class or `masks.IGNORED`.
    """

    def __init__(self, items: Sequence[PagePair], facts: Mapping[str, Any], root: Path) -> None:
        """Makes the source, without reading any file.

        Args:
            items: Each example's image and mask, as `find` lists them.
            facts: What `mask_survey.Survey.as_facts` returns. "channels", "dtype" and "coding"
                are used.
            root: The data set's folder. The fingerprint is of the paths below it.
        """
        self._pairs = [PagePair(*item) for item in items]
        self._root = root
        self._channels: int = facts["channels"]
        self._dtype: str = facts["dtype"]
        self._coding = masks.Coding.from_facts(facts["coding"])

    def __len__(self) -> int:
        return len(self._pairs)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        index = tf.cast(index, tf.int64)
        example = self._cache.get(index, lambda: self._decode(index))
        return {
            "image": tf.ensure_shape(example["image"], [None, None, self._channels]),
            "mask": tf.ensure_shape(example["mask"], [None, None]),
        }

    def fingerprint(self) -> str:
        names = [os.path.relpath(str(pair.image), self._root) for pair in self._pairs]
        return digest(folders.plain(name) for name in names)

    def manifest_entries(self) -> Entries:
        return self._manifest_entries

    @functools.cached_property
    def _manifest_entries(self) -> Entries:
        """An example's label is a hash of its masks."""
        paths = list(dict.fromkeys(page.path for pair in self._pairs for page in pair.pages()))
        hash_by_path = dict(zip(paths, file_hashes.of_files(paths).tolist(), strict=True))

        def hash_of(pages_of_files: Sequence[Page]) -> int:
            parts = [(hash_by_path[page.path], page.number) for page in pages_of_files]
            if any(file_hash == hashing.UNKNOWN for file_hash, _ in parts):
                return hashing.UNKNOWN
            return sum(file_hash + number for file_hash, number in parts) % 2**64

        hashes = np.array([hash_of([pair.image]) for pair in self._pairs], np.uint64)
        labels = np.array([hash_of(pair.pages()[1:]) for pair in self._pairs], np.uint64)
        names = (str(pair.image) for pair in self._pairs)
        return Entries.of("files", names, hashes, hashing.as_text(labels))

    def name(self, index: int) -> str:
        return str(self._pairs[index].image)

    # These two are made late, so that making a source runs no op.

    @functools.cached_property
    def _cache(self) -> ExampleCache:
        return ExampleCache({"image": tf.as_dtype(self._dtype), "mask": tf.uint8}, _CACHE_BYTES)

    @functools.cached_property
    def _usual_paths(self) -> tf.Tensor:
        """Strings [examples, (image, mask)]. They are empty for a pair that only Python reads."""
        rows = []
        for image, mask, more_masks in self._pairs:
            is_usual = not more_masks and pair_decoding.is_worth_trying(image.path, mask.path)
            rows.append([os.fsencode(page.path) if is_usual else b"" for page in (image, mask)])
        return on_host(rows, tf.string)

    def _decode(self, index: tf.Tensor) -> Example:
        dtype = tf.as_dtype(self._dtype)
        image_path, mask_path = tf.unstack(tf.gather(self._usual_paths, index), num=2)

        def with_tensorflow() -> pair_decoding.Decoded:
            try:
                contents = tf.io.read_file(image_path), tf.io.read_file(mask_path)
                return pair_decoding.decode(*contents, self._channels, dtype, self._coding)
            except tf.errors.OpError:  # Only outside a graph. Python's readers name the file.
                self._read(index)
                raise

        def with_python() -> list[tf.Tensor]:
            return tf.numpy_function(
                self._read, [index], [dtype, tf.uint8], stateful=False, name="portable"
            )

        decoded = tf.cond(
            image_path != b"", with_tensorflow, lambda: pair_decoding.nothing(self._channels, dtype)
        )
        image, mask = tf.cond(decoded.is_valid, lambda: [decoded.image, decoded.mask], with_python)
        return {"image": image, "mask": mask}

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pair = self._pairs[int(index)]
        pixels, mask = read_pair(pair)
        pixels = pages.convert(pixels, channels=self._channels, dtype=self._dtype, page=pair.image)
        labels = self._coding.decode(mask, pair.mask)
        return pixels, labels


def read_pair(pair: PagePair) -> tuple[np.ndarray, masks.Mask]:
    """Reads an image and its mask as they are stored, and checks that they have one size.

    Args:
        pair: The example to read.

    Returns:
        The pixels, as `pages.read` returns them, and the mask.
    """
    pixels = pages.read(pair.image)
    height, width = pixels.shape[:2]

    def read_mask(page: Page) -> masks.Mask:
        mask = masks.read(page)
        mask_height, mask_width = mask.values.shape
        if (height, width) != (mask_height, mask_width):
            raise UserError(
                f"{pair.image} is {width} x {height}, but its mask {page} is {mask_width} x "
                f"{mask_height}.",
                advice="Give them one size.",
            )
        return mask

    mask = read_mask(pair.mask)
    for page in pair.more_masks:
        mask = masks.merge(mask, read_mask(page), page)
    return pixels, mask
