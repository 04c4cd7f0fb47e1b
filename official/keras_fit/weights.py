"""Keeps the user's own variables in step with the workers' copies, so callbacks can use them."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from official.errors import RunError
from official.internals import tf_hooks


class Copies(Protocol):
    """The workers' variables, by their numbers."""

    def read(self, numbers: list[int], compares: bool) -> Mapping[int, np.ndarray]:
        """After the steps in flight. With `compares`, the replicas must agree."""

    def assign(self, values: Mapping[int, np.ndarray]) -> None: ...


class Weights:
    """The variables that have copies. Without workers there are none, and this does nothing.

    A step outdates this process's values. They are fetched when someone uses them, and what that
    one changes is sent back before the next step.
    """

    def __init__(self, copies: Copies | None = None) -> None:
        self._copies = copies
        self._variables: dict[int, tf.Variable] = {}
        self._as_on_workers: dict[int, np.ndarray] = {}  # It lacks those that a step has outdated.
        self._used: set[int] = set()  # Since the last step. They may have been changed.
        self._watches = contextlib.ExitStack()
        self._thread = threading.current_thread()  # Only this one may talk to the workers.
        self._is_watching = True  # It is False while Samestep itself uses the variables.
        self._is_in_step = False  # Whether Python is running for a step, which waits for it.
        # Once a graph or another thread uses a variable, not every use can be met in time.
        self._keeps_all_current = False

    def add(self, number: int, variable: tf.Variable) -> np.ndarray:
        """Returns the value for its copies."""
        self._variables[number] = variable
        self._as_on_workers[number] = np.asarray(variable.numpy())
        self._watches.enter_context(tf_hooks.watching(variable, lambda: self._on_use(number)))
        return self._as_on_workers[number]

    @property
    def numbers(self) -> list[int]:
        return list(self._variables)

    def close(self) -> None:
        self._watches.close()

    def before_step(self, written: Collection[int]) -> None:
        """Sends what has changed. `written` are the variables that the step will outdate."""
        self.refresh()
        self._send(self._changes(self._variables if self._keeps_all_current else self._used))
        self._used = set()
        if not self._as_on_workers.keys().isdisjoint(written):
            for number in written:
                self._as_on_workers.pop(number, None)

    def refresh(self) -> None:
        """Before callbacks that act on a batch. Most of them want no weights."""
        if self._keeps_all_current:
            self.fetch()

    def fetch(self, numbers: Iterable[int] | None = None) -> None:
        """Brings these up to date, or all."""
        asked = self._variables if numbers is None else numbers
        if wanted := [number for number in asked if number not in self._as_on_workers]:
            assert self._copies is not None
            values = self._copies.read(wanted, compares=numbers is None)
            with self.unwatched():
                for number, value in values.items():
                    self._variables[number].assign(value)
            self._as_on_workers |= values

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, the user's model has the trained values, even for graphs traced earlier."""
        self.fetch()
        yield
        self._send(self._changes(self._variables))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        before, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = before

    @contextlib.contextmanager
    def in_mid_step(self) -> Iterator[None]:
        """For Python that a step calls, when nothing can be fetched or sent."""
        earlier, self._used, self._is_in_step = self._used, set(), True
        try:
            yield
            if self._changes(self._used):
                raise RunError(
                    "Python inside the step assigns to a variable.", advice="Return the value."
                )
        finally:
            self._used, self._is_in_step = earlier, False

    def _on_use(self, number: int) -> None:
        if threading.current_thread() is not self._thread and not self._is_in_step:
            self._keeps_all_current = True
            return
        if not self._is_watching:
            return
        self._used.add(number)
        self._keeps_all_current |= tf.inside_function()
        if number in self._as_on_workers:
            return
        if self._is_in_step:
            raise RunError(
                "It reads a variable that the step changes.", advice="Pass that as an argument."
            )
        is_small = not self._variables[number].shape.rank  # Such as the optimizer's step.
        with tf.init_scope():
            self.fetch([number] if is_small and not self._keeps_all_current else None)

    def _changes(self, numbers: Iterable[int]) -> dict[int, np.ndarray]:
        known = self._as_on_workers
        with self.unwatched():
            now = {n: np.asarray(self._variables[n].numpy()) for n in numbers if n in known}
        return {
            number: value for number, value in now.items() if not _are_same(value, known[number])
        }

    def _send(self, changes: Mapping[int, np.ndarray]) -> None:
        if changes:
            assert self._copies is not None
            self._copies.assign(changes)
            self._as_on_workers |= changes


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.hasobject:
        return np.array_equal(first, second)
    return first.tobytes() == second.tobytes()
