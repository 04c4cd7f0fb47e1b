"""The user's process hands out the batches, and calls the callbacks between them."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.command import tuning
from official.distribute.watchdog import Watchdog
from official.errors import Stopped
from official.internals import keras_hooks
from official.keras_fit import batches, copying, examination, tally
from official.keras_fit.batches import Epochs, GlobalBatch
from official.keras_fit.crew import Crew
from official.keras_fit.examination import Purpose
from official.keras_fit.feeding import Feeding
from official.keras_fit.reading import Reading
from official.keras_fit.settings import FitSettings
from official.keras_fit.stream import Stream
from official.keras_fit.weights import Weights
from official.training.step_loop import NotFinite

log = logging.getLogger(__name__)

Logs = dict[str, Any]


class Conductor:
    """Prepares one call of `fit`, `evaluate` or `predict`, and runs its batches.

    Args:
        model: The user's own.
        data: For each purpose. The first is the call's own.
        settings: The flags.
        crew: Workers that have been started.
    """

    def __init__(
        self, model: keras.Model, data: Mapping[Purpose, Epochs], settings: FitSettings, crew: Crew
    ) -> None:
        self.model = model
        self.crew = crew
        self.signals = Watchdog()  # It only notes a request to stop.
        for purpose, epochs in data.items():
            examination.build(model, purpose, epochs.first.structure, epochs.first.fields)
        model.reset_metrics()
        self._copy = copying.dump(model, trains="train" in data)
        self.variables = self._copy.variables
        self.streams = {purpose: Stream(model, purpose, data[purpose]) for purpose in data}
        self._main = next(iter(self.streams.values()))
        self.settings = dataclasses.replace(
            settings,
            micro_batch_size=settings.micro_batch_size or self._main.fixed_micro_batch_size(),
            dtype=_dtype_of(model),
        )
        self._given_settings = settings
        self._unanswered = 0  # Batches that the workers have been told to compute.
        self._feeding = Feeding()
        self.weights = Weights(model, self.variables, crew)

    @contextlib.contextmanager
    def working(self, step: int = 0) -> Iterator[None]:
        """Gives the workers the model. Meanwhile, SIGTERM and Ctrl-C only ask for a stop."""
        crew = self.crew
        crew.assemble(self._main.purpose, self.settings)
        self.num_replicas = sum(len(member["replicas"]) for member in crew.members)
        on_gpu = crew.members[0]["device_type"] == "GPU"
        self._plans = {
            purpose: stream.plan(self._given_settings, self.num_replicas, on_gpu)
            for purpose, stream in self.streams.items()
        }
        self._announce()

        size = self._plans[self._main.purpose].micro_batch_size
        begin = {
            "flags": dataclasses.asdict(self.settings) | {"micro_batch_size": size},
            "treatments": {
                purpose: vars(stream.treatment) for purpose, stream in self.streams.items()
            },
            "examples": {p: _outline(stream.epochs.first) for p, stream in self.streams.items()},
            "step": step,
        }
        for link in crew.links:
            content = self._copy.content if crew.is_child(link) else None
            crew.tell_one(link, verb="begin", model=content, **begin)
        self.weights.send_all()
        with self.signals.stopping_gracefully():
            yield

    def end(self, result: Any, stop: Stopped | None = None) -> None:
        """Sends the workers away, with what their own scripts are to return or raise."""
        for link in self.crew.links:
            theirs = None if self.crew.is_child(link) else batches.plain(result)
            self.crew.tell_one(link, verb="end", result=theirs, stop=stop and str(stop))

    def run(
        self,
        purpose: Purpose,
        numbered: Iterable[tuple[int, int, GlobalBatch]],
        callbacks: keras.callbacks.CallbackList,
        pauses_before: Callable[[int], bool] = lambda number: False,
    ) -> Iterator[tuple[GlobalBatch, Logs]]:
        """Has the workers compute batches, and yields each with its logs.

        The next batch is made and sent while they compute one. Unless a callback acts on each
        batch, they then go on to it without waiting for this process.

        Args:
            purpose: What is done with them.
            numbered: The batches, each after its index in the epoch and its number in the run.
            callbacks: They are told of each batch.
            pauses_before: Whether to yield all earlier batches before that of a number runs.
        """
        waits = keras_hooks.acts_on_batches(callbacks, purpose)
        lending = self.weights.on_demand if waits else contextlib.nullcontext
        ordered = collections.deque[tuple[int, GlobalBatch]]()

        def finish(all_but: int) -> Iterator[tuple[GlobalBatch, Logs]]:
            while len(ordered) > all_but:
                index, batch = ordered.popleft()
                logs = self._collect(purpose, batch)
                with lending():
                    getattr(callbacks, f"on_{purpose}_batch_end")(index, logs)
                yield batch, logs

        failure = None
        items = iter(numbered)
        while not self._is_told_to_stop(purpose):
            try:
                with self._feeding.making_a_batch():
                    index, number, batch = next(items)
            except StopIteration:
                break
            except Exception as error:  # The user's pipeline may raise anything.
                failure = error
                break
            self._send(purpose, batch, number)
            if pauses_before(number) or waits:
                yield from finish(all_but=0)
                if self._is_told_to_stop(purpose):
                    break
            with lending():
                getattr(callbacks, f"on_{purpose}_batch_begin")(index)
            self.crew.tell(verb=purpose)
            self._unanswered += 1
            ordered.append((index, batch))
            if purpose == "train":
                self.weights.outdate()
            yield from finish(all_but=1)
        yield from finish(all_but=0)
        if failure:
            raise InputFailed from failure

    def await_orders(self) -> None:
        """After an error: lets the workers finish, and drops their answers."""
        while self._unanswered:
            self.crew.answers()
            self._unanswered -= 1

    def test(
        self, callbacks: keras.callbacks.CallbackList, draw: int, reading: Reading | None = None
    ) -> Logs:
        """`draw` decides what layers draw that are random in inference too."""
        with self.weights.current():
            callbacks.on_test_begin()
        last = collections.deque(self._infer("test", callbacks, draw, reading), maxlen=1)
        logs = last[0] if last else {}
        with self.weights.current():
            callbacks.on_test_end(logs)
        return logs

    def predict(self, callbacks: keras.callbacks.CallbackList, draw: int) -> Any:
        with self.weights.current():
            callbacks.on_predict_begin()
        outputs = [logs["outputs"] for logs in self._infer("predict", callbacks, draw)]
        callbacks.on_predict_end()
        return keras.tree.map_structure(_concatenate, *outputs) if outputs else None

    def _infer(
        self,
        purpose: Purpose,
        callbacks: keras.callbacks.CallbackList,
        draw: int,
        reading: Reading | None = None,
    ) -> Iterator[Logs]:
        epochs = self.streams[purpose].epochs
        setattr(self.model, _STOP_FLAGS[purpose], False)
        self.model.reset_metrics()
        first = (draw + 1) << 32  # No training step has such a number.
        all_batches = reading.noting(epochs.next_epoch()) if reading else epochs.next_epoch()
        numbered = ((index, first + index, batch) for index, batch in enumerate(all_batches))
        yield from (logs for _, logs in self.run(purpose, numbered, callbacks))
        epochs.reset()

    def _send(self, purpose: Purpose, batch: GlobalBatch, number: int) -> None:
        stream = self.streams[purpose]
        shares = stream.cut(batch, self._plans[purpose], self.settings.seed, number)
        for link, member in zip(self.crew.links, self.crew.members, strict=True):
            own = [shares[replica] for replica in member["replicas"]]
            self.crew.tell_one(link, verb="batch", size=batch.size, form=stream.form, shares=own)

    def _collect(self, purpose: Purpose, batch: GlobalBatch) -> Logs:
        answers = self.crew.answers()
        self._unanswered -= 1
        self.signals.stop_requested |= any(answer["stop_requested"] for answer in answers)
        if fault := answers[0].get("fault"):
            self.await_orders()
            raise NotFinite(fault)
        if purpose == "train":
            self._feeding.after_step(answers[0]["seconds"])
        stream = self.streams[purpose]
        parts = [part for answer in answers for part in answer["parts"]]
        if stream.tally:
            return stream.tally.add(batch, parts)
        return {"outputs": stream.output_nest.restore(tally.joined_outputs(parts))}

    def _is_told_to_stop(self, purpose: Purpose) -> bool:
        return self.signals.stop_requested or getattr(self.model, _STOP_FLAGS[purpose])

    def _announce(self) -> None:
        members, treatment = self.crew.members, self._main.treatment
        plan = self._plans[self._main.purpose]
        size = min(plan.micro_batch_size, plan.batch_size)
        log.info(
            f"Layout: {self.crew.layout.strategy}, {len(members)} x {len(members[0]['replicas'])} "
            f"{members[0]['device_type']} (workers x replicas); batch {plan.batch_size} in "
            f"micro-batches of {size}; {members[0]['hardware']}"
        )
        if treatment.gathers_outputs:
            what = "The loss" if treatment.gathers_loss else "A metric"
            log.info(f"{what} may couple the examples, so it gets the outputs of the global batch.")
        if reason := treatment.whole_batch_because:
            if size < plan.batch_size:
                log.warning(f"The model takes each micro-batch of {size} alone, though {reason}.")
            elif self.num_replicas > 1:
                log.warning(
                    f"One replica computes each whole batch, because {reason}. To share the work, "
                    "and change the result, give micro_batch_size."
                )
            return
        if treatment.has_batch_norm or treatment.is_random:
            log.info(tuning.PART_OF_THE_RECIPE.format(size))
        tuning.warn_of_idle_replicas(plan, group_size=None, dashes="")


class InputFailed(Exception):
    """The user's pipeline raised this error's cause. The workers are idle and well."""


_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


def _concatenate(*parts: np.ndarray) -> Any:
    """As in Keras, outputs whose sizes vary from batch to batch become a ragged tensor."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return tf.ragged.stack([row for part in parts for row in part])


def _outline(batch: GlobalBatch) -> Any:
    """What another host's script needs in order to build its model."""
    return batch.structure, {name: (v.shape, v.dtype.name) for name, v in batch.fields.items()}


def _dtype_of(model: keras.Model) -> Any:
    if isinstance(getattr(model, "optimizer", None), keras.optimizers.LossScaleOptimizer):
        return "fp16"
    has_bf16 = any(layer.compute_dtype == "bfloat16" for layer in keras_hooks.all_layers(model))
    return "bf16" if has_bf16 else "fp32"
