"""Whatever `Model.fit` takes as data, as epochs of global batches, in the user's process."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from official.arithmetic import ceil_div
from official.datasets import hashing, order
from official.datasets.source import Rows
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit.sources import Source, Span, is_source

log = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 32  # Keras's.


class Draw(NamedTuple):
    """What a fit's random numbers follow from."""

    seed: int
    first_iteration: int  # The optimizers', so that a second fit draws other numbers.


class GlobalBatch(NamedTuple):
    structure: Any  # What the model's step takes, with the names of the fields in their places.
    fields: Rows  # [examples, ...]
    size: int
    unread: "UnreadRows | None" = None  # For a `Source`. The fields are then only blanks.

    def read(self) -> "GlobalBatch":
        """The batch with the values of its fields."""
        return self.unread.batch if self.unread else self

    def row_hashes(self) -> np.ndarray:
        """uint64 [examples]"""
        if self.unread and self.unread.hashes is not None:
            return self.unread.hashes
        return hashing.of_rows(list(self.read().fields.values()))


@dataclasses.dataclass
class UnreadRows:
    """The rows of a batch, which whoever computes them is to read."""

    read: Callable[[Span], GlobalBatch]
    span: Span
    hashes: np.ndarray | None = None  # Those of the rows, if workers have read and hashed them.

    @functools.cached_property
    def batch(self) -> GlobalBatch:
        return self.read(self.span)


class SourceReader:
    """Makes batches of a source. All have the outline of its first example.

    Args:
        source: The user's.
        class_weight: Becomes the sample weights.
        threads: How many examples are read at once.
    """

    def __init__(
        self, source: Source, class_weight: Mapping[int, float] | None, threads: int
    ) -> None:
        self._source = source
        self._class_weight = class_weight
        self._threads = threads
        if not len(source):
            raise UserError("The source has no examples.")
        self._first = _standardize(source.read(Span(0, 0, False, 0, 1)), class_weight)

    def blank(self, span: Span) -> GlobalBatch:
        size = span.stop - span.start
        fields = {
            name: np.broadcast_to(array, (size, *array.shape[1:]))
            for name, array in self._first.fields.items()
        }
        return GlobalBatch(self._first.structure, fields, size, UnreadRows(self.read, span))

    def read(self, span: Span) -> GlobalBatch:
        blank = self.blank(span)._replace(unread=None)
        if not blank.size:
            return blank
        batch = _standardize(self._source.read(span, self._threads), self._class_weight)
        shapes = [{name: a.shape[1:] for name, a in b.fields.items()} for b in (blank, batch)]
        if batch.structure != blank.structure or shapes[0] != shapes[1]:
            raise UserError(
                f"The source's first example has the shapes {shapes[0]}, but another has "
                f"{shapes[1]}.",
                advice="Resize or pad them to one shape.",
            )
        return _in_types_of(blank, batch)


def unpack(structure: Any, fields: Mapping[str, Any]) -> Any:
    return plain(structure, fields.__getitem__)


