"""Whatever `Model.fit` takes as data, as epochs of global batches, in the user's process."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from official.arithmetic import ceil_div
from official.datasets import hashing, order
from official.datasets.source import Rows
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit.batches import GlobalBatch, in_types_of, is_uneven, standardize, unpack
from official.keras_fit.source_reader import SourceReader
from official.keras_fit.sources import Source, Span, in_floatx, is_source

log = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 32  # Keras's.


class Seeding(NamedTuple):
    """What a fit's random numbers follow from."""

    seed: int
    first_iteration: int  # The optimizers', so that a second fit draws other numbers.


def split_off(data: Any, fraction: float) -> tuple[Any, Any]:
    """Holds out the last part of (x, y, sample_weight), as `validation_split` does."""
    if not _holds_arrays(data[0]):
        raise UserError("validation_split works on arrays only.", advice="Give validation_data.")
    whole = standardize(keras.utils.pack_x_y_sample_weight(*data), None)
    start = int(whole.size * (1 - fraction))
    if not 0 < start < whole.size:
        raise UserError(f"validation_split={fraction} leaves one part of {whole.size} rows empty.")
    parts = [_take(whole.fields, rows) for rows in (slice(start), slice(start, None))]
    first, last = (unpack(whole.structure, part) for part in parts)
    return keras.utils.unpack_x_y_sample_weight(first), keras.utils.unpack_x_y_sample_weight(last)


class Data(NamedTuple):
    """The arguments of Keras's methods that say what the batches are."""

    fields: tuple[Any, Any, Any]  # x, y and sample_weight. x may be a dataset that holds all.
    batch_size: int | None  # For arrays and a source of single examples. A dataset has its own.
    steps: int | None  # The batches of an epoch, after which the next goes on. None is one pass.
    shuffle: bool | str = False  # For arrays, a source and a `PyDataset`.
    class_weight: Mapping[int, float] | None = None  # Becomes the sample weights.


class Epochs:
    """Goes through the data as Keras does, and makes each element once.

    Args:
        given: The user's.
        seeding: Decides the order of arrays and of a source.
        read_threads: For a source of single examples.
    """

    def __init__(self, given: Data, seeding: Seeding, read_threads: int) -> None:
        data, batch_size, steps, shuffle, class_weight = given
        for name, value in (("The batch size", batch_size), ("The number of steps", steps)):
            if value is not None and value < 1:
                raise UserError(f"{name} is {value}, but must be at least 1.")
        self.are_arrays = _holds_arrays(data[0])
        self.is_generator = isinstance(data[0], Iterator)  # It cannot start again.
        self.is_source = is_source(data[0])
        self.batch_size: int | None = None  # Only arrays and sources have this and the next.
        self.shuffles: bool | None = None
        self._whole: GlobalBatch | None = None
        if self.are_arrays or self.is_source:
            rows: GlobalBatch | SourceReader
            if self.is_source:
                self._source = Source.of(data)
                rows, count = SourceReader(self._source, class_weight, read_threads), len(data[0])
            else:
                rows = self._whole = standardize(keras.utils.pack_x_y_sample_weight(*data), None)
                count = rows.size
            size = batch_size or (ceil_div(count, steps) if steps else _DEFAULT_BATCH_SIZE)
            self.batch_size = int(size)
            self.shuffles = bool(shuffle) and shuffle != "batch"  # Within a batch, it is no matter.
            self._adapter = _InOurOrder(rows, count, self.batch_size, self.shuffles, seeding)
        else:
            self._adapter = _adapter_of(data, bool(shuffle))
        self.steps = steps
        self.class_weight = class_weight
        self._is_in_epoch = False
        self._is_read_out = False
        self._pass: Iterator[GlobalBatch] = iter(())
        self.steps_per_epoch: int | None = steps or self._adapter.num_batches

    @functools.cached_property
    def first(self) -> GlobalBatch:
        """The first batch, which the first epoch will still yield."""
        self.reset()
        self._begin_epoch()
        self._pass = self._new_pass()
        if (batch := next(self._pass, None)) is None:
            raise UserError(
                "The data has no batch.", advice="Check the dataset, and its drop_remainder."
            )
        self._pass = itertools.chain([batch], self._pass)
        return batch

    def next_epoch(self) -> Iterator[GlobalBatch]:
        if self.is_source:
            self._source.check_unchanged()
        self._begin_epoch()
        count = 0
        for _ in range(2):  # The last epoch may have ended just where its pass did.
            for batch in itertools.islice(self._pass, self.steps):
                count += 1
                yield self._like_first(batch)
            if count:
                break
            self._pass = self._new_pass()
        self._is_read_out = True
        if not count:
            raise UserError("The data gives no more batches. A generator must not end.")
        if self.steps and count < self.steps:
            log.warning(f"The data ran out after {count} of {self.steps} steps. Repeat it.")

    def finish_epoch(self) -> None:
        """Tells the data that an epoch which has been read out has also been trained."""
        if self._is_read_out:
            self._end_epoch()

    def skip_epoch(self, read_all: bool) -> None:
        """Without `read_all` it only begins the epoch, which moves a dataset's shuffling on."""
        for _ in self.next_epoch():
            if not read_all:
                self.rewind()
                return

    def digest_of_arrays(self) -> str | None:
        if self._whole is None:
            return f"{self._adapter.count:,} examples" if self.is_source else None
        hashed = hashing.of_arrays(self._whole.fields.values())
        return f"{self._whole.size:,} examples (digest {hashed[:12]})"

    def rewind(self) -> None:
        """Ends the current pass, so that the next epoch starts a new one."""
        self._pass = iter(())
        self._end_epoch()

    def reset(self) -> None:
        """Before a fit and each validation, Keras tells a `PyDataset` of one more end."""
        self.rewind()
        self._adapter.on_epoch_end()

    def _begin_epoch(self) -> None:
        self.finish_epoch()
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._adapter.on_epoch_begin()

    def _end_epoch(self) -> None:
        self._is_read_out = False
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._adapter.on_epoch_end()

    def _new_pass(self) -> Iterator[GlobalBatch]:
        for element in self._adapter.get_numpy_iterator():
            yield element if self.is_source else standardize(element, self.class_weight)

    def _like_first(self, batch: GlobalBatch) -> GlobalBatch:
        """Types may differ, as those of a `PyDataset` do. Sizes may too, but not ranks."""
        first = self.first
        ranks = [{name: array.ndim for name, array in b.fields.items()} for b in (first, batch)]
        if batch.structure != first.structure or ranks[0] != ranks[1]:
            raise UserError(
                f"The first batch has fields with the ranks {ranks[0]}, but a later one has "
                f"{ranks[1]}.",
                advice="Give all batches one structure.",
            )
        return in_types_of(first, batch)


