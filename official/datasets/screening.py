"""Finds the examples of a source that cannot be read."""

import math
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from official import files
from official.datasets import pipeline
from official.datasets.source import Source


def unreadable(
    source: Source, part: int, parts: int, tick: Callable[[], None], seconds: float = math.inf
) -> list[int]:
    """Reads every `parts`-th example from `part` on, and returns the ids of those that fail.

    It gives up on the rest after `seconds`.
    """

    @tf.autograph.experimental.do_not_convert
    def load(index: tf.Tensor) -> tuple[tf.Tensor, object]:
        return index, source.peek(index)

    failed = np.zeros(len(source), bool)
    failed[part::parts] = True
    with tf.device("CPU:0"):
        loaded = pipeline.map_examples(
            tf.data.Dataset.range(part, len(source), parts), source, load
        )
        deadline = time.monotonic() + seconds
        for index, _ in loaded.ignore_errors().with_options(pipeline.options()):
            failed[int(index)] = False
            tick()
            if time.monotonic() > deadline:
                failed[int(index) :] = False
                break
    files.raise_if_a_read_has_failed()
    return [int(index) for index in np.flatnonzero(failed)]
