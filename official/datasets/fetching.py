"""Reads files inside `tf.data`. TensorFlow's own op reads those on disk, and `files` any others.

From a bucket, one stage fetches the files of many examples at once, and hands them to the stage
that decodes. So waiting takes many threads, decoding one for each core, and Python little time.
"""

import contextvars
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official import files
from official.datasets.source import Source
from official.errors import FIX_OR_REMOVE, UserError

_EXAMPLES_A_FETCH = 32
_WHOLE = -1  # In place of the bounds of a span.


class _Fetched(NamedTuple):
    """The file of one example, or of several."""

    path: tf.Tensor  # string []
    bounds: tf.Tensor  # int64 [2]
    content: tf.Tensor  # string []. It is empty if the fetch has failed.


_fetched = contextvars.ContextVar[_Fetched | None]("fetched", default=None)  # While tracing.


def read_file(path: tf.Tensor) -> tf.Tensor:
    """From a path, a string [], to the file's bytes."""
    if not files.reads_to_overlap():
        return tf.io.read_file(path)
    return _read(path, tf.constant([_WHOLE, _WHOLE], tf.int64))


def read_span(path: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """As `read_file`, for the bytes between two places in an object, each int64 []."""
    return _read(path, tf.stack([start, stop]))


def map_examples(
    examples: tf.data.Dataset, source: Source, load: Callable[..., Any], threads: int | None
) -> tf.data.Dataset:
    """As `examples.map(load, threads)`, for elements that begin with an index into `source`."""
    if not (overlapping := files.reads_to_overlap()):
        return examples.map(load, threads)
    if not (len(source) and source.file_of(0)):
        return examples.map(load, overlapping)  # Each waits for its own files.

    @tf.autograph.experimental.do_not_convert
    def fetch(ids: tf.Tensor, *rest: tf.Tensor) -> tuple[_Fetched, tuple[tf.Tensor, ...]]:
        types, shapes = [tf.string, tf.int64, tf.string], [[None], [None, 2], [None]]
        columns = tf.numpy_function(lambda each: _fetch(source, each), [ids], types)
        return _Fetched(*map(tf.ensure_shape, columns, shapes)), (ids, *rest)

    @tf.autograph.experimental.do_not_convert
    def load_fetched(fetched: _Fetched, element: tuple[tf.Tensor, ...]) -> Any:
        token = _fetched.set(fetched)
        try:
            return load(*element)
        finally:
            _fetched.reset(token)

    chunks = examples.batch(_EXAMPLES_A_FETCH).map(fetch, overlapping // _EXAMPLES_A_FETCH)
    return chunks.unbatch().map(load_fetched, threads)


def _fetch(source: Source, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parts = [source.file_of(index) or ("", None) for index in ids.tolist()]
    paths = [os.fsencode(path) for path, _ in parts]
    bounds = [(span.start, span.stop) if span else (_WHOLE, _WHOLE) for _, span in parts]
    contents = files.read_ahead(parts)
    # As plain bytes, a content would lose the zeros at its end.
    return np.array(paths, object), np.array(bounds, np.int64), np.array(contents, object)


def _read(path: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    def in_python() -> tf.Tensor:
        arguments = [path, bounds]
        content = tf.numpy_function(_read_now, arguments, tf.string, False, name="portable")
        return tf.ensure_shape(content, [])

    if (fetched := _fetched.get()) is None:
        return in_python()
    is_meant = (path == fetched.path) & tf.reduce_all(bounds == fetched.bounds)
    return tf.cond(is_meant & (fetched.content != b""), lambda: fetched.content, in_python)


def _read_now(path: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    name, (start, stop) = os.fsdecode(np.asarray(path, object).item()), bounds.tolist()
    try:
        content = files.read_bytes(name, None if start == _WHOLE else range(start, stop))
    except OSError as error:
        raise UserError(f"{name} cannot be read ({error.strerror}).", FIX_OR_REMOVE) from None
    return np.array(content, object)
