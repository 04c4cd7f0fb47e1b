"""The run that a command's weights come from, and the examples that it has seen."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official.command import resuming
from official.command.data import reading
from official.command.job import Job
from official.datasets.entries import Entries
from official.errors import UserError
from official.migrate import manifests
from official.outputs.config import RunConfig
from official.run import config, manifest
from official.run.manifest import Manifest
from official.run.selection import Origin
from official.training.optional_flags import PretrainedFlags
from official.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """That of --model_dir, or else that of --pretrained.

    Attributes:
        manifest: Only the chief has it, if `has_manifest`.
        is_rebuilt: Whether the manifest has been made just now, and is not in the folder.
    """

    folder: Path
    config: RunConfig
    has_manifest: bool = False
    manifest: Manifest | None = None
    is_rebuilt: bool = False

    @property
    def stops_early(self) -> bool:
        stored = self.config.settings
        return stored.get("stop_threshold") is not None or bool(
            stored.get("early_stopping_patience")
        )

    def has_data_dir_of(self, settings: Settings) -> bool:
        return bool(settings.data_dir == self.config.settings.get("data_dir"))

    def has_data_dir_around(self, settings: Settings) -> bool:
        own = self.config.settings.get("data_dir")
        return bool(own and settings.data_dir and Path(own) in Path(settings.data_dir).parents)

    @property
    def monitored(self) -> Entries | None:
        """The examples whose scores have chosen its best checkpoint, if they are known."""
        return self.manifest.of(self.manifest.monitored) if self.manifest else None

    def has_met(self, entries: Entries) -> bool:
        return self.manifest is not None and _share_any(entries, self.manifest.entries)

    def was_evaluated_on(self, entries: Entries, settings: Settings) -> bool:
        """Whether any of these are `monitored`. Without a manifest, the folder must tell."""
        if self.monitored is None:
            return self.has_data_dir_of(settings)
        return _share_any(entries, self.monitored)

    def as_origin(self, settings: Settings) -> Origin | None:
        if self.manifest is None:
            return None
        is_a_part = settings.mode == "eval" and self.has_data_dir_around(settings)
        return Origin(self.manifest, str(self.folder), is_a_part or self.has_data_dir_of(settings))


def find(job: Job) -> StoredRun | None:
    """Returns None for random weights, and for those of which nothing can be known."""
    process_group = job.process_group
    if job.config:
        run = StoredRun(job.folder, job.config)
    elif pretrained := process_group.on_chief(lambda: _pretrained_run(job.settings)):
        run = StoredRun(Path(pretrained["folder"]), config.from_json(pretrained["config"]))
    else:
        return None

    if process_group.on_chief(lambda: manifest.exists(run.folder)):
        stored = process_group.together(
            lambda: manifest.read(run.folder) if process_group.is_chief else None
        )
        return dataclasses.replace(run, has_manifest=True, manifest=stored)
    if run.config.model != job.settings.model:  # Only its own task could list its data.
        return run
    if run.config.predates_manifests and (rebuilt := _rebuild_manifest(job, run)):
        return dataclasses.replace(run, has_manifest=True, manifest=rebuilt, is_rebuilt=True)
    return run


def _share_any(first: Entries, second: Entries) -> bool:
    return bool(np.isin(first.hashes, second.hashes).any())


def _pretrained_run(settings: Settings) -> dict[str, Any] | None:
    folder = settings.pretrained if isinstance(settings, PretrainedFlags) else None
    if not (folder and config.model_in(folder)):
        return None
    return {
        "folder": folder,
        "config": config.to_json(config.read_file(Path(folder, config.FILE_NAME))),
    }


def _rebuild_manifest(job: Job, run: StoredRun) -> Manifest | None:
    identity = run.config.data
    resumes = job.config is not None and job.settings.mode == "train"
    for settings in _settings_that_may_find_its_data(job, run, resumes):
        with contextlib.nullcontext() if resumes else contextlib.suppress(UserError):
            listing = dataclasses.replace(reading.without_early_stopping(settings), mode="inspect")
            data, examples = reading.read(
                job, listing, identity.facts, manifests.search_of(identity)
            )
            is_bad = reading.find_bad(job, listing, examples, skipped=[])
            if rebuilt := manifests.rebuild(identity, examples, data.rule, is_bad):
                return rebuilt
    return None


def _settings_that_may_find_its_data(job: Job, run: StoredRun, resumes: bool) -> Iterator[Settings]:
    yield job.settings
    if resumes:
        return
    try:
        stored = resuming.resolve(type(job.settings), {}, run.config)
    except UserError:
        return
    yield stored
