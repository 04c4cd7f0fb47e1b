"""A source of segmentation examples, read from image files and their mask files.

With `mask_survey`, a task's own data takes three calls:

    dataset = paired_files.find(root)
    survey = mask_survey.survey(dataset)
    train = paired_files.PairedFiles(dataset.splits["train"], survey.as_facts(), root)
"""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import fetching, file_hashes, folder_flags, folders, hashing
from official.datasets.caching import ExampleCache
from official.datasets.entries import Entries, cached
from official.datasets.formats import depths, label_maps, masks, page_pairs, pages, pair_decoding
from official.datasets.formats.drawn_masks import DrawnMask
from official.datasets.formats.mask_classes import Classes
from official.datasets.formats.page_pairs import PagePair, PairedDataset
from official.datasets.formats.pages import Page
from official.datasets.formats.segmentation_folders import find
from official.datasets.source import Example, Source, digest, on_host

__all__ = ["PagePair", "PairedDataset", "PairedFiles", "find"]

# Decoding a whole image for one crop is costly, so each source keeps this much in memory.
_CACHE_BYTES = 256 * 2**20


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
                are needed. Masks are matched to "class_names" by their own class lists.
            root: The data set's folder. The fingerprint is of the paths below it.
        """
        self._pairs = [PagePair(*item) for item in items]
        self._root = root
        self._channels: int = facts["channels"]
        self._dtype: str = facts["dtype"]
        self._coding = masks.Coding.from_facts(facts["coding"])
        self._class_names: list[str] = facts.get("class_names", [])
        self._brightest: float | None = facts.get("brightest")
        self._converts = folder_flags.current().convert_images

        classes = Classes(self._coding, self._class_names)
        lists = dict.fromkeys(pair.classes for pair in self._pairs)
        self._decoders = {listed: label_maps.decoder_for(listed, classes) for listed in lists}
        for pair in self._pairs:
            if isinstance(pair.mask, DrawnMask):
                pair.mask.check_classes(self._class_names)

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

    @cached
    def manifest_entries(self) -> Entries:
        """An example's label is a hash of its masks."""
        paths = list(dict.fromkeys(page.path for pair in self._pairs for page in pair.pages()))
        hash_by_path = dict(zip(paths, file_hashes.of_files(paths).tolist(), strict=True))

        def hash_of(pages_of_files: Sequence[Page]) -> int:
            parts = [(hash_by_path[page.path], page.number) for page in pages_of_files]
            if any(file_hash == hashing.UNKNOWN for file_hash, _ in parts):
                return hashing.UNKNOWN
            return sum(file_hash + number for file_hash, number in parts) % 2**64

        def label_of(pair: PagePair) -> int:
            if isinstance(pair.mask, DrawnMask):
                return pair.mask.digest()
            decoder, of_masks = self._decoders[pair.classes], hash_of(pair.pages()[1:])
            if decoder.labels is None or of_masks == hashing.UNKNOWN:
                return of_masks
            return hashing.of_bytes(f"{of_masks} {decoder}".encode())

        hashes = np.array([hash_of([pair.image]) for pair in self._pairs], np.uint64)
        labels = np.array(list(map(label_of, self._pairs)), np.uint64)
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
        for pair in self._pairs:
            paths = [page.path for page in pair.pages()]
            has_usual_coding = self._decoders[pair.classes].labels is None
            is_usual = (
                len(paths) == 2 and has_usual_coding and pair_decoding.is_worth_trying(*paths)
            )
            rows.append(list(map(os.fsencode, paths)) if is_usual else [b"", b""])
        return on_host(rows, tf.string)

    def _decode(self, index: tf.Tensor) -> Example:
        dtype = tf.as_dtype(self._dtype)
        image_path, mask_path = tf.unstack(tf.gather(self._usual_paths, index), num=2)

        def with_tensorflow() -> pair_decoding.Decoded:
            try:
                contents = fetching.read_file(image_path), fetching.read_file(mask_path)
                decoded = pair_decoding.decode(*contents, self._channels, dtype, self._coding)
            except tf.errors.OpError:  # Only outside a graph. Python's readers name the file.
                self._read(index)
                raise
            if self._dtype != "uint16" or self._converts or not self._brightest:
                return decoded
            # Python decides on an image that is brighter than any that the model has met.
            is_in_range = tf.reduce_max(tf.cast(decoded.image, tf.float32)) <= self._brightest
            return decoded._replace(is_valid=decoded.is_valid & is_in_range)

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
        pixels, mask = page_pairs.read(pair, self._class_names)
        if not self._converts:
            depths.check_unscaled(
                pages.without_opaque_alpha(pixels), pair.image, self._dtype, self._brightest
            )
        pixels = pages.convert(pixels, channels=self._channels, dtype=self._dtype, page=pair.image)
        if isinstance(pair.mask, DrawnMask):
            return pixels, mask.values.astype(np.uint8)
        return pixels, self._decoders[pair.classes].decode(mask, pair.mask)
