"""Gives a job its data: what the task finds, as the manifest of the job's weights divides it."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from official import files
from official.command.data import bad_examples, changed_data, reading, stored_run
from official.command.data.reading import Found
from official.command.data.stored_run import StoredRun
from official.command.job import Job
from official.datasets import file_hashes
from official.errors import UserError
from official.migrate import manifests
from official.outputs.config import DataIdentity
from official.run import manifest, selection
from official.run.manifest import Manifest
from official.run.selection import ChangedData, Selection
from official.training.task import Data, Facts

log = logging.getLogger(__name__)

_FILE_HASHES = ".file-hashes"


@dataclasses.dataclass(frozen=True)
class Choice:
    """What the chief has chosen, and has told every worker as JSON. See `Selection`."""

    train: list[int]
    eval: list[int]
    trained_on_eval: bool | None
    not_trained: list[list[str]]
    not_scored: list[list[str]]
    added: int
    train_digest: str | None  # As `manifest.describe` gives it.
    eval_digest: str | None
    is_monitored: bool  # Whether the weights' run was evaluated on any of `eval` as it trained.
    is_same_eval: bool  # Whether that was on just these.


@dataclasses.dataclass(frozen=True)
class LoadedData:
    data: Data
    choice: Choice
    skipped: list[str]  # The examples that could not be read, by name.
    manifest: Manifest | None  # Only the chief has it.
    run: StoredRun | None
    hash_table: file_hashes.Table = dataclasses.field(default_factory=file_hashes.Table)

    @property
    def identity(self) -> DataIdentity:
        digests = self.choice.train_digest, self.choice.eval_digest
        return DataIdentity(*digests, self.data.facts, by_checksums=self.hash_table.by_checksums)


def known_facts(job: Job) -> Facts | None:
    """The facts of the weights that the job starts from, if the data must fit those."""
    if job.config:
        return job.config.data.facts
    if not job.settings.needs_weights:
        return None
    return job.process_group.on_chief(lambda: job.task_class.pretrained_facts(job.settings))


def load_data(job: Job) -> LoadedData:
    _list_data_once(job)
    table = file_hashes.Table.read(job.folder / _FILE_HASHES)
    with file_hashes.also_using(table):
        known = known_facts(job)
        run = stored_run.find(job)
        # Hashes of two kinds could not be compared, so weights keep the kind that they began with.
        in_bucket = files.in_bucket(job.settings.data_dir)
        table.by_checksums = run.config.data.by_checksums if run and run.has_manifest else in_bucket
        if job.settings.mode == "eval":
            loaded = _for_evaluation(job, run, _read_to_evaluate(job, run, known))
        else:
            loaded = _for_training(job, run, known)
    _check_usable(job, loaded.data)
    if job.settings.mode == "train":
        bad_examples.look_ahead(job, loaded.data.eval)
    return dataclasses.replace(loaded, hash_table=table)


def load_test_split(job: Job, trained: LoadedData, run: StoredRun) -> LoadedData:
    """Returns what `--mode eval` would load, for a job that has just trained `run`."""
    job = dataclasses.replace(job, settings=dataclasses.replace(job.settings, mode="eval"))
    with file_hashes.also_using(trained.hash_table):
        return _for_evaluation(job, run, reading.read(job, job.settings, trained.data.facts))


def store_manifest(job: Job, loaded: LoadedData) -> None:
    """On the chief: writes the manifest that the job's run has from now on."""
    assert loaded.manifest is not None
    run = loaded.run if job.config else None
    is_stored = run and run.manifest and not run.is_rebuilt and loaded.manifest.equals(run.manifest)
    if not is_stored:
        loaded.manifest.write(job.folder)
    loaded.hash_table.write(job.folder / _FILE_HASHES)


def _list_data_once(job: Job) -> None:
    """The chief lists a bucket for all workers, so that all read the same versions."""
    folder, process_group = job.settings.data_dir, job.process_group
    if folder and files.in_bucket(folder):
        own = process_group.together(
            lambda: files.listing_for_others(folder) if process_group.is_chief else b""
        )
        files.forget_listings()  # An elastic job has listed it before.
        files.take_listing(folder, process_group.gather_bytes(own)[0])


def _for_training(job: Job, run: StoredRun | None, known: Facts | None) -> LoadedData:
    """Also for `--mode inspect`, which shows what training would get."""
    settings = job.settings
    own_run = run if job.config else None
    if own_run and settings.mode == "train" and not own_run.has_manifest:
        raise changed_data.without_manifest(job, own_run)
    found = _read_to_train(job, own_run, known)
    examples, skipped = found.examples, list[str]()
    is_bad = reading.find_bad(job, settings, examples, skipped)

    def select() -> Selection:
        if own_run and own_run.manifest and examples.pool:
            try:
                return selection.for_resuming(examples.manifest, is_bad, own_run.manifest)
            except ChangedData as error:
                if settings.mode == "train":
                    raise changed_data.explained(error, job, examples.pool) from None
                log.warning(error)
        origin = run.as_origin(settings) if run else None
        return selection.for_new_run(_as_far_as_known(found, run), is_bad, origin)

    choice, selected = _chosen_by_chief(job, run, select)
    train_rows = np.array(choice.train, int)
    train = examples.to_train(train_rows)
    if train:
        train = bad_examples.with_stand_ins(train, is_bad[train_rows])
    evaluated = examples.to_evaluate(np.array(choice.eval, int))
    data = dataclasses.replace(found.data, train=train, eval=evaluated)
    return LoadedData(data, choice, skipped, selected, run)


