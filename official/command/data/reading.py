"""Has every worker find the task's data and hash it, and checks that all have found the same."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.command import agreement
from official.command.data import bad_examples
from official.command.job import Job
from official.datasets import folder_flags, progress, sharing
from official.datasets.folder_flags import FolderFlags
from official.datasets.formats import searches
from official.datasets.formats.searches import Search
from official.datasets.listing import Listing
from official.engine.examples import Examples
from official.outputs.config import RunConfig
from official.run import manifest
from official.training.optional_flags import ImageFileFlags
from official.training.settings import Settings
from official.training.task import Data, Facts


class Found(NamedTuple):
    """The data as the task has split it, before a run's manifest has had its say."""

    data: Data
    examples: Examples


def read(job: Job, settings: Settings, known: Facts | None, search: Search | None = None) -> Found:
    """`settings` and `known` are for `Task.load_data`. `search` replaces that of the readers."""
    process_group = job.process_group
    flags = settings.folder_flags
    if search:  # Earlier releases converted whatever they found.
        flags = dataclasses.replace(flags, convert_images=True)

    def load() -> Found:
        with (
            sharing.among(process_group),
            progress.shown(process_group.is_chief),
            searches.using(search),
            folder_flags.using(flags),
        ):
            data = job.task_class.load_data(settings, known).with_groups(settings)
            if _needs_another_split(data, settings):
                data = data.holding_out("the evaluation split is the training data", settings)
            return Found(data, Examples.of(data, settings))

    found = process_group.together(load)
    if process_group.size > 1:
        listed = found.examples.manifest
        described = {
            "train": manifest.describe(listed.of("train")),
            "eval": manifest.describe(listed.of("held_out", "eval", "test")),
            "facts": found.data.facts,
        }
        agreement.check_same(process_group, described, "Give every worker the same data.")
    return found


def as_part_of(found: Found, job: Job, run: RunConfig) -> Found:
    """For a folder inside a run's own, such as test/: gives the names and groups of that one."""
    if found.data.account is None:
        return found
    settings = job.settings
    if isinstance(settings, ImageFileFlags):
        settings = dataclasses.replace(settings, group_by=run.settings.get("group_by"))

    def describe() -> Examples:
        assert found.data.account is not None
        with folder_flags.using(FolderFlags(ignore_files=run.settings.get("ignore_files", ()))):
            listing = Listing(Path(run.settings["data_dir"]))
        account = dataclasses.replace(found.data.account, listing=listing)
        data = dataclasses.replace(found.data, account=account, groups=None)
        with sharing.among(job.process_group):
            return Examples.of(data.with_groups(settings), settings)

    return Found(found.data, job.process_group.together(describe))


def _needs_another_split(data: Data, settings: Settings) -> bool:
    can_hold_out = data.rule is not None and data.unsplit is None
    is_of_use = settings.mode != "eval" and not settings.use_synthetic_data
    return can_hold_out and is_of_use and data.evaluates_its_training_images()


def find_bad(job: Job, settings: Settings, examples: Examples, skipped: list[str]) -> np.ndarray:
    """Returns bool [examples]: those that --skip_bad_files skips. `skipped` gets their names."""
    is_bad = np.zeros(len(examples.manifest.entries), bool)
    if settings.skips_bad_examples:
        for first_row, source in ((0, examples.pool), (examples.pool_size, examples.given)):
            ids = bad_examples.find(job, source, skipped) if source else []
            is_bad[first_row:][ids] = True
    return is_bad


def without_early_stopping(settings: Settings) -> Settings:
    """With these settings, no examples are held out beside a test split."""
    return dataclasses.replace(settings, stop_threshold=None, early_stopping_patience=0)
