"""A source of segmentation examples, read from image files and their mask files.

With `mask_survey`, a task's own data takes three calls:

    splits = paired_files.find(root)
    survey = mask_survey.survey(splits, root)
    train = paired_files.PairedFiles(splits["train"], survey.as_facts(), root)
"""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets import folders
from official.datasets.caching import ExampleCache
from official.datasets.formats import mask_pairs, masks, pages, pair_decoding
from official.datasets.formats.pages import Page
from official.datasets.source import Example, Source, digest, on_host
from official.errors import UserError

__all__ = ["PagePair", "PairedFiles", "find"]

# Decoding a whole image for one crop is costly, so each source keeps this much in memory.
_CACHE_BYTES = 256 * 2**20


class PagePair(NamedTuple):
    """Where one example is stored."""

    image: Page
    mask: Page


def find(data_dir: Path, *, skip_bad_files: bool = False) -> dict[str, list[PagePair]]:
    """Lists a data set's examples. Each page of a TIFF stack is one.

    Args:
        data_dir: A folder in one of the layouts that `mask_pairs` knows.
        skip_bad_files: Whether a file that cannot be opened is listed, and not an error.

    Returns:
        The examples under the keys "train", "eval" or both.
    """
    splits: dict[str, list[PagePair]] = {}
    for split, file_pairs in mask_pairs.find(data_dir).items():
        splits[split] = []
        for file_pair in file_pairs:
            splits[split] += _pair_pages(file_pair, skip_bad_files)
    return splits


def _pair_pages(files: mask_pairs.Pair, skip_bad_files: bool) -> list[PagePair]:
    try:
        image_pages = pages.list_pages(files.image)
        mask_pages = pages.list_pages(files.mask)
    except UserError:
        if not skip_bad_files:
            raise
        # The pair fails again when the run screens its examples, and is counted as skipped there.
        return [PagePair(Page(files.image), Page(files.mask))]
    if len(image_pages) != len(mask_pages):
        raise UserError(
            f"{files.image} has {len(image_pages)} pages, but {files.mask} has {len(mask_pages)}."
        )
    return [PagePair(image, mask) for image, mask in zip(image_pages, mask_pages, strict=True)]


class PairedFiles(Source):
    """Whole images with their labels, each at its own size.

    An example has:
        "image": uint8 or uint16 [height, width, channels], not normalized.
        "mask": uint8 [height, width], each pixel's class or `masks.IGNORED`.
    """

    def __init__(
        self, items: Sequence[tuple[Page, Page]], facts: Mapping[str, Any], root: Path
    ) -> None:
        """Makes the source, without reading any file.

        Args:
            items: Each example's image and mask, as `find` lists them.
            facts: What `mask_survey.Survey.as_facts` returns. "channels", "dtype" and "coding"
                are used.
            root: The data set's folder. The fingerprint is of the paths below it.
        """
        self._pairs = [PagePair(image, mask) for image, mask in items]
        self._root = root
        self._channels: int = facts["channels"]
        self._dtype: str = facts["dtype"]
        self._coding = masks.Coding(**facts["coding"])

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
        for image, mask in self._pairs:
            is_usual = pair_decoding.is_worth_trying(image.path, mask.path)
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
            return tf.numpy_function(self._read, [index], [dtype, tf.uint8], stateful=False)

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
        The pixels, as uint8 or uint16 [height, width, channels], and the mask.
    """
    pixels = pages.read(pair.image)
    mask = masks.read(pair.mask)
    height, width = pixels.shape[:2]
    mask_height, mask_width = mask.values.shape
    if (height, width) != (mask_height, mask_width):
        raise UserError(
            f"{pair.image} is {width} x {height}, but its mask {pair.mask} is "
            f"{mask_width} x {mask_height}. Give them one size."
        )
    return pixels, mask