def _read_to_train(job: Job, own_run: StoredRun | None, known: Facts | None) -> Found:
    settings = job.settings
    if own_run is None:
        return reading.read(job, settings, known)
    search = manifests.search_of(own_run.config.data)
    stored = own_run.manifest
    if job.process_group.on_chief(
        lambda: stored is not None and bool(stored.has("held_out").any())
    ):
        return reading.read(job, settings, known, search)

    # The run has trained on all of its training data, so it is too late to hold any out.
    found = reading.read(job, reading.without_early_stopping(settings), known, search)
    if found.data.eval_is_test and settings.stops_early:
        test = found.examples.manifest.of("eval")
        # Only a run of an earlier release can have done that.
        has_gone_by_it = job.process_group.on_chief(
            lambda: own_run.stops_early and own_run.was_evaluated_on(test, settings)
        )
        if not has_gone_by_it:
            raise UserError(
                "This run cannot stop early: it has trained on all of its training data, and a "
                "test split must not decide.",
                advice="Add a val split, give --early_stopping_patience 0 and no "
                "--stop_threshold, or use a new --model_dir.",
            )
    return found


def _read_to_evaluate(job: Job, run: StoredRun | None, known: Facts | None) -> Found:
    """A run gets the search of its release for its own data, and today's for any other."""
    if job.config and run and (search := manifests.search_of(run.config.data)):
        with contextlib.suppress(UserError):
            found = reading.read(job, job.settings, known, search)
            entries = found.examples.manifest.entries
            if job.process_group.on_chief(
                lambda: run.has_data_dir_of(job.settings) or run.has_met(entries)
            ):
                return found
    found = reading.read(job, job.settings, known)
    if run and run.has_data_dir_around(job.settings):
        return reading.as_part_of(found, job, run.config)
    return found


def _for_evaluation(job: Job, run: StoredRun | None, found: Found) -> LoadedData:
    settings = job.settings
    is_unsplit = found.data.unsplit is not None

    def select() -> Selection:
        origin = run.as_origin(settings) if run else None
        selected = selection.for_evaluation(_as_far_as_known(found, run), origin, is_unsplit)
        if run and is_unsplit and run.has_data_dir_of(settings) and not selected.knows_the_data:
            raise changed_data.unknown_hold_out(run)
        return selected

    choice, selected = _chosen_by_chief(job, run, select)
    source, skipped = found.examples.to_evaluate(np.array(choice.eval, int)), list[str]()
    if source and settings.skips_bad_examples:
        source = bad_examples.without(source, bad_examples.find(job, source, skipped))
    is_whole = len(choice.eval) == len(found.examples.manifest.entries)
    how_split = "" if is_whole or not is_unsplit else "the part that the weights have not seen"
    data = dataclasses.replace(found.data, train=None, eval=source, how_split=how_split)
    return LoadedData(data, choice, skipped, selected, run)


def _as_far_as_known(found: Found, run: StoredRun | None) -> Manifest:
    is_complete = run is None or run.has_manifest
    return dataclasses.replace(found.examples.manifest, is_complete=is_complete)


def _chosen_by_chief(
    job: Job, run: StoredRun | None, select: Callable[[], Selection]
) -> tuple[Choice, Manifest | None]:
    """Only the chief has the stored manifest, so it selects for all."""
    selected = job.process_group.together(lambda: select() if job.process_group.is_chief else None)

    def as_json() -> dict[str, Any]:
        assert selected is not None
        evaluated = selected.evaluated
        monitored = run.monitored if run else None
        return {
            "train": selected.train.tolist(),
            "eval": selected.eval.tolist(),
            "trained_on_eval": selected.trained_on_eval,
            "not_trained": selected.not_trained,
            "not_scored": selected.not_scored,
            "added": selected.added,
            "train_digest": manifest.describe(selected.manifest.of("train")),
            "eval_digest": manifest.describe(evaluated),
            "is_monitored": run is not None and run.was_evaluated_on(evaluated, job.settings),
            "is_same_eval": monitored is not None and monitored.digest() == evaluated.digest(),
        }

    return Choice(**job.process_group.on_chief(as_json)), selected.manifest if selected else None


def _check_usable(job: Job, data: Data) -> None:
    settings = job.settings
    if settings.mode == "train" and not data.train:
        raise UserError(f"There are no training examples in {data.description}.")
    if settings.mode == "eval" and not data.eval:
        raise UserError(f"There are no evaluation examples in {data.description}.")
    if settings.stops_early and not data.eval:
        raise UserError(
            f"Stopping early needs examples to evaluate, and {data.description} has none."
        )
