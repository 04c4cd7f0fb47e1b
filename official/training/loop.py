"""The loop of a task: its data in epochs, a schedule, evaluations and checkpoints."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from official.datasets.order import Plan
from official.datasets.pipeline import ShareReader
from official.distribute.team import Team
from official.errors import RunError
from official.outputs.checkpoints import Checkpoints
from official.training import stopping
from official.training.compiled_step import CompiledStep
from official.training.evaluation import ExactEvaluator
from official.training.feed import Feed
from official.training.observer import Observer
from official.training.optimizer import learning_rate
from official.training.saving import Saver
from official.training.state import State
from official.training.step import Controls, Step
from official.training.step_loop import NextStep, NotFinite, StepLoop
from official.training.task import Task

log = logging.getLogger(__name__)


class TrainingLoop(StepLoop):
    """Trains `state` from where it stands.

    Args:
        task: The model, its data and its loss.
        state: The weights, the optimizer and the progress, all of which the loop changes.
        team: The workers, and this one's replicas.
        plan: How a global batch is cut into micro-batches and shares.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        checkpoints: Where the chief saves.
        is_saved: Whether `state` is in a checkpoint already.
        observers: They are told of each step and evaluation, in this order.
    """

    def __init__(
        self,
        task: Task[Any],
        state: State,
        team: Team,
        plan: Plan,
        parallel_micro_batches: int,
        checkpoints: Checkpoints,
        is_saved: bool,
        observers: Sequence[Observer] = (),
    ) -> None:
        assert task.data.train is not None and state.optimizer is not None
        super().__init__(task, state.progress, team, plan.micro_batch_size, observers)
        self.state = state
        self.checkpoints = checkpoints
        self.epoch_size = len(task.data.train)
        self.readers = [
            ShareReader(
                task.data.train,
                plan,
                replica,
                seed=self.settings.seed,
                shuffle=True,
                position=self.progress.position,
                epochs=self.settings.train_epochs,
            )
            for replica in team.replica_ids
        ]
        self._feed = Feed(self.readers, team.devices)
        self._last_position = self.settings.train_epochs * self.epoch_size
        spec = self.readers[0].spec
        step = Step(task, state.optimizer, team, plan, spec, parallel_micro_batches, observers)
        self._step = CompiledStep(step, self.settings.deterministic, observers)
        self.evaluator = None
        if task.data.eval:
            self.evaluator = ExactEvaluator(
                task, task.data.eval, team, plan.micro_batch_size, parallel_micro_batches, observers
            )
        self._keep = self.settings.keep_checkpoints
        self._saver = Saver(state, team, checkpoints)
        self.saved_step = self.progress.step if is_saved else None  # It may still be being written.

    def run(self) -> bool:
        """Trains to the end, and returns True; or saves and returns False when told to stop."""
        try:
            super().run()
        except Exception as error:
            try:
                self._rescue(error)
            except RunError:  # Most likely for the same cause.
                log.info("The steps since the last checkpoint could not be saved.")
            raise
        if not self.stop_agreed:
            log.info(self.reason_to_end())
        return not self.stop_agreed

    def _rescue(self, error: Exception) -> None:
        """Saves what has been trained, if that is a whole step and all workers know of `error`."""
        is_agreed = isinstance(error, RunError) and error.on_every_worker
        if not (self.is_between_steps and (is_agreed or self.team.size == 1)):
            self._saver.finish_alone()
            return
        self._saver.finish()
        step, has_diverged = self.progress.step, isinstance(error, NotFinite)
        if step and self.saved_step != step:
            self._saver.start(keep=sys.maxsize if has_diverged else self._keep)
            self._saver.finish()
            caveat = " If its weights have diverged, remove it before you resume."
            log.info(f"Saved {self.checkpoints.path(step)}.{caveat if has_diverged else ''}")

    def _go_on(self) -> bool:
        is_time_to_save = self._saver.between_steps(self.settings.checkpoint_every_seconds)
        if not self.stop_agreed:
            if self.evaluation_is_scheduled() or self.reason_to_end():
                self._start_saving()  # Whatever ends the evaluation must not cost the training.
                self._saver.verify_and_start_writing()
                self.evaluate()
                self._start_saving()
            elif self._save_is_scheduled() or (is_time_to_save and self.progress.step):
                self._start_saving(pauses=self._save_is_scheduled())
        # Ask again: the evaluation may have been stopped, or have reached the target.
        if self.stop_agreed or self.reason_to_end():
            self.save()
            return False
        return True

    def _next_step(self) -> NextStep:
        self._step.trace()  # A batch that is too large for the memory must not be read at all.
        shares, input_error = self._feed.take()
        controls = self._controls(input_failed=input_error is not None)
        is_last = self.progress.position + controls.batch_size == self._last_position
        if not (is_last or input_error):
            self._feed.read_ahead()
        return NextStep(self._step, shares, controls, input_error)

    def _controls(self, input_failed: bool) -> Controls:
        settings, position = self.settings, self.progress.position
        left_in_epoch = self.epoch_size - position % self.epoch_size
        batch_size = min(settings.batch_size, left_in_epoch)
        start_epoch = position / self.epoch_size
        end_epoch = (position + batch_size) / self.epoch_size
        return Controls(
            batch_size=batch_size,
            learning_rate=learning_rate(settings, start_epoch, end_epoch),
            loss_scale=self._loss_scale,
            stop_requested=self.team.watchdog.stop_requested,
            input_failed=input_failed,
        )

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

    def save(self) -> None:
        """Returns once the checkpoint is durable."""
        self._start_saving()
        self._saver.finish()

    def _start_saving(self, pauses: bool = True) -> None:
        """A pause ends a record of the training metrics, which must not depend on the clock."""
        if pauses:
            self._pause()
        self._report()
        if self.saved_step != self.progress.step:
            self._saver.start(self._keep)
            self.saved_step = self.progress.step

    def evaluation_is_scheduled(self) -> bool:
        epoch, offset = divmod(self.progress.position, self.epoch_size)
        return epoch > 0 and offset == 0 and epoch % self.settings.epochs_between_evals == 0

    def _save_is_scheduled(self) -> bool:
        step = self.progress.step
        return step > 0 and step % self.settings.checkpoint_every_steps == 0

    def reason_to_end(self) -> str | None:
        return stopping.reason_to_end(self.task, self.progress, self.epoch_size)
