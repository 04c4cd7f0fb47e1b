"""The user's process hands out the batches, and calls the callbacks between them."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from official.command import reporting
from official.distribute.layout import Layout
from official.distribute.process_group import ProcessGroup
from official.distribute.watchdog import Watchdog
from official.engine.stopping import not_finite
from official.internals import keras_hooks
from official.keras_fit import guard
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.epochs import Epochs
from official.keras_fit.executor import Executor, InProcess
from official.keras_fit.feeding import Feeding
from official.keras_fit.inventory import Inventory
from official.keras_fit.pool import WorkerPool
from official.keras_fit.remote import OnWorkers
from official.keras_fit.row_digest import RowDigest
from official.keras_fit.settings import FitSettings
from official.keras_fit.steps import Steps
from official.keras_fit.tracing import Purpose, Result

Logs = dict[str, Any]
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Numbered(NamedTuple):
    index: int  # type: ignore[assignment]  # In the epoch.
    step: int  # How many training steps have been taken with this one. Otherwise it is 0.
    batch: GlobalBatch


class InputFailed(Exception):
    """The user's pipeline raised this error's cause. The workers are idle and well."""


class Driver:
    """Runs the batches of one call of `fit`, `evaluate` or `predict`.

    Args:
        model: The user's own.
        data: For each purpose. The first is the call's own.
        settings: The flags.
        layout: Who computes.
        pool: The workers that have been started, or None if this process computes.
        first_draw: As `Steps` takes it.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Mapping[Purpose, Epochs],
        settings: FitSettings,
        layout: Layout,
        pool: WorkerPool | None,
        first_draw: int,
    ) -> None:
        self.model = model
        self.data = data
        self.settings = settings
        self.layout = layout
        self.signals = Watchdog()  # It only notes a request to stop.
        self.alone = ProcessGroup(tf.distribute.get_strategy(), self.signals)  # This process.
        self.steps = Steps(model, settings, first_draw)
        self.executor: Executor
        if pool:
            call = next(iter(data))
            self.executor = OnWorkers(self.steps, settings, pool, call, self.signals)
        else:
            self.executor = InProcess(self.steps, settings, self.alone)
        self.weights = self.executor.weights
        self._is_prepared = False
        self._unanswered = 0
        self._feeding = Feeding()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Meanwhile, SIGTERM and Ctrl-C only ask for a stop."""
        try:
            with self.executor.working(), self.signals.stopping_gracefully():
                yield
        finally:
            guard.all_finite().assign(True)

    @functools.cached_property
    def inventory(self) -> Inventory:
        first_batches = {purpose: epochs.first for purpose, epochs in self.data.items()}
        return Inventory(self.model, first_batches, self.steps.random_state)

    def callback_list(
        self, callbacks: Any, verbose: Any, epochs: int
    ) -> keras.callbacks.CallbackList:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            return callbacks
        return keras.callbacks.CallbackList(
            callbacks,
            add_history="train" in self.data,
            add_progbar=verbose != 0,
            model=self.model,
            verbose=verbose,
            epochs=epochs,
            steps=next(iter(self.data.values())).steps_per_epoch,
        )

    def run(
        self,
        purpose: Purpose,
        batches: Iterable[Numbered],
        callbacks: keras.callbacks.CallbackList,
        pauses_before: Callable[[Numbered], bool] = lambda _: False,
    ) -> Iterator[tuple[GlobalBatch, Logs, Result]]:
        """Has batches computed, and yields each with its logs.

        The next batch is made and sent while workers compute one. Unless a callback acts on each
        batch, they then go on to it without waiting for this process.

        Args:
            purpose: What is done with them.
            batches: In their order.
            callbacks: They are told of each.
            pauses_before: Whether to yield all earlier batches before this one runs.
        """
        waits = keras_hooks.acts_on_batches(callbacks, purpose)
        on_begin = getattr(callbacks, f"on_{purpose}_batch_begin")
        on_end = getattr(callbacks, f"on_{purpose}_batch_end")
        in_flight = collections.deque[Numbered]()

        def finish(all_but: int) -> Iterator[tuple[GlobalBatch, Logs, Result]]:
            while len(in_flight) > all_but:
                oldest = in_flight.popleft()
                logs, result = self._collect(purpose, oldest)
                self.weights.refresh()
                on_end(oldest.index, logs)
                yield oldest.batch, logs, result

        failure = None
        items = iter(batches)
        while not self._is_told_to_stop(purpose):
            try:
                with self._feeding.making_a_batch():
                    item = next(items)
            except StopIteration:
                break
            except Exception as error:  # The user's pipeline may raise anything.
                failure = error
                break
            self._prepare()
            self.executor.load(purpose, item.batch)
            if pauses_before(item) or waits:
                yield from finish(all_but=0)
                if self._is_told_to_stop(purpose):
                    break
            on_begin(item.index)
            self.executor.compute(item.step)
            self._unanswered += 1
            in_flight.append(item)
            yield from finish(all_but=1)
        yield from finish(all_but=0)
        if failure:
            raise InputFailed from failure

    def drop_answers(self) -> None:
        """After an error: lets the steps in flight finish."""
        while self._unanswered:
            self._unanswered -= 1
            self.executor.answer()

    def test(
        self, callbacks: keras.callbacks.CallbackList, row_digest: RowDigest | None = None
    ) -> Logs:
        with self.weights.current():
            callbacks.on_test_begin()
            self.model.reset_metrics()
        last = collections.deque(self._infer("test", callbacks, row_digest), maxlen=1)
        with self.weights.current():
            logs = keras_hooks.final_logs(self.model, last[0] if last else {})
            callbacks.on_test_end(logs)
        return logs

    def predict(self, callbacks: keras.callbacks.CallbackList) -> Any:
        with self.weights.current():
            callbacks.on_predict_begin()
        outputs = [logs["outputs"] for logs in self._infer("predict", callbacks)]
        with self.weights.current():
            callbacks.on_predict_end()
        return keras.tree.map_structure(_concatenate, *outputs) if outputs else None

    def _infer(
        self,
        purpose: Purpose,
        callbacks: keras.callbacks.CallbackList,
        row_digest: RowDigest | None = None,
    ) -> Iterator[Logs]:
        epochs = self.data[purpose]
        setattr(self.model, _STOP_FLAGS[purpose], False)
        numbered = (Numbered(index, 0, batch) for index, batch in enumerate(epochs.next_epoch()))
        for batch, logs, _ in self.run(purpose, numbered, callbacks):
            if row_digest:
                row_digest.add(batch)
            yield logs
        epochs.reset()

    def _prepare(self) -> None:
        """Before the first step, so that a validation that cannot be done costs no epoch."""
        if self._is_prepared:
            return
        self._is_prepared = True
        for purpose, epochs in self.data.items():
            self.executor.prepare(purpose, epochs.first)
        batch = str(self.settings.batch_size)
        reporting.log_layout(self.layout.strategy, self.executor.hardware, batch)

    def _collect(self, purpose: Purpose, item: Numbered) -> tuple[Logs, Result]:
        self._unanswered -= 1
        result, seconds = self.executor.answer()
        if not result.all_finite:
            self.drop_answers()
            raise not_finite(item.step, "the loss or a gradient")
        if purpose == "predict":
            return {"outputs": result.returned}, result
        if purpose == "train":
            self._feeding.after_step(seconds)
        return keras_hooks.as_logs(result.returned), result

    def _is_told_to_stop(self, purpose: Purpose) -> bool:
        return self.signals.stop_requested or getattr(self.model, _STOP_FLAGS[purpose])


def _concatenate(*parts: np.ndarray | None) -> Any:
    """As in Keras, outputs whose sizes vary from batch to batch become a ragged tensor."""
    arrays = [part for part in parts if part is not None]
    if not arrays or not arrays[0].ndim:
        return np.stack(arrays) if arrays else None
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return tf.ragged.stack([row for array in arrays for row in array])
