"""A global batch: what a step takes, as named arrays with a row an example."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf

from official.datasets import hashing
from official.datasets.source import Rows
from official.errors import UserError
from official.keras_fit.sources import Span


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


def unpack(structure: Any, fields: Mapping[str, Any]) -> Any:
    return plain(structure, fields.__getitem__)


def plain(nest: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """The nest in dicts and tuples only, as Keras gives it to a step."""
    if isinstance(nest, Mapping):
        return {key: plain(value, convert) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return tuple(plain(part, convert) for part in nest)
    return None if nest is None else convert(nest)


def in_types_of(first: GlobalBatch, batch: GlobalBatch) -> GlobalBatch:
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


def is_uneven(value: Any) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor) or scipy.sparse.issparse(value)


def standardize(element: Any, class_weight: Mapping[int, float] | None) -> GlobalBatch:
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
    if is_uneven(value) or not np.ndim(value):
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
