"""Calls a `Step` from Python: numbers go in, one graph runs, and NumPy arrays come out."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from official import seeded_random
from official.datasets.source import Batch
from official.engine.observers.observer import Observer
from official.engine.step import HOST, Controls, Step, StepResult
from official.engine.tracing import graphs
from official.internals import graph_hooks
from official.portable import determinism


class CompiledStep:
    """What `tf.function(step.run)` would be, with less work for each call."""

    def __init__(
        self, step: Step, is_deterministic: bool, observers: Sequence[Observer] = ()
    ) -> None:
        self._step = step
        self._is_deterministic = is_deterministic
        self._observers = observers
        self._structure: Any = None  # That of a `StepResult`, once the step is traced.

    def trace(self) -> None:
        """Does now what the first `run` would, and so shows a model's faults before any input."""
        with tf.device(HOST):
            _ = self._graph

    def run(self, local_batches: Sequence[Batch], controls: Controls) -> StepResult:
        with tf.device(HOST):  # The results stay there too.
            control_vector = tf.constant(np.array(controls, np.float32))
            tensors = self._graph(local_batches, control_vector)
        return self._structure.unflatten(map(np.asarray, tensors))

    @functools.cached_property
    def _graph(self) -> graphs.Traced[list[tf.Tensor]]:
        def step(*inputs: Any) -> list[tf.Tensor]:
            # TensorFlow would rebuild a nested result in Python, while the devices stand idle.
            result: Any = self._step.run(*inputs)
            tensors, self._structure = optree.tree_flatten(result)
            return tensors

        traced = graphs.trace(step, *self._step.input_specs)
        nodes = graph_hooks.all_nodes(traced.graph)
        seeded_random.refuse_other_draws(nodes, "The model")
        if self._is_deterministic:
            determinism.refuse_races(nodes)
        for observer in self._observers:
            observer.on_graph(traced.graph)
        return traced
