"""Reads tables of labels. A cell was one class, and one such as NA or null was none."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, split_names, tables
from official.datasets.formats import class_splits, label_cells, label_columns
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.label_columns import Table
from official.datasets.listing import Listing
from official.errors import UserError

_NO_LABEL = re.compile(r"#?n/?a|nan|null|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)


class _Row(NamedTuple):
    image: str  # Its path.
    label: str
    table: Path


def read_splits(
    listing: Listing,
    named_paths: Mapping[str, Path],
    label_column: str | None,
    only_if_plain: bool,
) -> Splits:
    paths = [Path(path) for path in listing.with_suffix(*tables.SUFFIXES)]
    paths = [
        p for p in paths if "submission" not in p.name.lower() and p not in named_paths.values()
    ]
    if not (paths or named_paths):
        return {}
    index = ImageIndex(listing)

    def rows_by_split(found: Sequence[Table]) -> dict[str | None, list[_Row]]:
        by_split = collections.defaultdict(list)
        for table in found:
            for split, row in _rows(listing, index, table, label_column):
                by_split[split].append(row)
        return by_split

    by_use: dict[str, list[_Row]] = {}
    eval_names: Container[str | None] = ()
    named = {use: label_columns.read(path, index.has) for use, path in named_paths.items()}
    for use, table in named.items():
        by_split = rows_by_split([table] if table else [])
        if len(by_split) > 1 and use == "train":
            by_use = split_names.by_use(by_split) | by_use
        else:
            by_use[use] = [row for rows in by_split.values() for row in rows]
        if use == "eval" or "eval" not in named:
            eval_names = by_split

    if len(by_use) < 2:
        found = list(_found_tables(paths, index, only_if_plain))
        evaluated = [
            table for table in found if listing.split_of(table.path) in split_names.EVAL_NAMES
        ]
        trained = [] if "train" in by_use else [table for table in found if table not in evaluated]
        if training := named.get("train") or next(iter(trained), None):
            evaluated = [table for table in evaluated if table.can_score(training, label_column)]
        by_split = rows_by_split([*trained, *evaluated])
        if "eval" not in by_use:
            eval_names = by_split
        by_use = split_names.by_use(by_split) | by_use
    splits = {use: _as_split(listing, by_use[use]) for use in ("train", "eval") if by_use.get(use)}
    return class_splits.marking_test(splits, eval_names)


def _found_tables(paths: Sequence[Path], index: ImageIndex, only_if_plain: bool) -> Iterator[Table]:
    for path in paths:
        with contextlib.suppress(UserError):
            table = label_columns.read(path, index.has)
            if table and (table.names_its_labels() if only_if_plain else table.has_labels()):
                yield table


def _rows(
    listing: Listing, index: ImageIndex, table: Table, label_column: str | None
) -> Iterator[tuple[str | None, _Row]]:
    """A column of splits decided, or else the table's name, or else the images' folders."""
    labels_of, is_one_hot = table.label_reader(label_column), table.has_class_columns(label_column)
    labelled = []
    for row in table.body:
        label = "".join(labels_of(row))
        if not is_one_hot:
            label = "" if _NO_LABEL.fullmatch(label) else label_cells.as_class_name(label)
        if label and row.cells[table.image_column]:
            labelled.append((row, label))
    images = index.find([row.cells[table.image_column] for row, _ in labelled], table.path)
    kept = [
        (row, _Row(image, label, table.path))
        for (row, label), image in zip(labelled, images, strict=True)
        if image
    ]

    splits: list[str | None] = [None] * len(kept)
    with contextlib.suppress(UserError):  # A column of unknown splits was passed over.
        for column in table.split_columns()[:1]:
            by_cell = table._replace(body=[row for row, _ in kept]).splits_by_cell(column)
            splits = [by_cell.get(row.cells[column]) for row, _ in kept]
    if not any(splits):
        by_folder = [listing.split_of(os.path.dirname(row.image)) for _, row in kept]
        of_table = listing.split_of_file(table.path)
        splits = by_folder if all(by_folder) and not of_table else [of_table] * len(kept)
    return zip(splits, (row for _, row in kept), strict=True)


def _as_split(listing: Listing, rows: Sequence[_Row]) -> Split:
    label_by_image = {row.image: row.label for row in rows}
    names = sorted(dict.fromkeys(row.label for row in rows), key=folders.natural_order)
    paths_by_class: dict[str, list[str]] = {name: [] for name in names}
    for image in sorted(label_by_image, key=folders.plain):
        paths_by_class[label_by_image[image]].append(image)
    split = class_splits.from_files(listing.root, paths_by_class)
    assert split is not None
    table_files = list(dict.fromkeys(row.table for row in rows))
    return dataclasses.replace(split, files=[*split.files, table_files])
