"""A task's examples, and their division into those to train on and those to evaluate on."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official.datasets import duplicates, folders, splits
from official.datasets.entries import Entries, text_column
from official.datasets.folder_flags import NO_COLUMN
from official.datasets.formats import group_tables, label_columns
from official.datasets.formats.group_tables import Groups
from official.datasets.listing import Account
from official.datasets.source import Example, Source, part_of
from official.errors import UserError
from official.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """How `Data.split` takes examples to evaluate on from those for training.

    Args:
        source: The examples of `Data.train`, prepared as for evaluation.
        fraction: The part of them that is held out.
        strata: Integers [examples], such as labels. The examples of each are split on their own.
        method: `splits.at_random` or `splits.last`.
        extras: What `Data.extras` is for `source`, if that differs from split to split.
    """

    source: Source
    fraction: float
    strata: np.ndarray | None = None
    method: Callable[..., tuple[np.ndarray, str]] = splits.at_random
    extras: Any = None

    def choose(self, clusters: np.ndarray | None = None) -> tuple[np.ndarray, str]:
        """Returns what `method` does. `clusters` are as for `splits.at_random`."""
        strata = np.zeros(len(self.source), int) if self.strata is None else self.strata
        return self.method(strata, self.fraction, clusters)


@dataclasses.dataclass(frozen=True)
class Data:
    """A task's examples, and the facts about them that its model is built from.

    Args:
        train: The examples to train on, already augmented.
        eval: The examples to evaluate on.
        description: What the first line of output calls the data.
        facts: What the model must know of the data, such as the class names, as JSON. The run
            stores them, so that predict and export need no data: there, only `facts` is set.
        how_split: Set by `hold_out`: which examples are evaluated, in words.
        unsplit: Set by `hold_out`: all examples, prepared as for evaluation.
        extras: Whatever else the task's own `summarize` needs. It is not stored.
        account: What became of the files in the data folder, for the first lines of output.
        eval_is_test: Whether `eval` is a test split, which must not decide when training stops.
        test: Set by `split`, if it has put a part of `train` in the place of such a split.
        rule: Set by `split`.
        groups: Set by `with_groups`: the patient or the like of each image.
    """

    train: Source | None = None
    eval: Source | None = None
    description: str = ""
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    how_split: str = ""
    unsplit: Source | None = None
    extras: Any = None
    account: Account | None = None
    eval_is_test: bool = False
    test: Source | None = None
    rule: HoldOut | None = None
    groups: Groups | None = None

    def split(self, rule: HoldOut, settings: Settings) -> "Data":
        """Holds out a part of `train` if there is no `eval`, or only a test split to stop early by.

        Args:
            rule: Which part, and where its examples come from. Duplicates stay on one side.
            settings: The run's flags.
        """
        data = dataclasses.replace(self, rule=rule)
        if self.eval is None:
            return data.holding_out("no evaluation split", settings)
        if self.eval_is_test and settings.stops_early and settings.mode != "eval":
            data = dataclasses.replace(data, test=self.eval)
            return data.holding_out("a test split must not decide when to stop", settings)
        return data

    def holding_out(self, reason: str, settings: Settings) -> "Data":
        """Puts the part that `rule` chooses in the place of `eval`."""
        assert self.rule is not None
        rule, data = self.rule, self.with_groups(settings)
        ids, how = rule.choose(duplicates.clusters(data.entries_of(rule.source, settings)))
        if not len(ids):  # All are duplicates, so the scores will be marked as those of seen ones.
            if self.eval is not None and self.test is None:
                return data
            ids, how = rule.choose()
        return dataclasses.replace(
            dataclasses.replace(data, eval=rule.source).hold_out(ids, how),
            how_split=f"{reason}, so {how} are held out",
            extras=self.extras if rule.extras is None else rule.extras,
            eval_is_test=False,
        )

    def hold_out(self, ids: np.ndarray, how: str) -> "Data":
        """Splits data whose `train` and `eval` are the same examples.

        Args:
            ids: The examples to evaluate on. All others are trained on, except for duplicates of
                these, which the run leaves out.
            how: Which those are in words, such as "the last 6 by name".
        """
        assert self.train is not None and self.eval is not None
        train_ids = np.delete(np.arange(len(self.train)), ids)
        return dataclasses.replace(
            self,
            train=part_of(self.train, train_ids),
            eval=part_of(self.eval, ids),
            how_split=f"no evaluation split, so {how} are held out",
            unsplit=self.eval,
        )

    def samples(self, count: int) -> Iterator[Example]:
        """Yields the first examples of `eval`, for pictures.

        Args:
            count: The most to yield.
        """
        if self.eval:
            for index in range(min(count, len(self.eval))):
                yield self.eval.peek(index)

    def with_groups(self, settings: Settings) -> "Data":
        """Returns the data with `groups`, which a table in its folder may give."""
        title = settings.folder_flags.group_by
        if self.groups is not None or title == NO_COLUMN:
            return self
        if not (self.account and self.account.listing):
            if title:
                raise UserError(
                    "--group_by needs a folder of images with a table.", advice="Drop it."
                )
            return self
        groups = group_tables.read(self.account, title)
        if groups is None or (not title and self._are_the_classes(groups)):
            return dataclasses.replace(self, groups=Groups("", {}, []))
        return dataclasses.replace(self, groups=groups, account=self.account.using(groups.tables))

    def entries_of(self, source: Source, settings: Settings) -> Entries:
        """Describes a source of this data as a manifest does: with groups, and relative names."""
        entries = source.manifest_entries()
        if self.groups and self.groups.by_image:
            groups = (self.groups.by_image.get(_file_of(name), "") for name in entries.names)
            entries = dataclasses.replace(entries, groups=text_column(groups))
        if settings.folder_flags.group_by == NO_COLUMN and entries.kind == "files":
            entries = dataclasses.replace(entries, kind="images")
        prefix = self.name_prefix(settings)
        names = (name.removeprefix(prefix) for name in entries.names)
        as_text = (name if name.isascii() else folders.as_text(name) for name in names)
        return dataclasses.replace(entries, names=text_column(as_text))

    def name_prefix(self, settings: Settings) -> str:
        """The data's folder, with which its examples' names begin. It may move, so none keep it."""
        listing = self.account.listing if self.account else None
        return os.path.join(listing.root if listing else Path(settings.data_dir or ""), "")

    def evaluates_its_training_images(self) -> bool:
        """Whether `eval` and `train` are copies of each other."""
        if not (self.train and self.eval):
            return False
        train, evaluated = self.train.manifest_entries(), self.eval.manifest_entries()
        return all(
            (duplicates.find(first, second, by_name=False) != duplicates.NONE).all()
            for first, second in ((evaluated, train), (train, evaluated))
        )

    def _are_the_classes(self, groups: Groups) -> bool:
        """A model that tells people apart must be evaluated on those that it has learned."""
        source = self.train or self.eval
        if source is None:
            return False
        entries = source.manifest_entries()
        of_images = [groups.by_image.get(_file_of(name)) for name in entries.names]
        has_classes = len(set(entries.labels)) < len(entries)
        return has_classes and label_columns.are_alike(of_images, entries.labels.tolist())


def _file_of(name: str) -> str:
    """The slices of a stack have its path and their number as their names."""
    return name.rpartition(" (page ")[0] or name
