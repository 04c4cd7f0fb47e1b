"""The loop of a task: its data in epochs, a schedule, evaluations and checkpoints."""

import logging
from collections.abc import Sequence
from typing import Any

from official.datasets.order import Plan
from official.datasets.pipeline import ShareReader
from official.distribute.team import Team
from official.outputs.checkpoints import Checkpoints
from official.training import stopping
from official.training.compiled_step import CompiledStep
from official.training.evaluation import ExactEvaluator
from official.training.feed import Feed
from official.training.observer import Observer
from official.training.optimizer import learning_rate
from official.training.state import State
from official.training.step import Controls, Step
from official.training.step_loop import NextStep, StepLoop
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
        self._step = CompiledStep(step, warns_of_races=self.settings.deterministic)
        self.evaluator = None
        if task.data.eval:
            self.evaluator = ExactEvaluator(
                task, task.data.eval, team, plan.micro_batch_size, parallel_micro_batches
            )
        self.saved_step = self.progress.step if is_saved else None

    def run(self) -> bool:
        """Trains to the end, and returns True; or saves and returns False when told to stop."""
        super().run()
        if not self.stop_agreed:
            log.info(self.reason_to_end())
        return not self.stop_agreed

    def _go_on(self) -> bool:
        if not self.stop_agreed:
            if self.evaluation_is_scheduled() or self.reason_to_end():
                self.evaluate()
                self.save()
            elif self._save_is_scheduled():
                self.save()
        # Ask again: the evaluation may have been stopped, or have reached the target.
        if self.stop_agreed or self.reason_to_end():
            self.save()
            return False
        return True

    def _next_step(self) -> NextStep:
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
        self._pause()
        if self.saved_step == self.progress.step:
            return
        self.state.check_agreement(self.team)
        self.team.on_chief(self._write_checkpoint)
        self.saved_step = self.progress.step

    def _write_checkpoint(self) -> None:
        keep, best_step = self.settings.keep_checkpoints, self.progress.best_step
        self.checkpoints.save(self.progress.step, self.state.to_bytes(), keep, best_step)

    def evaluation_is_scheduled(self) -> bool:
        epoch, offset = divmod(self.progress.position, self.epoch_size)
        return epoch > 0 and offset == 0 and epoch % self.settings.epochs_between_evals == 0

    def _save_is_scheduled(self) -> bool:
        step = self.progress.step
        return step > 0 and step % self.settings.checkpoint_every_steps == 0

    def reason_to_end(self) -> str | None:
        return stopping.reason_to_end(self.task, self.progress, self.epoch_size)
