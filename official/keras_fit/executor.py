"""What the driver asks of whoever computes the steps, and the way in which it does so itself."""

import collections
import contextlib
import os
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from official.command.reporting import Hardware
from official.distribute.layout import Layout
from official.distribute.process_group import ProcessGroup
from official.engine import advice
from official.internals import keras_hooks, onednn_hooks, tf_hooks
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.settings import FitSettings
from official.keras_fit.steps import Steps
from official.keras_fit.timing import StepWatch
from official.keras_fit.tracing import Purpose, Result
from official.keras_fit.weights import Weights


class Answer(NamedTuple):
    result: Result
    seconds: float  # That the step took.


class Executor(Protocol):
    """Batches are loaded, computed and answered in one order. Two may be under way."""

    weights: Weights

    @property
    def hardware(self) -> Hardware: ...

    def working(self) -> contextlib.AbstractContextManager[None]:
        """All of the rest is called inside this."""

    def prepare(self, purpose: Purpose, batch: GlobalBatch) -> None:
        """Traces the step for such a batch, and raises if it cannot be run."""

    def load(self, purpose: Purpose, batch: GlobalBatch) -> None:
        """Sets the batch that `compute` will take."""

    def compute(self, number: int) -> None:
        """`number` is that of a training step, for profiles."""

    def answer(self) -> Answer: ...


def runs_in_process(model: keras.Model, layout: Layout, settings: FitSettings) -> bool:
    """Whether there is nothing to split, and this process's own device and threads will do."""
    has_gpu = bool(tf.config.get_visible_devices("GPU"))
    is_default_device = layout.num_gpus in (None, int(has_gpu))
    is_alone = layout.strategy in ("off", "one_device") and is_default_device
    if not is_alone or settings.deterministic or settings.micro_batch_size or settings.enable_xla:
        return False
    return has_gpu or not _would_gain_from_onednn(model)


def _would_gain_from_onednn(model: keras.Model) -> bool:
    """It makes a CPU's convolutions much faster. A worker has it, but here it may be too late."""
    if onednn_hooks.is_enabled() or os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return False
    return any("Conv" in type(layer).__name__ for layer in keras_hooks.all_layers(model))


class InProcess:
    """Runs the traced steps as they are, on the user's own variables."""

    def __init__(self, steps: Steps, settings: FitSettings, alone: ProcessGroup) -> None:
        self.weights = Weights()
        self._steps = steps
        self._settings = settings
        self.hardware = Hardware.of(alone, settings)
        self._watch = StepWatch(settings, alone)
        self._running = collections.deque[Any]()

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.watching()

    def prepare(self, purpose: Purpose, batch: GlobalBatch) -> None:
        self._steps.for_batch(purpose, batch)

    def load(self, purpose: Purpose, batch: GlobalBatch) -> None:
        self._step = self._steps.for_batch(purpose, batch)
        self._size = batch.size
        self._fields = list(map(tf.convert_to_tensor, batch.read().fields.values()))

    def compute(self, number: int) -> None:
        step = self._step
        with (
            self._watch.step(step.purpose, number, self._size),
            advice.explaining(self._settings, self._size),
        ):
            outputs = tf_hooks.call_unchecked(step.function, self._fields, step.captured)
        self._running.append((step, outputs, self._watch.seconds))

    def answer(self) -> Answer:
        step, outputs, seconds = self._running.popleft()
        return Answer(step.result(list(map(np.asarray, outputs))), seconds)
