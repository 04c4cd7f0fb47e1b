"""Runs a task on many inputs, for `--mode predict` and `api.load`."""

import collections
import functools
import logging
import operator
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from official import files
from official.distribute.devices import allowed_cores
from official.errors import UserError
from official.training.prediction import Input, Stages, read_rgb
from official.training.task import SavePicture, Task

log = logging.getLogger(__name__)

Results = list[dict[str, Any]]  # One input's. A stack of images has several.
SaveFor = Callable[[Input, Image.Image, str], Any]  # As `SavePicture`, with the input first.
_Read = Future[np.ndarray | None]


class Predictions:
    """A task's predictions: in batches if it has stages, and else a file at a time.

    Args:
        task: With its weights.
        skips_bad_files: Whether an input that cannot be read gives a warning and no results.
    """

    def __init__(self, task: Task[Any], skips_bad_files: bool = False) -> None:
        self._task = task
        self._skips_bad_files = skips_bad_files
        # A subclass may have changed what is predicted, so stages are not inherited.
        self._stages = task.prediction_stages() if "prediction_stages" in vars(type(task)) else None

    def of(self, inputs: Sequence[Input], save: SaveFor) -> Iterator[Results]:
        """Yields the results of each input, in their order."""
        if self._stages:
            jobs = self._in_batches(self._stages, inputs, save)
        else:
            jobs = (functools.partial(self._alone, image, save) for image in inputs)
        for job in jobs:
            try:
                results = job()
            except UserError as error:
                if isinstance(error, files.WriteError) or not self._skips_bad_files:
                    raise
                log.warning(f"Skipped: {error}")
                results = []
            yield results

    def _in_batches(
        self, stages: Stages, inputs: Sequence[Input], save: SaveFor
    ) -> Iterator[Callable[[], Results]]:
        """Yields for each input a function that gives its results, or raises its fault."""

        def report(image: Input, read: _Read, outputs: Any) -> Results:
            array = read.result()
            if array is None:
                return self._alone(image, save)
            return [stages.report(array, outputs, functools.partial(save, image))]

        # An image's last bits may depend on the size of its batch.
        size = 1 if self._task.settings.deterministic else stages.batch_size
        for batch, reads in _read_ahead(stages.read, inputs, size):
            arrays = [None if read.exception() else read.result() for read in reads]
            outputs = _run_by_shape(stages.run, arrays)
            for index, image in enumerate(batch):
                yield functools.partial(report, image, reads[index], outputs.get(index))

    def _alone(self, image: Input, save: SaveFor) -> Results:
        save_picture: SavePicture = functools.partial(save, image)
        if isinstance(image, Path):
            return list(self._task.predict(image, save_picture))
        with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
            return list(self._task.predict(self._as_file(image, Path(folder)), save_picture))

    def _as_file(self, image: np.ndarray, folder: Path) -> Path:
        """`Task.predict` takes only files."""
        suffixes = self._task.input_suffixes
        if ".npy" in suffixes:
            np.save(folder / "image.npy", image, allow_pickle=False)
            return folder / "image.npy"
        if ".png" not in suffixes:
            raise UserError(
                f"{self._task.settings.model} predicts only from files.", advice="Give a path."
            )
        Image.fromarray(read_rgb(image, self._task.data.facts)).save(folder / "image.png")
        return folder / "image.png"


def _read_ahead(
    read: Callable[[Input], np.ndarray | None], inputs: Sequence[Input], size: int
) -> Iterator[tuple[Sequence[Input], list[_Read]]]:
    """Yields each batch of inputs with its reads, and has started on those of the next."""
    with ThreadPoolExecutor(allowed_cores(), thread_name_prefix="reader") as pool:

        def start_reading(first: int) -> list[_Read]:
            batch = inputs[first : first + size]
            return [pool.submit(read, image) for image in batch]

        upcoming = start_reading(0)
        for first in range(0, len(inputs), size):
            reads = upcoming
            upcoming = start_reading(first + size)
            yield inputs[first : first + size], reads


def _run_by_shape(
    run: Callable[[np.ndarray], Any], arrays: Sequence[np.ndarray | None]
) -> dict[int, Any]:
    """Runs the arrays of each shape together. Returns each one's rows, by its index."""
    by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = collections.defaultdict(dict)
    for index, array in enumerate(arrays):
        if array is not None:
            by_shape[array.shape][index] = array

    rows = {}
    for alike in by_shape.values():
        outputs = tf.nest.map_structure(np.asarray, run(np.stack(list(alike.values()))))
        for row, index in enumerate(alike):
            rows[index] = tf.nest.map_structure(operator.itemgetter(row), outputs)
    return rows