class _InOurOrder:
    """What Keras's adapter for arrays does, but by our seed, and with no copy of the whole."""

    def __init__(
        self,
        rows: GlobalBatch | SourceReader,
        count: int,
        batch_size: int,
        shuffles: bool,
        seeding: Seeding,
    ) -> None:
        self.count = count
        self._rows = rows
        self._batch_size = batch_size
        self._shuffles = shuffles
        self._seed = seeding.seed
        self._passes = itertools.count(seeding.first_iteration)
        self.num_batches = ceil_div(count, batch_size)

    def on_epoch_begin(self) -> None:
        pass

    def on_epoch_end(self) -> None:
        pass

    def get_numpy_iterator(self) -> Iterator[Any]:
        """Yields nests of arrays, or for a source batches that are still to be read."""
        rows, number = self._rows, next(self._passes)
        starts = range(0, self.count, self._batch_size)
        if isinstance(rows, SourceReader):
            whole_pass = Span(self._seed, number, self._shuffles, 0, self.count)
            for start in starts:
                yield rows.blank(whole_pass.part(slice(start, start + self._batch_size)))
            return
        ids = order.epoch_order(self._seed, number, self.count) if self._shuffles else None
        for start in starts:
            span = slice(start, start + self._batch_size)
            fields = _take(rows.fields, span if ids is None else ids[span])
            yield unpack(rows.structure, {k: in_floatx(v) for k, v in fields.items()})


def _holds_arrays(x: Any) -> bool:
    return isinstance(x, list | tuple | Mapping) or hasattr(x, "__array__") or is_uneven(x)


def _adapter_of(data: Any, shuffle: bool) -> Any:
    x, y, sample_weight = data
    try:
        shuffles = shuffle and isinstance(x, keras.utils.PyDataset)
        return keras_hooks.data_adapter(x, y, sample_weight, shuffle=shuffles)
    except ValueError as error:
        raise UserError(f"Keras does not take this data. {error}") from None


def _take(fields: Rows, rows: Any) -> Rows:
    return {name: array[rows] for name, array in fields.items()}
