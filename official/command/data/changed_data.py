"""What a user is told, and can do, when a run's data is no longer what it was."""

import itertools
import os
import shlex

import numpy as np

from official import files
from official.command.data.stored_run import StoredRun
from official.command.job import Job
from official.datasets.order import epoch_order
from official.datasets.pipeline import find_fault
from official.datasets.source import Source
from official.errors import UserError
from official.run import manifest
from official.run.manifest import Manifest
from official.run.selection import ChangedData
from official.training.optional_flags import PretrainedFlags


def explained(error: ChangedData, job: Job, pool: Source) -> UserError:
    """A file that has gone bad has a way on of its own, which is --skip_bad_files."""
    faults = (find_fault(pool, row) for row in error.rows.tolist())
    if (first_fault := next(faults, None)) and all(faults) and not error.has_others:
        return first_fault
    return UserError(error.cause, advice=f"Restore the data, or {_new_run(job)}")


def without_manifest(job: Job, run: StoredRun) -> UserError:
    if run.config.predates_manifests:
        return UserError(
            f"This run trains on {run.config.data.train}, and the data is now other than that, so "
            "it cannot resume. Its release did not store which files those are.",
            advice=f"Restore the data, or {_new_run(job)}",
        )
    return UserError(
        f"{run.folder / manifest.FILE_NAME} is missing, so the run cannot tell its examples.",
        advice=f"Restore it, or {_new_run(job)}",
    )


def unknown_hold_out(run: StoredRun) -> UserError:
    return UserError(
        f"This data has no evaluation split, and {run.folder} can no longer tell which part it "
        "has trained on.",
        advice="Restore the data and the run as they were, or give --data_dir a folder of other "
        "examples.",
    )


def allow_mending(stored: Manifest, job: Job, train: Source, position: int) -> None:
    """On the chief, once an example has proved unreadable: lets the run resume with it mended.

    Its hash is dropped from the manifest. So are those of the examples that have not been trained
    on yet, since the same repair may well change more files.
    """
    epoch, offset = divmod(position, len(train))
    upcoming = epoch_order(job.settings.seed, epoch, len(train))[offset:]
    if epoch > 0:
        batch = upcoming[: job.settings.batch_size].tolist()
        upcoming = np.array([index for index in batch if find_fault(train, index)], int)
    stored.forgetting(np.flatnonzero(stored.has("train"))[upcoming]).write(job.folder)


def _new_run(job: Job) -> str:
    folder, settings = files.as_given(job.folder), job.settings
    names = (f"{folder.rstrip(os.sep)}-{number}" for number in itertools.count(2))
    flags = ["--config", folder, "--model_dir", next(itertools.filterfalse(files.exists, names))]
    if settings.data_dir:
        flags += ["--data_dir", settings.data_dir]
    if isinstance(settings, PretrainedFlags):
        flags += ["--pretrained", folder]
        return f"start a new run from these weights, with:\n  {shlex.join(flags)}"
    return f"start a new run, with:\n  {shlex.join(flags)}"
