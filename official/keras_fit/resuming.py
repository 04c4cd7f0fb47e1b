"""Brings a fit's data to where its checkpoint stands, and checks on the way that it is the same.

Arrays were compared whole. A dataset can only be read, so a fit notes the rows of each epoch, as
a hash that does not depend on their order. To resume, the dataset must give those rows again.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.errors import UserError
from official.keras_fit import identity
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.epochs import Epochs
from official.keras_fit.row_digest import RowDigest
from official.keras_fit.settings import FitSettings
from official.keras_fit.storage import Position, Storage
from official.keras_fit.tracing import Purpose
from official.migrate.v0_3 import fit_data

log = logging.getLogger(__name__)

_RANDOM_DATA = "(or on one that is augmented or sampled at random, without a seed)"


class ResumePoint(NamedTuple):
    """Where training goes on."""

    position: Position
    rest_of_epoch: Iterator[GlobalBatch] | None = None  # None at the start of an epoch.
    row_digest: RowDigest | None = None  # The rows of that epoch so far.


def catch_up(
    position: Position, storage: Storage, data: Mapping[Purpose, Epochs], settings: FitSettings
) -> ResumePoint:
    """Reads the data up to `position`. It may go back to the start of that epoch instead.

    Raises:
        UserError: The data is not that of the run.
    """
    reader = _Reader(position, settings)
    train = data["train"]
    for epoch in range(position.first_epoch, position.epoch):
        reader.pass_over_epoch(train, epoch)
    if "test" in data:
        reader.pass_over_validations(data["test"])
    if not position.batches:
        return ResumePoint(position)
    if position.is_epoch_trained:  # Only its validation is left.
        reader.pass_over_epoch(train, position.epoch)
        return ResumePoint(position, iter(()))

    batches = train.next_epoch()
    if reader.repeats_trained_batches(train, batches):
        return ResumePoint(position, batches, reader.row_digest)
    reader.abandon_epoch(train, batches)
    if (start := storage.go_back_to(position.step - position.batches)) is None:
        raise UserError(
            f"The data comes in another order than before, and {settings.model_dir} has no "
            "checkpoint from the start of the epoch to do it again from.",
            advice="Restore that order, or use a new model_dir.",
        )
    log.info(
        f"The data comes in another order than before, so epoch {start.epoch + 1} starts again. "
        "With a seed for its shuffling, a fit resumes in mid-epoch."
    )
    return ResumePoint(start)


def _must_read_all(data: Epochs, settings: FitSettings) -> bool:
    """Whether the next epoch depends on every element of this one, or must have the same bits."""
    is_in_our_order = data.are_arrays or data.is_source
    return data.steps is not None or (settings.deterministic and not is_in_our_order)


class _Reader:
    def __init__(self, position: Position, settings: FitSettings) -> None:
        self._position = position
        self._settings = settings
        self._compares = "data" not in settings.assume_same
        self._has_evidence = False  # Whether a whole epoch has been found the same.
        self.row_digest = RowDigest(keeps_rows=not position.epochs_read)

    def pass_over_epoch(self, data: Epochs, epoch: int) -> None:
        position = self._position
        read_all = _must_read_all(data, self._settings)
        before = position.epochs_read.get(str(epoch))
        compares = self._compares and not data.are_arrays
        # A source need not be read for its later epochs to come right, so one of them is enough.
        if compares and before and ((read_all and not data.is_source) or not self._has_evidence):
            may_be_cut_short = position.stop_training and len(position.epochs_read) == 1
            batches = itertools.islice(data.next_epoch(), before[0] if may_be_cut_short else None)
            self._check(RowDigest.of(batches).total() == before, "another dataset")
            self._has_evidence = True
        elif compares and self._ends_with_last_batch(epoch):
            self._check(self._is_last_batch(data.next_epoch()), "another dataset")
        else:
            data.skip_epoch(read_all)

    def pass_over_validations(self, data: Epochs) -> None:
        before = self._position.validation_read
        for number in range(self._position.validations):
            if number == 0 and before and self._compares:
                now = RowDigest.of(data.next_epoch()).total()
                self._check(now == before, "another dataset to validate on")
            else:
                data.skip_epoch(read_all=_must_read_all(data, self._settings))
            data.reset()

    def repeats_trained_batches(self, data: Epochs, batches: Iterator[GlobalBatch]) -> bool:
        """Reads as many batches as the epoch has trained, and returns whether it was on these."""
        position = self._position
        trained = itertools.islice(batches, position.batches)
        if data.are_arrays or (data.is_source and (self._has_evidence or not self._compares)):
            self.row_digest = RowDigest.restored(position.reading, position.first_rows)
            _exhaust(trained)
            return True
        if position.last_batch:
            is_repeated = self._is_last_batch(self.row_digest.noting(trained))
            self._check(is_repeated or not self._compares, "another dataset")
            return is_repeated
        _exhaust(self.row_digest.noting(trained))
        is_repeated = self.row_digest.total() == position.reading
        self._check(is_repeated or not data.is_source, "another source")  # It has no other order.
        return is_repeated

    def abandon_epoch(self, data: Epochs, rest: Iterator[GlobalBatch]) -> None:
        """Leaves `data` ready to give this epoch again."""
        position = self._position
        if data.is_generator and data.steps is None:
            raise UserError(
                "The generator gives other batches than before, and cannot give the epoch again.",
                advice="Give its shuffling a seed, or use a new model_dir.",
            )
        if self._compares and not self._has_evidence:  # The trained rows must at least be in it.
            _exhaust(self.row_digest.noting(rest))
            trained, now = position.first_rows, self.row_digest.rows()
            if not isinstance(trained, np.ndarray) or now is None:
                raise self._refusal("another dataset")
            self._check(bool(np.isin(trained, now).all()), "another dataset")
        if data.steps and (data.is_generator or position.epoch > position.first_epoch):
            _exhaust(rest)
        else:
            data.rewind()

    def _ends_with_last_batch(self, epoch: int) -> bool:
        """Whether the checkpoint is of 0.3.0, which noted only the last batch, and ends here."""
        position = self._position
        return bool(position.last_batch) and not position.batches and epoch == position.epoch - 1

    def _is_last_batch(self, batches: Iterable[GlobalBatch]) -> bool:
        return fit_data.ends_with((batch.fields for batch in batches), self._position.last_batch)

    def _check(self, is_same: bool, what: str) -> None:
        if not is_same:
            raise self._refusal(what)

    def _refusal(self, what: str) -> UserError:
        folder = Path(str(self._settings.model_dir))
        return identity.refusal(folder, f"a run on {what} {_RANDOM_DATA}", "data")


def _exhaust(batches: Iterable[GlobalBatch]) -> None:
    for _ in batches:
        pass
