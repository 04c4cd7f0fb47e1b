"""Whatever `Model.fit` takes as data, as epochs of global batches, in the user's process."""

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

log = logging.getLogger(__name__)

_DEFAULT_BATCH_SIZE = 32  # Keras's.


class Draw(NamedTuple):
    """What a fit's random numbers follow from."""

    seed: int
    first_iteration: int  # The optimizer's, so that a second fit draws other numbers.


_FIRST_DRAW = Draw(0, 0)


class GlobalBatch(NamedTuple):
    structure: Any  # What the model's step takes, with the names of the fields in their places.
    fields: Rows  # [examples, ...]
    size: int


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


class Epochs:
    """Goes through the data as Keras does, and makes each element once.

    Args:
        data: (x, y, sample_weight), where x may be a dataset that holds all three.
        batch_size: For arrays. A dataset has its own batches.
        steps: The batches of an epoch, after which the next goes on. None is one pass.
        shuffle: For arrays and a `PyDataset`.
        draw: Decides the order of arrays.
        class_weight: Becomes the sample weights.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None,
        steps: int | None,
        shuffle: bool | str = False,
        draw: Draw = _FIRST_DRAW,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        for name, value in (("The batch size", batch_size), ("The number of steps", steps)):
            if value is not None and value < 1:
                raise UserError(f"{name} is {value}, but must be at least 1.")
        self.are_arrays = _holds_arrays(data[0])
        self.is_generator = isinstance(data[0], Iterator)  # It cannot start again.
        self.batch_size: int | None = None  # Only arrays have this and the next.
        self.shuffles: bool | None = None
        self._whole: GlobalBatch | None = None
        if self.are_arrays:
            whole = self._whole = _standardize(keras.utils.pack_x_y_sample_weight(*data), None)
            size = batch_size or (ceil_div(whole.size, steps) if steps else _DEFAULT_BATCH_SIZE)
            self.batch_size = int(size)
            self.shuffles = bool(shuffle) and shuffle != "batch"  # Within a batch, it is no matter.
            self._adapter = _Arrays(whole, size, self.shuffles, draw)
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
            return None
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
            yield _standardize(element, self.class_weight)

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
        for name, array in batch.fields.items():
            dtype = first.fields[name].dtype
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise UserError(f"{name} is {dtype} in the first batch, but later {array.dtype}.")
            batch.fields[name] = array.astype(dtype, copy=False)
        return batch


class _Arrays:
    """What Keras's adapter for arrays does, but by our seed, and with no copy of the whole."""

    def __init__(self, whole: GlobalBatch, batch_size: int, shuffles: bool, draw: Draw) -> None:
        self._whole = whole
        self._batch_size = batch_size
        self._shuffles = shuffles
        self._seed = draw.seed
        self._passes = itertools.count(draw.first_iteration)
        self.num_batches = ceil_div(whole.size, batch_size)

    def on_epoch_begin(self) -> None:
        pass

    def on_epoch_end(self) -> None:
        pass

    def get_numpy_iterator(self) -> Iterator[Any]:
        size = self._whole.size
        ids = order.epoch_order(self._seed, next(self._passes), size) if self._shuffles else None
        for start in range(0, size, self._batch_size):
            rows = slice(start, start + self._batch_size)
            fields = _take(self._whole.fields, rows if ids is None else ids[rows])
            yield unpack(self._whole.structure, {k: _in_floatx(v) for k, v in fields.items()})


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
