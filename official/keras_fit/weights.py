"""Keeps the user's own model in step with the workers' copies, so that callbacks can use it."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from official.internals import keras_hooks
from official.keras_fit import scoring
from official.keras_fit.crew import Crew


class Weights:
    """The model's variables, the optimizer's, and any other that the model reaches.

    A step outdates this process's values. They are fetched only when someone is to see them, and
    what that one changes is sent back.
    """

    def __init__(self, model: keras.Model, variables: list[tf.Variable], crew: Crew) -> None:
        self._variables = variables
        self._crew = crew
        indices = {id(variable): index for index, variable in enumerate(variables)}

        def by_index(found: Iterable[keras.Variable]) -> dict[int, keras.Variable]:
            pairs = ((id(keras_hooks.backing_variable(variable)), variable) for variable in found)
            return {indices[key]: variable for key, variable in pairs if key in indices}

        optimizer = getattr(model, "optimizer", None)
        self._of_metrics = by_index(
            scoring.metric_variables(model)
        )  # Only this process moves them.
        trained = by_index([*model.variables, *(optimizer.variables if optimizer else ())])
        self._trained = {i: v for i, v in trained.items() if i not in self._of_metrics}
        self._as_on_workers: dict[int, np.ndarray] = {}  # It lacks those that a step has outdated.
        self._is_lending = False
        self._lends_all = False

    def send_all(self) -> None:
        values = {index: np.asarray(v.numpy()) for index, v in enumerate(self._variables)}
        self._crew.tell(verb="assign", values=values)
        self._as_on_workers = {i: v for i, v in values.items() if i not in self._of_metrics}

    def outdate(self) -> None:
        if not self._as_on_workers.keys().isdisjoint(self._trained):
            self._as_on_workers = {
                i: value for i, value in self._as_on_workers.items() if i not in self._trained
            }

    def fetch(self, indices: Iterable[int] | None = None) -> None:
        """Brings these up to date. For all, it also checks that the replicas agree."""
        wanted = [i for i in indices or self._trained if i not in self._as_on_workers]
        if wanted:
            self._crew.tell(verb="read", indices=wanted, compares=indices is None)
            for index, value in self._crew.answers()[0]["values"].items():
                self._variables[index].assign(value)
                self._as_on_workers[index] = value

    def send_changes(self) -> None:
        now = {index: np.asarray(self._variables[index].numpy()) for index in self._as_on_workers}
        changed = {i: v for i, v in now.items() if v.tobytes() != self._as_on_workers[i].tobytes()}
        if changed:
            self._crew.tell(verb="assign", values=changed)
            self._as_on_workers |= changed

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Meanwhile, the user's model has the trained values."""
        self.fetch()
        yield
        self.send_changes()

    @contextlib.contextmanager
    def on_demand(self) -> Iterator[None]:
        """As `current`, inside `watched`. After a batch, most callbacks want no weights."""
        if self._lends_all:
            self.fetch()
        self._is_lending = True
        try:
            yield
        finally:
            self._is_lending = False
        self.send_changes()

    def watched(self) -> contextlib.AbstractContextManager[None]:
        indices = {id(variable): index for index, variable in self._trained.items()}

        def on_use(variable: keras.Variable) -> None:
            # A graph's later calls will read the variable without Python.
            self._lends_all |= tf.inside_function()
            if self._is_lending and indices[id(variable)] not in self._as_on_workers:
                is_small = not variable.shape and not self._lends_all  # Such as the learning rate.
                with tf.init_scope():
                    self.fetch([indices[id(variable)]] if is_small else None)

        return keras_hooks.watching(self._trained.values(), on_use)