def plain(nest: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """The nest in dicts and tuples only, as Keras gives it to a step."""
    if isinstance(nest, Mapping):
        return {key: plain(value, convert) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return tuple(plain(part, convert) for part in nest)
    return None if nest is None else convert(nest)


def split_off(data: Any, fraction: float) -> tuple[Any, Any]:
    """Holds out the last part of (x, y, sample_weight), as `validation_split` does."""
    if not _holds_arrays(data[0]):
        raise UserError("validation_split works on arrays only.", advice="Give validation_data.")
    whole = _standardize(keras.utils.pack_x_y_sample_weight(*data), None)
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
        draw: Decides the order of arrays and of a source.
        read_threads: For a source of single examples.
    """

    def __init__(self, given: Data, draw: Draw, read_threads: int) -> None:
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
                rows = self._whole = _standardize(keras.utils.pack_x_y_sample_weight(*data), None)
                count = rows.size
            size = batch_size or (ceil_div(count, steps) if steps else _DEFAULT_BATCH_SIZE)
            self.batch_size = int(size)
            self.shuffles = bool(shuffle) and shuffle != "batch"  # Within a batch, it is no matter.
            self._adapter = _InOurOrder(rows, count, self.batch_size, self.shuffles, draw)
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
            yield element if self.is_source else _standardize(element, self.class_weight)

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
        return _in_types_of(first, batch)


def _in_types_of(first: GlobalBatch, batch: GlobalBatch) -> GlobalBatch:
    for name, array in batch.fields.items():
        dtype = first.fields[name].dtype
        is_narrowed = dtype.kind in "iu" and not np.can_cast(array.dtype, dtype)
        if not np.can_cast(array.dtype, dtype, "same_kind") or (
            is_narrowed and (array.astype(dtype) != array).any()
        ):
            raise UserError(
                f"{name} is {dtype} in the first batch, but later {array.dtype}.",
                advice="Give it one type throughout.",
            )
        batch.fields[name] = array.astype(dtype, copy=False)
    return batch


class _InOurOrder:
    """What Keras's adapter for arrays does, but by our seed, and with no copy of the whole."""

    def __init__(
        self,
        rows: GlobalBatch | SourceReader,
        count: int,
        batch_size: int,
        shuffles: bool,
        draw: Draw,
    ) -> None:
        self.count = count
        self._rows = rows
        self._batch_size = batch_size
        self._shuffles = shuffles
        self._seed = draw.seed
        self._passes = itertools.count(draw.first_iteration)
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
            yield unpack(rows.structure, {k: _in_floatx(v) for k, v in fields.items()})


def _holds_arrays(x: Any) -> bool:
    return isinstance(x, list | tuple | Mapping) or hasattr(x, "__array__") or _is_uneven(x)


def _is_uneven(value: Any) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor) or scipy.sparse.issparse(value)


def _adapter_of(data: Any, shuffle: bool) -> Any:
    x, y, sample_weight = data
    try:
        shuffles = shuffle and isinstance(x, keras.utils.PyDataset)
        return keras_hooks.data_adapter(x, y, sample_weight, shuffle=shuffles)
    except ValueError as error:
        raise UserError(f"Keras does not take this data. {error}") from None


def _standardize(element: Any, class_weight: Mapping[int, float] | None) -> GlobalBatch:
    """`element` is what a step takes: mostly (x, y), with or without sample weights."""
    if class_weight is not None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
        if sample_weight is not None or y is None or keras.tree.is_nested(y):
            raise UserError(
                "class_weight needs one target, and no sample weights.", advice="Give only those."
            )
        element = x, y, _weights_of_classes(np.asarray(y), class_weight)

    fields: Rows = {}

    def add(part: str, value: Any) -> str:
        name = f"{part}/{sum(name.startswith(part) for name in fields)}"
        fields[name] = _as_array(value, part)
        return name

    def named(part: str, nest: Any) -> Any:
        return plain(_sorted(nest), functools.partial(add, part))

    if isinstance(element, tuple | list) and len(element) <= 3:
        structure = tuple(map(named, ("x", "y", "sample_weight"), element))
    else:
        structure = named("x", element)
    rows = {name: len(array) for name, array in fields.items()}
    if len(set(rows.values())) != 1:
        raise UserError(f"Each array needs one row an example, but they have these rows: {rows}.")
    return GlobalBatch(structure, fields, next(iter(rows.values())))


def _sorted(nest: Any) -> Any:
    """Fields are numbered, so the order in which a dict was filled must not matter."""
    return dict(sorted(nest.items())) if isinstance(nest, Mapping) else nest


def _as_array(value: Any, part: str) -> np.ndarray:
    if _is_uneven(value) or not np.ndim(value):
        raise UserError(
            f"{part} holds a {type(value).__name__}, where a dense array with a row an example is "
            "needed.",
            advice="Batch the dataset, pad what is ragged, and make arrays of lists and of "
            "sparse matrices.",
        )
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return array.astype(object)
    if array.dtype.hasobject and not all(isinstance(v, str | bytes) for v in array.flat):
        raise UserError(
            f"{part} holds objects that are not strings.", advice="Convert it to numbers."
        )
    is_series = hasattr(value, "iloc") and array.ndim == 1  # Keras makes it a column.
    return array[:, None] if is_series else array.astype(array.dtype.name, copy=False)


def _in_floatx(array: np.ndarray) -> np.ndarray:
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def _take(fields: Rows, rows: Any) -> Rows:
    return {name: array[rows] for name, array in fields.items()}


def outline_of(batch: GlobalBatch) -> Any:
    """All of a batch but its values, as a `Connection` can carry it."""
    return batch.structure, {name: (v.shape, v.dtype.name) for name, v in batch.fields.items()}


def blank_batch(outline: Any) -> GlobalBatch:
    """One with that outline, whose arrays take no memory."""
    structure, kinds = outline
    fields = {name: np.broadcast_to(np.empty([], t), shape) for name, (shape, t) in kinds.items()}
    return GlobalBatch(structure, fields, len(next(iter(fields.values()))))


def _weights_of_classes(y: np.ndarray, class_weight: Mapping[int, float]) -> np.ndarray:
    if y.ndim > 1:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(-1)
    weights = np.ones(y.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[np.round(y) == int(label)] = weight
    return weights
