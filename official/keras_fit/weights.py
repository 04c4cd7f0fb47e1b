"""Keeps the user's own variables in step with the workers' copies, so callbacks can use them."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from official.errors import RunError
from official.internals import keras_hooks


class Copies(Protocol):
    """The workers' variables, by their numbers."""

    def read(self, numbers: list[int], compares: bool) -> Mapping[int, np.ndarray]:
        """With `compares`, it also makes sure that the replicas agree."""

    def assign(self, values: Mapping[int, np.ndarray]) -> None: ...


class Weights:
    """The variables that have copies. Without workers there are none, and this does nothing.

    A step outdates this process's values. They are fetched only when someone is to see them, and
    what that one changes is sent back.
    """

    def __init__(self, copies: Copies | None = None) -> None:
        self._copies = copies
        self._variables: dict[int, tf.Variable] = {}
        self._as_on_workers: dict[int, np.ndarray] = {}  # It lacks those that a step has outdated.
        self._watched: dict[int, int] = {}  # From the id of a Keras variable to its number.
        self._watches = contextlib.ExitStack()
        self._is_lending = False
        self._lends_all = False
        self._is_tracing = False
        self._is_in_step = False

    def add(self, number: int, variable: tf.Variable, owner: keras.Variable | None) -> np.ndarray:
        """Returns the value for its copies. Only a use of `owner` can be noticed."""
        self._variables[number] = variable
        self._as_on_workers[number] = np.asarray(variable.numpy())
        if owner is not None:
            self._watched[id(owner)] = number
            self._watches.enter_context(keras_hooks.watching([owner], self._on_use))
        return self._as_on_workers[number]

    def close(self) -> None:
        self._watches.close()

    def outdate(self, numbers: Collection[int]) -> None:
        if not self._as_on_workers.keys().isdisjoint(numbers):
            for number in numbers:
                self._as_on_workers.pop(number, None)

    def fetch(self, numbers: Iterable[int] | None = None) -> None:
        """Brings these up to date, or all."""
        asked = self._variables if numbers is None else numbers
        if wanted := [number for number in asked if number not in self._as_on_workers]:
            assert self._copies is not None
            for number, value in self._copies.read(wanted, compares=numbers is None).items():
                self._variables[number].assign(value)
                self._as_on_workers[number] = value

    def send_changes(self) -> None:
        known = self._as_on_workers
        now = {number: np.asarray(self._variables[number].numpy()) for number in known}
        if changed := {n: value for n, value in now.items() if not _are_same(value, known[n])}:
            assert self._copies is not None
            self._copies.assign(changed)
            self._as_on_workers |= changed

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, the user's model has the trained values."""
        self.fetch()
        yield
        self.send_changes()

    def on_demand(self) -> contextlib.AbstractContextManager[None]:
        """As `current`. After a batch, most callbacks want no weights."""
        return self._lending() if self._variables else contextlib.nullcontext()

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        self.fetch(None if self._lends_all else self._variables.keys() - self._watched.values())
        self._is_lending = True
        try:
            yield
        finally:
            self._is_lending = False
        self.send_changes()

    @contextlib.contextmanager
    def tracing_a_step(self) -> Iterator[None]:
        """That graph will not run on this process's values."""
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = False

    @contextlib.contextmanager
    def in_mid_step(self) -> Iterator[None]:
        """For Python that a step calls, when nothing can be fetched."""
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False

    def _on_use(self, variable: keras.Variable) -> None:
        number = self._watched[id(variable)]
        is_outdated = number not in self._as_on_workers
        if self._is_in_step and is_outdated:
            raise RunError(f"Python inside the step reads {variable.path}. Pass it as an argument.")
        # A graph's later calls will read the variable without Python.
        self._lends_all |= tf.inside_function() and not self._is_tracing
        if self._is_lending and is_outdated:
            is_small = not variable.shape and not self._lends_all  # Such as the learning rate.
            with tf.init_scope():
                self.fetch([number] if is_small else None)


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.hasobject:
        return np.array_equal(first, second)
    return first.tobytes() == second.tobytes()
