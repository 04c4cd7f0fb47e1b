"""Reads images whose labels stand in a table, as Kaggle and Hugging Face have them.

train.csv, train_images/1.jpg           A row is such as "1.jpg,rust".
train/metadata.csv, train/1.jpg         The same, inside each split.
"""

import collections
import dataclasses
import logging
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, tables
from official.datasets.formats import class_splits, label_columns
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.label_columns import Entry, Table
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["read_splits"]

log = logging.getLogger(__name__)

_LEAST_ROWS_TO_EXPECT_REPEATS = 20


class _Labelled(NamedTuple):
    image: str  # Its path.
    entry: Entry
    table: Path

    @property
    def place(self) -> str:
        return f"line {self.entry.line} of {self.table}"


def read_splits(
    listing: Listing,
    named_tables: Mapping[str, Path],
    *,
    label_column: str | None = None,
    only_if_plain: bool = False,
    skip_bad_files: bool = False,
) -> Splits:
    """Finds the tables and their images. None is decoded yet.

    Args:
        listing: The data folder. Images are looked for only there.
        named_tables: For "train" or "eval", a table to take in place of any that is found.
        label_column: The title of the labels. By default the table's content decides.
        only_if_plain: Passes over a table unless its header says that it gives classes.
        skip_bad_files: Leaves out the rows whose image is missing.

    Returns:
        The splits that exist. It is empty if no table labels any image.
    """
    paths = [Path(path) for path in listing.with_suffix(*tables.SUFFIXES)]
    # A contest's sample submission has the test images, with labels that mean nothing.
    paths = [path for path in paths if "submission" not in path.name.lower()]
    paths = [path for path in paths if path not in named_tables.values()]
    if not (paths or named_tables):
        return {}
    reader = _Reader(listing, label_column, skip_bad_files)

    by_use: dict[str, list[_Labelled]] = {}
    eval_names: Container[str | None] = ()  # The splits among which that to evaluate was chosen.
    named = {use: reader.named_table(path) for use, path in named_tables.items()}
    for use, table in named.items():
        by_split = reader.rows_by_split([table])
        if len(by_split) > 1 and use == "train":
            by_use = folders.by_use(by_split) | by_use
        else:
            by_use[use] = [row for rows in by_split.values() for row in rows]
        if use == "eval" or "eval" not in named:
            eval_names = by_split

    if len(by_use) < 2:
        found = list(reader.found_tables(paths, only_if_plain))
        if "train" in by_use:  # Its rivals need not be read.
            found = [table for table in found if listing.split_of(table.path) in folders.EVAL_NAMES]
        found = reader.without_unlabelled(found, named.get("train"))
        by_split = reader.rows_by_split(found)
        if "eval" not in by_use:
            eval_names = by_split
        by_use = folders.by_use(by_split) | by_use
    splits = {use: _as_split(listing, by_use[use]) for use in ("train", "eval") if by_use.get(use)}
    return class_splits.marking_test(splits, eval_names)


