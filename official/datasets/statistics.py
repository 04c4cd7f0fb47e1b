"""Reads every example of a source, to count its classes and measure its images.

It goes by the fields that the examples have:

    "image"     Any numbers, as [height, width, channels].
    "label"     The example's class.
    "has_class" For each class, whether the example has it.
    "labels"    The class of each of its boxes.
    "mask"      The class of each of its pixels.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from official import files
from official.datasets import pipeline, progress
from official.datasets.source import Source

_UNIT_BY_FIELD = {"label": "examples", "labels": "boxes", "mask": "pixels"}


@dataclasses.dataclass
class Statistics:
    """What one split holds."""

    unit: str = "examples"  # What `counts` counts.
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    shapes: collections.Counter[tuple[int, ...]] = dataclasses.field(
        default_factory=collections.Counter
    )
    dtype: str = ""
    lowest: float = np.inf
    highest: float = -np.inf
    ids_by_content: dict[bytes, list[int]] = dataclasses.field(default_factory=dict)
    unreadable: list[int] = dataclasses.field(default_factory=list)

    def add(self, summary: dict[str, Any]) -> None:
        """Takes in what `_summarize` found in an example."""
        if "shape" in summary:
            self.shapes[tuple(summary["shape"].tolist())] += 1
            self.dtype = str(summary["range"].dtype)
            lowest, highest = summary["range"].tolist()
            self.lowest = min(self.lowest, lowest)
            self.highest = max(self.highest, highest)
            content = summary["shape"].tobytes() + summary["fingerprint"].tobytes()
            self.ids_by_content.setdefault(content, []).append(int(summary["id"]))
        for field, unit in _UNIT_BY_FIELD.items():
            if field in summary:
                self.unit = unit
                self.counts.update(dict(summary[field].tolist()))


def measure(source: Source, label: str) -> Statistics:
    """Reads the examples as they are before cropping. `label` is that of the progress bar."""
    found = Statistics()
    is_unreadable = np.ones(len(source), bool)
    for summary in progress.over(_summaries(source.as_read()), label, len(source)):
        is_unreadable[summary["id"]] = False
        found.add(summary)
    files.raise_if_a_read_has_failed()
    found.unreadable = np.flatnonzero(is_unreadable).tolist()
    return found


def duplicates(first: Statistics, second: Statistics) -> Iterator[tuple[int, int]]:
    """Yields each example of `second` whose pixels are in `first` too, behind its id there."""
    for content, ids in second.ids_by_content.items():
        if originals := first.ids_by_content.get(content):
            yield from ((originals[0], index) for index in ids)


def _summaries(source: Source) -> Iterable[dict[str, Any]]:
    @tf.autograph.experimental.do_not_convert
    def read(index: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"id": index, **_summarize(source.peek(index))}

    with tf.device("CPU:0"):
        dataset = pipeline.map_examples(tf.data.Dataset.range(len(source)), source, read)
        return dataset.ignore_errors().with_options(pipeline.options()).as_numpy_iterator()


def _summarize(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """A field of classes becomes [classes that occur, (class, count)]."""
    summary = {}
    image = example.get("image")
    if image is not None and image.shape.rank == 3:
        summary["shape"] = tf.shape(image)
        summary["range"] = tf.stack([tf.reduce_min(image), tf.reduce_max(image)])
        summary["fingerprint"] = tf.fingerprint(image[None])
    if "has_class" in example:
        example = {**example, "label": tf.where(tf.cast(example["has_class"], tf.bool))}
    for field in _UNIT_BY_FIELD.keys() & example.keys():
        if example[field].dtype.is_integer:
            labels = tf.cast(tf.reshape(example[field], [-1]), tf.int32)
            classes, _, counts = tf.unique_with_counts(labels)
            summary[field] = tf.stack([classes, counts], axis=1)
    return summary
