"""Runs a `Serving` on many inputs, for `--mode predict` and `api.load`."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from official import files
from official.datasets.formats.pages import Page
from official.distribute.devices import allowed_cores
from official.errors import UserError
from official.layers import convolution
from official.training.prediction import Input, Stages
from official.training.serving import Serving, by_name

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
Results = list[dict[str, Any]]  # One input's. A stack of images has several.
SaveFor = Callable[[Input, Image.Image, str], Any]  # As `SavePicture`, with the input first.


class _Item(NamedTuple):
    """An input, or one of its pages."""

    position: int  # Among the inputs.
    source: Input | UserError  # An error if the file's pages could not be listed.
    is_one_of_several: bool = False


class _Read(NamedTuple):
    array: np.ndarray  # From `Serving.read`.
    prepared: np.ndarray  # From `Stages.prepare`.


class Predictions:
    """Reads and prepares inputs on threads, while the model runs on the batch before them.

    Args:
        serving: A task's, with its weights.
        skips_bad_files: Whether an input that cannot be read gives a warning and no results.
    """

    def __init__(self, serving: Serving, skips_bad_files: bool = False) -> None:
        self._serving = serving
        self._stages = _stages_of(serving)
        self._skips_bad_files = skips_bad_files

    def of(self, inputs: Sequence[Input], save: SaveFor) -> Iterator[Results]:
        """Yields the results of each input, in their order."""
        computed = self._in_batches(self._items(inputs))
        for position, of_input in itertools.groupby(computed, key=lambda each: each[0].position):
            save_picture = functools.partial(save, inputs[position])
            try:
                results = [self._report(*each, save_picture) for each in of_input]
            except UserError as error:
                if isinstance(error, files.WriteError) or not self._skips_bad_files:
                    raise
                log.warning(f"Skipped: {error}")
                results = []
            yield results

    def outputs_of(self, source: Input) -> Arrays:
        """What `Serving.report` gets for one input. An export must give the same."""
        read = self._read(source)
        [rows] = self._run([read.prepared])
        return self._stages.finish(read.array, rows)

    def _items(self, inputs: Sequence[Input]) -> Iterator[_Item]:
        for position, source in enumerate(inputs):
            try:
                pages = self._serving.pages(source) if isinstance(source, Path) else ()
            except UserError as error:
                yield _Item(position, error)
                continue
            parts: Sequence[Input] = pages or (source,)
            for page in parts:
                yield _Item(position, page, is_one_of_several=len(pages) > 1)

    def _in_batches(self, items: Iterable[_Item]) -> Iterator[tuple[_Item, Future[_Read], Any]]:
        """Yields each item with its read, and with its rows of the outputs unless that failed."""
        items = iter(items)
        with ThreadPoolExecutor(allowed_cores(), thread_name_prefix="reader") as pool:

            def start_reading() -> list[tuple[_Item, Future[_Read]]]:
                batch = itertools.islice(items, self._stages.batch_size)
                return [(item, pool.submit(self._read, item.source)) for item in batch]

            upcoming = start_reading()
            while batch := upcoming:
                upcoming = start_reading()
                readable = [read for _, read in batch if not read.exception()]
                rows = self._run([read.result().prepared for read in readable])
                rows_by_read = dict(zip(readable, rows, strict=True))
                yield from ((item, read, rows_by_read.get(read)) for item, read in batch)

    def _read(self, source: Input | UserError) -> _Read:
        if isinstance(source, UserError):
            raise source
        array = self._serving.read(source)
        return _Read(array, self._stages.prepare(array))

    def _run(self, arrays: Sequence[np.ndarray]) -> list[Arrays]:
        """Runs the arrays of each shape together. Returns each one's rows of the outputs."""
        indices_by_shape = collections.defaultdict(list)
        for index, array in enumerate(arrays):
            indices_by_shape[array.shape].append(index)
        rows: dict[int, Arrays] = {}
        for indices in indices_by_shape.values():
            outputs = as_arrays(self._stages.run(np.stack([arrays[index] for index in indices])))
            for row, index in enumerate(indices):
                rows[index] = {name: values[row, ...] for name, values in outputs.items()}
        return [rows[index] for index in range(len(arrays))]

    def _report(
        self, item: _Item, read: Future[_Read], rows: Arrays, save: Callable[..., Any]
    ) -> dict[str, Any]:
        array = read.result().array  # It raises the fault of an input that could not be read.
        page = item.source.number if isinstance(item.source, Page) else None
        prefix = f"{page:04d}." if item.is_one_of_several else ""

        def save_picture(picture: Image.Image, ending: str) -> Any:
            is_shared = ending in self._serving.shared_pictures
            return save(picture, ending if is_shared else prefix + ending)

        result = self._serving.report(array, self._stages.finish(array, rows), save_picture)
        return result if page is None else result | {"page": page}


def as_arrays(outputs: Any) -> Arrays:
    return {name: np.asarray(value) for name, value in by_name(outputs).items()}


def _stages_of(serving: Serving) -> Stages:
    """Cuts `serve` into its steps, so that inputs of any sizes can share a batch."""
    # An input's last bits may depend on the size of its batch.
    batch_size = 1 if serving.settings.deterministic else serving.batch_size
    if type(serving).serve is not Serving.serve:  # It cannot be cut.
        serve = _graph(serving.serve, serving.input)
        return Stages(lambda array: array, serve, lambda _, rows: rows, batch_size)

    preprocess = _graph(serving.preprocess, serving.input)
    prepared = tf.TensorSpec.from_tensor(preprocess.get_concrete_function().structured_outputs)

    def prepare(array: np.ndarray) -> np.ndarray:
        with tf.device("CPU"):
            return preprocess(array[None]).numpy()[0, ...]

    def infer_in_2d(batch: tf.Tensor) -> Any:
        """TensorFlow fuses more ops with 2-D convolutions, but one image may make them slow."""
        with convolution.in_2d():
            return serving.infer(batch)

    for_one, for_several = _graph(serving.infer, prepared), _graph(infer_in_2d, prepared)

    def run(batch: np.ndarray) -> Any:
        return for_one(batch) if len(batch) == 1 else for_several(batch)

    def finish(array: np.ndarray, rows: Arrays) -> Arrays:
        with tf.device("CPU"):
            batch_of_one = {name: tf.constant(values[None]) for name, values in rows.items()}
            outputs = serving.postprocess(batch_of_one, tf.constant(array[None]))
        return {name: values[0, ...] for name, values in as_arrays(outputs).items()}

    return Stages(prepare, run, finish, batch_size)


def _graph(function: Callable[[tf.Tensor], Any], spec: tf.TensorSpec) -> Any:
    return tf.function(function, input_signature=[spec], autograph=False)
