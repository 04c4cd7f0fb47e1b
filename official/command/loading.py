"""Loads a job's data on every worker, and checks that it suits the run and the mode."""

import contextlib
import dataclasses
import logging

from official.command import agreement, bad_examples
from official.command.job import Job
from official.datasets import progress, sharing, vintage
from official.datasets.source import Source
from official.errors import UserError
from official.outputs.config import DataIdentity
from official.training.task import Data, Facts

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoadedData:
    data: Data
    identity: DataIdentity
    skipped: list[str]  # The examples that could not be read, by name.


def known_facts(job: Job) -> Facts | None:
    """The facts of the weights that the job starts from, if the data must fit those."""
    if job.config:
        return job.config.data.facts
    if not job.settings.needs_weights:
        return None
    return job.team.on_chief(lambda: job.task_class.pretrained_facts(job.settings))


def load_data(job: Job) -> LoadedData:
    settings, team = job.settings, job.team
    data, skipped = _read_as_the_run_did(job)

    # Data with no split of its own is evaluated whole, unless this run trained on a part of it.
    is_own_data = job.config is not None and job.config.data.eval == _describe(data.eval)
    if settings.mode == "eval" and data.unsplit and not is_own_data:
        skipped = []
        whole = skip_unreadable(job, data.unsplit, skipped)
        data = dataclasses.replace(data, train=None, eval=whole, how_split="")

    identity = team.together(lambda: _identify(data))
    if settings.mode == "train" and settings.skips_bad_examples and data.train:
        data, identity = _skip_in_training(job, data, identity, skipped)
    agreement.check_same(team, vars(identity), "Give every worker the same data.")
    _check_usable(job, data, identity)
    if settings.mode == "train":
        bad_examples.look_ahead(job, data.eval)
    return LoadedData(data, identity, skipped)


def _read_as_the_run_did(job: Job) -> tuple[Data, list[str]]:
    """A run of 0.2.0 gets that release's readers for its own data, and today's for any other."""
    if job.config is None or not job.reads_as_0_2:
        return _read(job, as_0_2=False)
    if job.settings.mode == "train":
        return _read(job, as_0_2=True)
    with contextlib.suppress(UserError):
        data, skipped = _read(job, as_0_2=True)
        if job.team.on_chief(lambda: _describe(data.eval)) == job.config.data.eval:
            return data, skipped
    return _read(job, as_0_2=False)


def _read(job: Job, as_0_2: bool) -> tuple[Data, list[str]]:
    """Returns the data, and the names of the examples that were left out as unreadable."""
    settings, team = job.settings, job.team
    known = known_facts(job)

    def load() -> Data:
        with sharing.among(team), progress.shown(team.is_chief), vintage.of_0_2(as_0_2):
            return job.task_class.load_data(settings, known)

    data = team.together(load)
    skipped: list[str] = []
    if settings.skips_bad_examples:
        train = None if settings.mode == "eval" else data.train
        if settings.mode != "train":
            train = skip_unreadable(job, train, skipped)
        held_out = skip_unreadable(job, data.eval, skipped)
        data = dataclasses.replace(data, train=train, eval=held_out)
    return data, skipped


def skip_unreadable(job: Job, source: Source | None, skipped: list[str]) -> Source | None:
    if not (source and job.settings.skips_bad_examples):
        return source
    return bad_examples.without(source, bad_examples.find(job, source, skipped))


def _skip_in_training(
    job: Job, data: Data, identity: DataIdentity, skipped: list[str]
) -> tuple[Data, DataIdentity]:
    """A resumed run keeps its order of examples, whichever have gone bad since."""
    assert data.train is not None
    names: list[str] = []
    left_out = bad = bad_examples.find(job, data.train, names)
    skipped[:0] = names
    description = _describe(bad_examples.without(data.train, bad))
    if job.config and description != job.config.data.train:
        before = job.config.data
        if _is_same_but_for(bad, data.train, before):
            left_out, description = before.left_out, before.train
    identity = dataclasses.replace(identity, train=description, left_out=left_out)
    train = bad_examples.with_stand_ins(data.train, left_out, bad)
    return dataclasses.replace(data, train=train), identity


def _is_same_but_for(bad: list[int], source: Source, before: DataIdentity) -> bool:
    now = _describe(bad_examples.without(source, before.left_out))
    if now == before.train:
        return True
    # A digest may cover what only the image tells, such as the size of a box in YOLO's format.
    has_same_count = str(now).split()[0] == str(before.train).split()[0]
    if has_same_count and set(bad) - set(before.left_out):
        log.warning("With those skipped, only the number of examples can be compared to the run's.")
        return True
    return False


def _check_usable(job: Job, data: Data, identity: DataIdentity) -> None:
    settings = job.settings
    trains = settings.mode == "train"
    if trains and not data.train:
        raise UserError(f"There are no training examples in {data.description}.")
    if settings.mode == "eval" and not data.eval:
        raise UserError(f"There are no evaluation examples in {data.description}.")
    stops_early = settings.stop_threshold is not None or settings.early_stopping_patience
    if stops_early and not data.eval:
        raise UserError(
            f"Stopping early needs examples to evaluate, and {data.description} has none."
        )
    before = job.config.data.train if job.config else None
    if trains and before and before != identity.train:
        raise UserError(
            f"This run trains on {before}, but the data is now {identity.train}, so it cannot "
            "resume at the same example. Restore the data, or use a new --model_dir."
        )


def _identify(data: Data) -> DataIdentity:
    return DataIdentity(_describe(data.train), _describe(data.eval), data.facts)


def _describe(source: Source | None) -> str | None:
    return f"{len(source):,} examples (digest {source.fingerprint()[:12]})" if source else None
