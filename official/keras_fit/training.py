"""The epochs of a fit, in the order in which Keras's own goes through them."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator

import keras

from official import errors
from official.engine.saving import Saver
from official.engine.stopping import NotFinite
from official.errors import RunError, Stopped, UserError
from official.internals import keras_hooks
from official.keras_fit.audit import Audit
from official.keras_fit.driver import Driver, InputFailed, Logs, Numbered
from official.keras_fit.resuming import ResumePoint
from official.keras_fit.row_digest import RowDigest
from official.keras_fit.storage import Storage

log = logging.getLogger(__name__)


class Training:
    """Trains from a resume point, whose position it moves.

    Args:
        driver: It runs the batches.
        callbacks: With a `History` among them.
        resume_point: That of a new fit, or what `resuming.catch_up` has returned.
        storage: What the checkpoints hold, or None if nothing is saved.
        saver: Writes them. It is None just if `storage` is.
        validation_freq: As for Keras.
        validate_through: Calls the function that validates, through any override of `evaluate`.
    """

    def __init__(
        self,
        driver: Driver,
        callbacks: keras.callbacks.CallbackList,
        resume_point: ResumePoint,
        storage: Storage | None,
        saver: Saver | None,
        validation_freq: int | Collection[int],
        validate_through: Callable[[Callable[..., Logs]], Logs],
    ) -> None:
        self._driver = driver
        self._model = driver.model
        self._settings = driver.settings
        self._weights = driver.weights
        self._data = driver.data["train"]
        self._callbacks = callbacks
        self._position = resume_point.position
        self._rest_of_epoch = resume_point.rest_of_epoch
        self._storage = storage
        self._saver = saver
        self._validation_freq = validation_freq
        self._validate_through = validate_through
        self._audit = Audit(self._model, self._settings) if self._settings.audit else None
        # A resume compares a dataset with the rows that it has given.
        self._notes_rows = storage is not None and not self._data.are_arrays
        self._row_digest = resume_point.row_digest or self._new_row_digest()
        self._overdue_step: int | None = None  # The one to save because of the time.

    def run(self, epochs: int) -> None:
        """Whatever ends it, the user's model has the last weights that the workers can give."""
        try:
            self._begin()
            self._train(epochs)
        except InputFailed:
            self._save()
            raise
        except Exception as error:
            if isinstance(error, NotFinite) or not isinstance(error, RunError):  # The workers live.
                self._driver.drop_answers()
                self._weights.fetch()
            if isinstance(error, NotFinite):  # These weights may have diverged.
                self._save(prunes=False)
            raise

    def _train(self, epochs: int) -> None:
        position, model = self._position, self._model
        while position.epoch < epochs and not self._has_reached_limit():
            if model.stop_training and not position.batches:
                break
            self._train_epoch()
            if self._has_reached_limit() and position.batches != self._data.steps_per_epoch:
                break
            self._end_row_digest()
            self._save()  # Whatever fails in the validation or a callback must not cost the epoch.
            logs = dict(position.logs)
            if self._validation_is_due():
                validated = self.validate(self._callbacks)
                logs |= {f"val_{name}": value for name, value in validated.items()}
                position.validations += 1
            with self._weights.current():
                self._callbacks.on_epoch_end(position.epoch, logs)
            position.epoch += 1
            position.batches = 0
            position.is_epoch_trained = False
            position.logs = logs
            self._save()
        if self._has_reached_limit():
            self._save()
        if self._saver:
            self._saver.finish()
        with self._weights.current():
            if epochs > 0 and isinstance(model.optimizer, keras.Optimizer):
                # It puts in the averaged weights of `use_ema`.
                model.optimizer.finalize_variable_values(model.trainable_weights)
            self._callbacks.on_train_end(position.logs or None)

    def _begin(self) -> None:
        model, position = self._model, self._position
        model.stop_training = False
        model.predict_function = model.test_function = None  # `Weights` must see them traced.
        for callback in self._callbacks.callbacks:
            if position.step and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        with self._weights.current():
            self._callbacks.on_train_begin()
            if self._storage:
                self._storage.note_start()
            if self._storage and self._storage.has_read:
                log.info(f"Resuming at step {position.step}.")
                self._storage.restore()
                model.stop_training = position.stop_training
        if not position.step and (epoch := keras_hooks.restored_epoch(model)):
            position.epoch = position.first_epoch = epoch
        if self._notes_rows and not position.step:  # The first epoch too may be done again.
            self._save(even_untrained=True)

    def _new_row_digest(self) -> RowDigest:
        return RowDigest(keeps_rows=not self._position.epochs_read)

    def _end_row_digest(self) -> None:
        position = self._position
        # An epoch that a callback has cut short counts only for want of a whole one.
        is_of_use = not (self._model.stop_training and position.epochs_read)
        if self._notes_rows and is_of_use and not position.is_epoch_trained:
            position.epochs_read[str(position.epoch)] = self._row_digest.total()
        position.is_epoch_trained = True
        self._row_digest = self._new_row_digest()

    def _train_epoch(self) -> None:
        position, optimizer = self._position, self._model.optimizer
        with self._weights.current():
            self._model.reset_metrics()
            self._callbacks.on_epoch_begin(position.epoch)
            if self._storage and position.batches:  # The callbacks have begun this epoch before.
                self._storage.restore()
        if self._model.optimizer is not optimizer:
            raise UserError(
                "A callback has compiled the model anew.", advice="Call `fit` for each stage."
            )

        def pauses_before(item: Numbered) -> bool:
            step = item.step - 1
            if self._saver and self._saver.between_steps():
                self._overdue_step = step
            return self._save_is_due(step) or bool(self._audit)

        steps = self._driver.run("train", self._rest(), self._callbacks, pauses_before)
        try:
            for batch, logs, result in steps:
                if self._notes_rows:
                    self._row_digest.add(batch)
                position.logs = logs
                position.batches += 1
                position.step += 1
                if self._audit:
                    self._weights.fetch()
                    self._audit.add(position.step, batch, logs, result)
                if self._save_is_due(position.step):
                    self._save()
        except NotFinite as error:
            callbacks = self._callbacks.callbacks
            if not any(
                isinstance(callback, keras.callbacks.TerminateOnNaN) for callback in callbacks
            ):
                raise
            log.warning(error)
            position.logs = position.logs | {"loss": float("nan")}
            with self._weights.current():
                self._callbacks.on_train_batch_end(position.batches, position.logs)
        else:
            self._weights.fetch()
            position.logs = keras_hooks.final_logs(self._model, position.logs)
        self._stop_if_asked()
        with self._weights.current():
            self._data.finish_epoch()

    def _rest(self) -> Iterator[Numbered]:
        """Yields the epoch's batches that are still to be trained."""
        position = self._position
        batches, self._rest_of_epoch = self._rest_of_epoch, None
        if batches is None:
            batches = self._data.next_epoch()
        limit = self._settings.max_train_steps
        left = None if limit is None else limit - position.step
        indices = itertools.count(position.batches)
        steps = itertools.count(position.step + 1)
        yield from map(Numbered, indices, steps, itertools.islice(batches, left))

    def validate(self, callbacks: keras.callbacks.CallbackList) -> Logs:
        position, data = self._position, self._driver.data["test"]
        is_noted = self._storage and not (data.are_arrays or position.validations)
        row_digest = RowDigest() if is_noted else None
        logs = self._validate_through(lambda **_: self._driver.test(callbacks, row_digest))
        self._stop_if_asked()  # A resume starts with this validation again.
        if row_digest and not self._model.stop_evaluating:
            position.validation_read = row_digest.total()
        return logs

    def is_chosen_by_validation(self) -> bool:
        """Whether early stopping has ended the fit, or has put the best weights back."""
        return any(
            isinstance(callback, keras.callbacks.EarlyStopping)
            and callback.monitor.startswith("val_")
            and (self._model.stop_training or callback.restore_best_weights)
            for callback in self._callbacks.callbacks
        )

    def _validation_is_due(self) -> bool:
        epoch, frequency = self._position.epoch + 1, self._validation_freq
        is_due = epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency
        return is_due and "test" in self._driver.data

    def _has_reached_limit(self) -> bool:
        limit = self._settings.max_train_steps
        return limit is not None and self._position.step >= limit

    def _save_is_due(self, step: int) -> bool:
        if self._saver is None:
            return False
        return self._saver.is_scheduled(step) or step == self._overdue_step

    def _stop_if_asked(self) -> None:
        if self._driver.signals.stop_requested:
            self._save()
            step = self._position.step
            if not self._saver:
                raise Stopped(f"Stopped at step {step}. The model has the weights of that step.")
            self._saver.finish()
            stop = errors.stopped_and_saved(step)
            stop.advice = errors.call_again(self._settings.model_dir)
            raise stop

    def _save(self, prunes: bool = True, even_untrained: bool = False) -> None:
        self._weights.fetch()
        position = self._position
        if not (self._storage and self._saver and (position.step or even_untrained)):
            return
        if self._notes_rows:
            position.reading = self._row_digest.total()
            position.first_rows = self._row_digest.rows()
        position.last_batch = ""
        position.stop_training = bool(self._model.stop_training)
        keeps_epoch_start = self._notes_rows
        take_snapshot = functools.partial(self._storage.snapshot, position, keeps_epoch_start)
        self._saver.start(take_snapshot, prunes)
