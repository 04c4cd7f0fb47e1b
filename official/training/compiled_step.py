"""Calls a `Step` from Python: numbers go in, one graph runs, and NumPy arrays come out."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.training import determinism, graphs
from official.training.step import HOST, Controls, Outcome, Step


class CompiledStep:
    """What `tf.function(step.run)` would be, with less work for each call."""

    def __init__(self, step: Step, warns_of_races: bool) -> None:
        self._step = step
        self._warns_of_races = warns_of_races

    def run(self, shares: Sequence[Batch], controls: Controls) -> Outcome:
        with tf.device(HOST):  # The results stay there too.
            control_vector = tf.constant(np.array(controls, np.float32))
            outcome = self._graph(shares, control_vector)
        return tf.nest.map_structure(np.asarray, outcome)

    @functools.cached_property
    def _graph(self) -> graphs.Traced[Outcome]:
        traced = graphs.trace(self._step.run, *self._step.input_specs)
        if self._warns_of_races:
            determinism.warn_of_races(traced.graph)
        return traced
