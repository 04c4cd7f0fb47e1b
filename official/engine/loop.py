"""The training loop of a task. Every worker runs it, and decides only by values that all share.

while there is more to train:
    save and evaluate, if that is due        `_go_on`
    read each replica's local batch          `Feed`
    run one graph that updates the weights   `Step`
    check its sums, and tell the observers   `train_step`
"""

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.pipeline import LocalBatchReader
from official.datasets.source import Batch
from official.distribute.process_group import ProcessGroup
from official.engine import advice, stopping
from official.engine.compiled_step import CompiledStep
from official.engine.evaluation import ExactEvaluator
from official.engine.feed import Feed
from official.engine.host_weights import weights_that_must_be_finite
from official.engine.observers.observer import Observer, StepReport
from official.engine.optimizer import learning_rate
from official.engine.saving import Saver
from official.engine.state import State
from official.engine.step import Controls, Step, StepResult, has_changed_nothing
from official.engine.survivor import Survivor
from official.errors import RunError
from official.run.checkpoints import Checkpoints
from official.training.task import Task

log = logging.getLogger(__name__)


class TrainingLoop:
    """Trains `state` from where it stands.

    Args:
        task: The model, its data and its loss.
        state: The weights, the optimizer and the progress, all of which the loop changes.
        process_group: The workers, and this one's replicas.
        plan: How a global batch is cut into micro-batches and local batches.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        checkpoints: Where the chief saves.
        is_saved: Whether `state` is in a checkpoint already.
        observers: They are told of each step and evaluation, in this order.
    """

    def __init__(
        self,
        task: Task[Any],
        state: State,
        process_group: ProcessGroup,
        plan: Plan,
        parallel_micro_batches: int,
        checkpoints: Checkpoints,
        is_saved: bool,
        observers: Sequence[Observer] = (),
    ) -> None:
        assert task.data.train is not None and state.optimizer is not None
        self.task = task
        self.settings = task.settings
        self.state = state
        self.progress = state.progress
        self.process_group = process_group
        self.checkpoints = checkpoints
        self.observers = observers
        self.epoch_size = len(task.data.train)
        self.stop_agreed = False
        self.input_failed = False  # Whether an example could not be read, on any worker.
        self.is_between_steps = True  # If not, the weights may be ahead of `progress`.
        self.saved_step = self.progress.step if is_saved else None  # It may still be being written.

        self.readers = [
            LocalBatchReader(
                task.data.train,
                plan,
                replica,
                seed=self.settings.seed,
                shuffle=True,
                position=self.progress.position,
                epochs=self.settings.train_epochs,
            )
            for replica in process_group.replica_ids
        ]
        self._feed = Feed(self.readers, process_group.devices)

        spec = self.readers[0].spec
        at_once = parallel_micro_batches
        step = Step(task, state.optimizer, process_group, plan, spec, at_once, observers)
        self._step = CompiledStep(step, self.settings.deterministic, observers)
        self._micro_batch_size = plan.micro_batch_size
        self.evaluator = None
        if task.data.eval:
            self.evaluator = ExactEvaluator(
                task, task.data.eval, process_group, plan.micro_batch_size, at_once, observers
            )

        self._saver = Saver(checkpoints, self.settings, process_group)
        finite_names = list(weights_that_must_be_finite(state.model))
        self._take_snapshot = functools.partial(state.snapshot, process_group, finite_names)
        self._survivor = Survivor(process_group, self._saver, checkpoints)
        self._speedometer = _Speedometer()
        self._reporter = futures.ThreadPoolExecutor(1, thread_name_prefix="reporter")
        # The reporter's thread touches this only while a step runs, and the loop only between.
        self._unreported: StepReport | None = None

    def run(self) -> bool:
        """Trains to the end, and returns True; or saves and returns False when told to stop."""
        with self._survivor:
            try:
                self._train()
            except Exception as error:
                try:
                    self._rescue(error)
                except RunError:  # Most likely for the same cause.
                    log.info("The steps since the last checkpoint could not be saved.")
                raise
        if not self.stop_agreed:
            log.info(self.reason_to_end())
        return not self.stop_agreed

    def _train(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._feed.close)
            for observer in self.observers:
                stack.enter_context(observer.watching())
            while self._go_on():
                self.train_step()
                self.process_group.between_steps()

    def _go_on(self) -> bool:
        """Saves and evaluates if that is due, and returns whether there is another step."""
        is_time_to_save = self._saver.between_steps()
        save_is_scheduled = self._saver.is_scheduled(self.progress.step)
        if not self.stop_agreed:
            if self.evaluation_is_scheduled() or self.reason_to_end():
                self._start_saving()  # Whatever ends the evaluation must not cost the training.
                self._saver.verify_and_start_writing()
                self.evaluate()
                self._start_saving()
            elif save_is_scheduled or (is_time_to_save and self.progress.step):
                self._start_saving(pauses=save_is_scheduled)

        # Ask again: the evaluation may have been stopped, or have reached the target.
        if self.stop_agreed or self.reason_to_end():
            self.save()
            return False
        return True

    def train_step(self) -> StepResult:
        progress, watchdog = self.progress, self.process_group.watchdog
        number = progress.step + 1
        for observer in self.observers:
            observer.before_step(number)

        started = time.perf_counter()
        is_first = self._speedometer.steps == 0  # It traces and compiles, which may take long.
        patience = watchdog.patient() if is_first else contextlib.nullcontext()
        with patience, advice.explaining(self.settings, self._micro_batch_size):
            self._step.trace()  # A batch that is too large for the memory must not be read at all.
            local_batches, input_error = self._feed.take()
            controls = self._controls(input_failed=input_error is not None)
            examples_left = self.settings.train_epochs * self.epoch_size - progress.position
            if controls.batch_size < examples_left and not input_error:
                self._feed.read_ahead()
            input_seconds = time.perf_counter() - started

            reporting = self._reporter.submit(self._report)  # The last step, while this one runs.
            try:
                result = self._run_graph(local_batches, controls)
            finally:
                futures.wait([reporting])

        status = result.status
        self.stop_agreed = bool(status.stop_requested)
        if status.input_failed:
            self.input_failed = True
            if progress.step > 0:
                self.save()
            self.process_group.share_error(input_error)  # It raises that error on every worker.
        can_lower_scale = self.settings.dtype == "fp16" and progress.loss_scale > 1
        stopping.check_step(result, number, controls.batch_size, can_lower_scale)

        if self.settings.dtype == "fp16":
            progress.adjust_loss_scale(overflowed=not status.gradient_is_finite)
        progress.step = number
        progress.position += controls.batch_size
        self.is_between_steps = True

        reporting.result()  # Only now, so that an observer's error does not cost the step.
        seconds = time.perf_counter() - started
        progress.examples_per_second = self._speedometer.add(controls.batch_size, seconds)
        self._unreported = StepReport(
            number=number,
            local_batches=local_batches,
            sums=result.sums,
            learning_rate=controls.learning_rate,
            was_applied=bool(status.applies),
            seconds=seconds,
            input_seconds=input_seconds,
            gradient=result.gradient,
        )
        if any(observer.must_know_now(number) for observer in self.observers):
            self._report()
        return result

    def _controls(self, input_failed: bool) -> Controls:
        settings, position = self.settings, self.progress.position
        left_in_epoch = self.epoch_size - position % self.epoch_size
        batch_size = min(settings.batch_size, left_in_epoch)
        start_epoch = position / self.epoch_size
        end_epoch = (position + batch_size) / self.epoch_size
        return Controls(
            batch_size=batch_size,
            learning_rate=learning_rate(settings, start_epoch, end_epoch),
            loss_scale=self.progress.loss_scale if settings.dtype == "fp16" else 1.0,
            stop_requested=self.process_group.watchdog.stop_requested,
            input_failed=input_failed,
        )

    def _run_graph(self, local_batches: Sequence[Batch], controls: Controls) -> StepResult:
        self.is_between_steps = False
        try:
            with self.process_group.watchdog.waiting():
                result = self._step.run(local_batches, controls)
        except tf.errors.OpError as error:
            self.is_between_steps = has_changed_nothing(error)
            raise
        self.is_between_steps = not result.status.applies
        if not self._survivor.can_trust_sums:
            raise tf.errors.AbortedError(None, None, "The step's sums cannot be trusted.")
        return result

    def evaluate(self) -> None:
        progress = self.progress
        self._pause()
        if self.evaluator is None or progress.evaluated_step == progress.step:
            return
        with self.state.as_evaluated():
            metrics = self.evaluator.run()
            if metrics is None:
                self.stop_agreed = True
                return
            score = stopping.score(self.task, metrics[self.task.monitor])
            progress.add_evaluation(metrics, score, is_scheduled=self.evaluation_is_scheduled())
            self.saved_step = None  # A checkpoint of this step lacks the evaluation.
            for observer in self.observers:
                observer.after_evaluation(metrics)

    def evaluation_is_scheduled(self) -> bool:
        epoch, offset = divmod(self.progress.position, self.epoch_size)
        return epoch > 0 and offset == 0 and epoch % self.settings.epochs_between_evals == 0

    def reason_to_end(self) -> str | None:
        return stopping.reason_to_end(self.task, self.progress, self.epoch_size)

    def save(self) -> None:
        """Returns once the checkpoint is durable."""
        self._start_saving()
        self._saver.finish()

    def _start_saving(self, pauses: bool = True) -> None:
        """`pauses` also logs the training metrics so far. A save by the clock must not do that."""
        if pauses:
            self._pause()
        self._report()
        if self.saved_step != self.progress.step:
            self._saver.start(self._take_snapshot)
            self.saved_step = self.progress.step

    def _rescue(self, error: Exception) -> None:
        """Saves what has been trained, if that is a whole step."""
        may_have_lost_a_peer = isinstance(error, tf.errors.OpError) and self.process_group.size > 1
        if (
            may_have_lost_a_peer
            and self.is_between_steps
            and self._survivor.save_if_asked(self.progress.step, self._take_snapshot)
        ):
            return
        is_agreed = isinstance(error, RunError) and error.on_every_worker
        if not (self.is_between_steps and (is_agreed or self.process_group.size == 1)):
            self._saver.finish_alone()
            return
        self._saver.finish()
        step, has_diverged = self.progress.step, isinstance(error, stopping.NotFinite)
        if step and self.saved_step != step:
            self._saver.start(self._take_snapshot, prunes=not has_diverged)
            self._saver.finish()
            caveat = " If its weights have diverged, remove it before you resume."
            log.info(f"Saved {self.checkpoints.path(step)}.{caveat if has_diverged else ''}")

    def _report(self) -> None:
        """Tells the observers of the last step, unless they know of it."""
        report, self._unreported = self._unreported, None
        if report:
            for observer in self.observers:
                observer.after_step(report)

    def _pause(self) -> None:
        self._report()
        for observer in self.observers:
            observer.on_pause()


class _Speedometer:
    """Examples a second. The first step compiles, so it counts only while it is the only one."""

    def __init__(self) -> None:
        self.steps = 0
        self._examples = 0
        self._seconds = 0.0

    def add(self, examples: int, seconds: float) -> float:
        self.steps += 1
        if self.steps == 1:
            return examples / seconds
        self._examples += examples
        self._seconds += seconds
        return self._examples / self._seconds