class _Reader:
    def __init__(self, listing: Listing, label_column: str | None, skip_bad_files: bool) -> None:
        self._listing = listing
        self._index = ImageIndex(listing)
        self._label_column = label_column
        self._skip_bad_files = skip_bad_files

    def named_table(self, path: Path) -> Table:
        if table := label_columns.read(path, self._index.has):
            return table
        raise UserError(
            f"{path} names no image in {self._listing.root}.", advice="Check --data_dir."
        )

    def found_tables(self, paths: Sequence[Path], only_if_plain: bool) -> Iterator[Table]:
        for path in paths:
            try:
                table = label_columns.read(path, self._index.has)
            except UserError as error:
                if not only_if_plain:
                    raise
                log.warning(f"Passed over: {error}")
                continue
            if table and (table.names_its_labels() if only_if_plain else table.has_labels()):
                yield table

    def without_unlabelled(self, found: list[Table], training: Table | None) -> list[Table]:
        """Leaves out the tables for evaluation that lack the training table's labels."""

        def is_for_training(table: Table) -> bool:
            return self._listing.split_of(table.path) not in folders.EVAL_NAMES

        training = training or next(filter(is_for_training, found), None)
        return [
            table
            for table in found
            if not training
            or is_for_training(table)
            or table.can_score(training, self._label_column)
        ]

    def rows_by_split(self, found: Sequence[Table]) -> dict[str | None, list[_Labelled]]:
        """Tables in different folders add up. Two in one folder are rivals."""
        by_split = collections.defaultdict(list)
        owners: dict[tuple[str | None, Path], Path] = {}
        for table in found:
            rows = self._rows(table)
            for row, split in zip(rows, self._splits_of(rows, table.path), strict=True):
                owner = owners.setdefault((split, table.path.parent), table.path)
                if owner is not table.path:
                    flag = "--eval_labels" if split in folders.EVAL_NAMES else "--labels"
                    raise UserError(
                        f"Both {owner} and {table.path} give labels.",
                        advice=f"Name one with {flag}.",
                    )
                by_split[split].append(row)
        return by_split

    def _rows(self, table: Table) -> list[_Labelled]:
        entries = [entry for entry in table.entries(self._label_column) if entry.image]
        labelled = [entry for entry in entries if entry.label]
        if labelled and len(labelled) < len(entries):
            first = next(entry for entry in entries if not entry.label)
            log.warning(
                f"{len(entries) - len(labelled):,} of the rows in {table.path} have no label and "
                f"are not used. The first is line {first.line}."
            )
        paths = self._index.find([entry.image for entry in labelled], table.path)
        if None in paths:
            first = labelled[paths.index(None)]
            fault = (
                f"Line {first.line} of {table.path} names {first.image}, which is not in the data "
                f"folder ({paths.count(None):,} missing in all)."
            )
            if not self._skip_bad_files:
                raise UserError(fault, advice="Add it, or give --skip_bad_files.")
            log.warning(f"Skipped: {fault}")
        pairs = zip(paths, labelled, strict=True)
        return [_Labelled(path, entry, table.path) for path, entry in pairs if path]

    def _splits_of(self, rows: Sequence[_Labelled], table: Path) -> list[str | None]:
        """A column of splits decides, or else the table's name, or else the images' folders."""
        by_column = [folders.split_named(row.entry.split) for row in rows]
        if any(by_column):
            if None in by_column:
                row = rows[by_column.index(None)]
                raise UserError(
                    f"The split {row.entry.split!r} in {row.place} is unknown.",
                    advice="Make it train, val or test.",
                )
            return by_column
        if len({row.entry.split for row in rows}) > 1:
            log.warning(
                f"The splits in {table}, such as {rows[0].entry.split!r}, are not used. To use "
                "them, make them train, val or test."
            )
        is_inside = table.is_relative_to(self._listing.root)
        if split := self._listing.split_of(table) if is_inside else folders.split_named(table.name):
            return [split] * len(rows)
        by_folder = [self._listing.split_of(os.path.dirname(row.image)) for row in rows]
        return by_folder if all(by_folder) else [None] * len(rows)


def _as_split(listing: Listing, rows: Sequence[_Labelled]) -> Split:
    """The order of the rows changes nothing."""
    first_of_image: dict[str, _Labelled] = {}
    first_of_label: dict[str, _Labelled] = {}
    for row in rows:
        label = row.entry.label
        earlier = first_of_image.setdefault(row.image, row)
        if earlier.entry.label != label:
            raise UserError(
                f"{row.image} is {earlier.entry.label!r} in {earlier.place}, but {label!r} in "
                f"{row.place}. An image has one class here, so keep one."
            )
        earlier = first_of_label.setdefault(label.casefold(), row)
        if earlier.entry.label != label:
            raise UserError(
                f"There is the class {earlier.entry.label!r} in {earlier.place}, and {label!r} in "
                f"{row.place}.",
                advice="Spell them alike.",
            )

    names = sorted((row.entry.label for row in first_of_label.values()), key=folders.natural_order)
    if len(rows) >= _LEAST_ROWS_TO_EXPECT_REPEATS and len(names) > len(rows) / 2:
        log.warning(
            f"{rows[0].table} has {len(names):,} classes for {len(rows):,} images. "
            "Check that the right column is read, or give --label_column."
        )
    _warn_of_text_among_numbers(rows)
    paths_by_class: dict[str, list[str]] = {name: [] for name in names}
    for image in sorted(first_of_image, key=folders.plain):
        paths_by_class[first_of_image[image].entry.label].append(image)
    split = class_splits.from_files(listing.root, paths_by_class)
    assert split is not None
    table_files = list(dict.fromkeys(row.table for row in rows))
    return dataclasses.replace(split, files=[*split.files, table_files])


def _warn_of_text_among_numbers(rows: Sequence[_Labelled]) -> None:
    texts = [row for row in rows if tables.whole_number(row.entry.label) is None]
    if 0 < len(texts) <= len(rows) / 10:
        log.warning(
            f"The labels are numbers, but {texts[0].place} has {texts[0].entry.label!r}. That "
            "becomes a class of its own."
        )
