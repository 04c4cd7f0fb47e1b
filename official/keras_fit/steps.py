"""A call's traced steps: one for each purpose and size of batch."""

import functools
from collections.abc import Mapping
from pathlib import Path

import keras
import tensorflow as tf

from official import seeded_random
from official.engine.observers.op_watch import OpWatch
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.settings import FitSettings
from official.keras_fit.tracing import Purpose, TracedStep
from official.portable import determinism

Shapes = Mapping[str, tuple[int | None, ...]]  # Of one example's fields.


class Steps:
    """Traces only when the first batch is due, so a step sees what callbacks have set by then.

    The batch's size is fixed in a graph. Any other size is too, until it has been seen to vary.

    Args:
        model: The user's own.
        settings: The flags.
        first_draw: Makes this call's random numbers other than those of the model's earlier calls.
    """

    def __init__(self, model: keras.Model, settings: FitSettings, first_draw: int) -> None:
        self._model = model
        self._settings = settings
        self._traced: dict[tuple[Purpose, int], TracedStep] = {}
        self._first_sizes: dict[Purpose, int] = {}
        self._shapes: dict[Purpose, Shapes] = {}
        self._longest: dict[Purpose, dict[str, tuple[int, ...]]] = {}
        self.random_state = tf.Variable(
            [settings.seed, first_draw << 32], dtype=tf.int64, trainable=False
        )

    def for_batch(self, purpose: Purpose, batch: GlobalBatch) -> TracedStep:
        shapes = {name: array.shape[1:] for name, array in batch.fields.items()}
        if shapes != self._shapes.get(purpose):
            self._widen(purpose, shapes)
        if (purpose, batch.size) not in self._traced:
            self._traced[purpose, batch.size] = self._trace(purpose, batch)
        return self._traced[purpose, batch.size]

    def example_shapes(self, purpose: Purpose) -> Mapping[str, tuple[int, ...]]:
        """The longest so far, since a length of 1 could be taken for a broadcast."""
        return self._longest[purpose]

    def _widen(self, purpose: Purpose, shapes: dict[str, tuple[int, ...]]) -> None:
        longest = self._longest.setdefault(purpose, dict(shapes))
        known = self._shapes.setdefault(purpose, shapes)
        wider = {}
        for name, shape in shapes.items():
            longest[name] = tuple(map(max, longest[name], shape))
            wider[name] = tuple(
                a if a == b else None for a, b in zip(known[name], shape, strict=True)
            )
        if wider != known:
            self._shapes[purpose] = wider
            self._traced = {key: step for key, step in self._traced.items() if key[0] != purpose}

    def _trace(self, purpose: Purpose, batch: GlobalBatch) -> TracedStep:
        # Keras's losses go wrong if they know that a batch is empty.
        specs = {
            name: tf.TensorSpec([batch.size or None, *self._shapes[purpose][name]], array.dtype)
            for name, array in batch.fields.items()
        }
        is_first_size = self._first_sizes.setdefault(purpose, batch.size) == batch.size
        with keras_hooks.weighing_losses_as_keras(self._model, is_first_size):
            step = TracedStep(
                self._model, purpose, batch.structure, specs, self._settings, self.random_state
            )
        if self._settings.deterministic:
            _refuse_stateful_draws(step)
            determinism.refuse_races(step.nodes)
        if self._settings.audit or self._settings.portable:
            self._op_watch.on_graph(step.function.graph)
        return step

    @functools.cached_property
    def _op_watch(self) -> OpWatch:
        return OpWatch(self._settings, Path(self._settings.model_dir or ""))


def _refuse_stateful_draws(step: TracedStep) -> None:
    for node in step.nodes:
        if seeded_random.keeps_its_own_state(node):
            raise UserError(
                f"The step draws with the op {node.op}, whose state no checkpoint holds, so it "
                "cannot be deterministic.",
                advice="Use keras.random with a SeedGenerator.",
            )
