"""A source of single examples, as Grain, Hugging Face and PyTorch have them.

It has `__len__` and `__getitem__`. The driver only decides which rows are whose. Each worker has a
copy of the source, from the script on its own host, and reads its rows there.
"""

import contextlib
import dataclasses
import functools
import pickle
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np

from official.datasets import order
from official.errors import UserError


class Span(NamedTuple):
    """Some rows of one pass over a source. It takes a few bytes, however many rows there are."""

    seed: int
    number: int  # Of the pass.
    shuffles: bool
    start: int
    stop: int

    def part(self, rows: slice) -> "Span":
        start, stop, _ = rows.indices(self.stop - self.start)
        return self._replace(start=self.start + start, stop=self.start + stop)


def is_source(x: Any) -> bool:
    has_own_meaning = isinstance(x, str | bytes | list | tuple | Mapping | keras.utils.PyDataset)
    is_array = hasattr(x, "__array__") or hasattr(x, "toarray")
    is_indexed = hasattr(type(x), "__len__") and hasattr(type(x), "__getitem__")
    return isinstance(x, Source) or (is_indexed and not (has_own_meaning or is_array))


@dataclasses.dataclass
class Source:
    """Reads examples, and stacks them into what a step takes.

    Attributes:
        examples: The user's object. Each is (x, y), (x, y, sample_weight) or x.
        target: If the examples are dicts, the key of y. The other keys make x.
        weight: Likewise, that of the sample weight.
    """

    examples: Any
    target: str | None = None
    weight: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(key, str | None) for key in (self.target, self.weight)):
            raise UserError(
                "A source of single examples holds its own targets and weights.",
                advice="Leave out y and sample_weight, or give the names of their columns.",
            )

    def __len__(self) -> int:
        return len(self.examples)

    @staticmethod
    def of(fields: Sequence[Any]) -> "Source":
        """From Keras's x, y and sample_weight. x may be one of ours already."""
        return fields[0] if isinstance(fields[0], Source) else Source(*fields)

    def check_unchanged(self) -> None:
        """Call it before each epoch. Only a copy can be out of date."""

    @staticmethod
    def unpack(packed: bytes) -> "Source":
        """Only for what this process has packed, or its parent, whose socket is private."""
        source: Source = pickle.loads(packed)
        return source

    def read(self, span: Span, threads: int = 1) -> Any:
        """Returns the rows as a nest of arrays [examples, ...]."""
        ids = _order_of(span.seed, span.number, span.shuffles, len(self))[span.start : span.stop]
        with _keeping_generators() as have_been_used:
            if threads == 1:
                keys = order.example_keys(span.seed, span.number, ids)[:, 1].tolist()
                examples = list(map(self._read_seeded, ids.tolist(), keys))
            else:
                examples = list(_pool(threads).map(self._read_one, ids.tolist()))
                if have_been_used():
                    raise UserError(
                        "The source draws from a global generator, so on several threads its "
                        "examples would differ from run to run.",
                        advice="Drop read_threads.",
                    )
        rows = _stack(examples)
        if isinstance(rows, tuple) and len(rows) == 3:  # A weight may be 1 here and 0.5 there.
            return *rows[:2], keras.tree.map_structure(_as_weights, rows[2])
        return rows

    def _read_seeded(self, index: int, key: int) -> Any:
        """What an example draws must not depend on which others this worker has read."""
        random.seed(key)
        np.random.seed(key % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(key % 2**63)
        return self._read_one(index)

    def _read_one(self, index: int) -> Any:
        try:
            example = self.examples[index]
        except Exception as error:
            raise UserError(f"Example {index} of the source cannot be read: {error!r}.") from error
        if not (self.target or self.weight):
            return tuple(example) if _is_nest(example) and isinstance(example, list) else example
        named = [key for key in (self.target, self.weight) if key]
        if not (self.target and isinstance(example, Mapping) and all(k in example for k in named)):
            raise UserError(
                f"y and sample_weight name the columns {named}, but example {index} is no dict "
                "that has them."
            )
        x = {key: value for key, value in example.items() if key not in named}
        return next(iter(x.values())) if len(x) == 1 else x, *(example[key] for key in named)


def _stack(examples: Sequence[Any]) -> Any:
    first = examples[0]
    try:
        if isinstance(first, Mapping):
            return {key: _stack([example[key] for example in examples]) for key in first}
        if _is_nest(first):
            return tuple(map(_stack, zip(*examples, strict=True)))
        if first is None:
            return None
        if isinstance(first, str | bytes):  # NumPy's own types would drop the zeros at their end.
            return np.array(examples, object)
        stacked = np.stack([np.asarray(example) for example in examples])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The examples of the source are not all alike ({error}).",
            advice="Resize or pad them to one shape.",
        ) from None
    return in_floatx(stacked)


def in_floatx(array: np.ndarray) -> np.ndarray:
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def _as_weights(weights: np.ndarray | None) -> np.ndarray | None:
    return None if weights is None else weights.astype(keras.config.floatx())


def _is_nest(value: Any) -> bool:
    """A list of numbers is an array, as in Hugging Face's data sets. One of arrays is a nest."""
    if isinstance(value, list):
        return any(isinstance(part, Mapping) or getattr(part, "ndim", 0) for part in value)
    return isinstance(value, tuple)


@functools.lru_cache(maxsize=4)
def _order_of(seed: int, number: int, shuffles: bool, size: int) -> np.ndarray:
    return order.epoch_order(seed, number, size) if shuffles else np.arange(size)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="source")


def _generator_states() -> list[Any]:
    torch = sys.modules.get("torch")
    return [random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()]


@contextlib.contextmanager
def _keeping_generators() -> Iterator[Any]:
    """The script's own draws go on as before. It yields what says if there have been any since."""
    before = of_python, of_numpy, of_torch = _generator_states()
    try:
        yield lambda: pickle.dumps(_generator_states()) != pickle.dumps(before)
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        if of_torch is not None:
            sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(of_torch))
