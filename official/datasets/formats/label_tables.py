"""Reads images whose labels stand in a table or a list, as Kaggle and Hugging Face have them.

train.csv, train_images/1.jpg           A row is such as "1.jpg,rust", or "1.jpg,rust|scab".
train/metadata.csv, train/1.jpg         The same, inside each split.
train.txt, val.txt                      A line is such as "images/1.jpg 0".
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, split_names, tables
from official.datasets.formats import (
    assembly,
    class_naming,
    class_splits,
    label_cells,
    label_columns,
    name_lists,
)
from official.datasets.formats.class_splits import Names, Splits
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading, Record
from official.datasets.formats.label_cells import Separator
from official.datasets.formats.label_columns import Table
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["read_splits"]

log = logging.getLogger(__name__)

FORMAT = "a table of labels"
HOW_TO_USE = "If it has labels, name it with --labels or --eval_labels."

_LEAST_ROWS_TO_EXPECT_REPEATS = 20


class _Entry(NamedTuple):
    """A row below the header."""

    image: str  # As the table has it.
    names: Names
    split: str | None
    table: Path
    line: int

    @property
    def place(self) -> str:
        return f"line {self.line} of {self.table}"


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
        only_if_plain: Passes over a table whose header does not say that it gives classes.
        skip_bad_files: Leaves out the rows whose image is missing.

    Returns:
        The splits that exist. It is empty if no table labels any image.
    """
    reading = read(listing, named_tables, label_column, "none", only_if_plain)
    if not reading.records:
        return {}
    found = assembly.assemble(
        listing, reading, how_to_use=HOW_TO_USE, skip_bad_files=skip_bad_files
    )
    return class_splits.from_records(listing.root, found, folders.natural_order)


def read(
    listing: Listing,
    named_tables: Mapping[str, Path],
    label_column: str | None,
    separator: Separator,
    only_if_plain: bool,
) -> Reading[Names]:
    """Returns a record for each image, by its path. See `read_splits` for the arguments."""
    paths = [Path(path) for path in candidates(listing) if Path(path) not in named_tables.values()]
    if not (paths or named_tables):
        return Reading(FORMAT, [])
    index = ImageIndex(listing)
    named = {use: _named_table(path, listing, index) for use, path in named_tables.items()}
    found = list(_tables_of_labels(paths, index, only_if_plain))
    chosen = _choose(listing, named, found, label_column)

    entries = _entries(listing, chosen, named, label_column, separator)
    _check_spelling(entries)
    _check_one_table_a_folder(entries)
    has_several = separator not in ("auto", "none") or any(len(e.names) > 1 for e in entries)
    if has_several and separator == "none":
        raise _several_classes_error(entries)
    entries = _without_unlabelled(entries, has_several)
    if not label_column:
        _check_class_count(entries, chosen)

    records = _records(entries, index, has_several)
    records.sort(key=lambda record: folders.plain(record.image))
    unchosen = {table.path for table in found} - {table.path for table in chosen}
    passed_over = [path for path in unchosen if _may_go_unused(listing.split_of(path), named)]
    return Reading(FORMAT, records, passed_over=list(map(str, passed_over)))


def candidates(listing: Listing) -> list[str]:
    """The files that may hold labels. A contest's sample submission has made-up ones."""
    lists = filter(name_lists.is_named_like_a_list, listing.with_suffix(*name_lists.SUFFIXES))
    paths = [*listing.with_suffix(*tables.SUFFIXES), *lists]
    return [path for path in paths if "submission" not in Path(path).name.lower()]


def _named_table(path: Path, listing: Listing, index: ImageIndex) -> Table:
    if table := label_columns.read(path, index.has):
        return table
    raise UserError(f"{path} names no image in {listing.root}.", advice="Check --data_dir.")


def _tables_of_labels(
    paths: Sequence[Path], index: ImageIndex, only_if_plain: bool
) -> Iterator[Table]:
    for path in paths:
        # Beside class folders, a damaged table matters only if `accounting` sees names in it.
        with contextlib.suppress(UserError) if only_if_plain else contextlib.nullcontext():
            table = label_columns.read(path, index.has)
            if table is None or not table.has_labels():
                continue
            if not only_if_plain or table.names_its_labels() or not any(table.titles):
                yield table


def _choose(
    listing: Listing, named: Mapping[str, Table], found: Sequence[Table], label_column: str | None
) -> list[Table]:
    """The named tables, and those that were found for a use that none is named for."""
    for_evaluation = [t for t in found if listing.split_of(t.path) in split_names.EVAL_NAMES]
    for_training = [t for t in found if listing.split_of(t.path) not in split_names.EVAL_NAMES]
    if "train" in named:
        for_training = [named["train"]]
    if "eval" in named:
        return [*for_training, named["eval"]]
    if for_training:  # A contest's test table has the other columns, and not the labels.
        for_evaluation = [t for t in for_evaluation if t.can_score(for_training[0], label_column)]
    return [*for_training, *for_evaluation]


def _may_go_unused(split: str | None, named: Mapping[str, Table]) -> bool:
    """A flag has put another table in its place, or it is a contest's test table."""
    return split == "test" or ("eval" if split in split_names.EVAL_NAMES else "train") in named


def _entries(
    listing: Listing,
    chosen: Sequence[Table],
    named: Mapping[str, Table],
    label_column: str | None,
    separator: Separator,
) -> list[_Entry]:
    in_columns: list[_Entry] = []  # Their names are the titles of columns of ones.
    in_cells: list[_Entry] = []  # Their names are a cell that may hold several.
    for table in chosen:
        labels_of, split_of = table.label_reader(label_column), table.split_reader()
        rows = [row for row in table.body if row.cells[table.image_column]]
        own_split = listing.split_of_file(table.path)
        splits = [split_of(row) or own_split for row in rows]
        splits = _as_flags_say(splits, table, named)
        entries = in_columns if table.has_class_columns(label_column) else in_cells
        for row, split in zip(rows, splits, strict=True):
            if split != _REPLACED:
                image = row.cells[table.image_column]
                entries.append(_Entry(image, tuple(labels_of(row)), split, table.path, row.line))

    first_of_cell = {cell: entry for entry in reversed(in_cells) for cell in entry.names}
    places = {cell: entry.place for cell, entry in reversed(first_of_cell.items())}
    names_by_cell = label_cells.class_names(places, separator)
    parsed = [e._replace(names=names_by_cell[e.names[0]]) if e.names else e for e in in_cells]
    return in_columns + parsed


_REPLACED = "replaced"  # The split of a row in whose place --eval_labels has put others.


def _as_flags_say(
    splits: list[str | None], table: Table, named: Mapping[str, Table]
) -> list[str | None]:
    if table is named.get("eval"):
        return ["test" if split_names.has_only_test(splits) else "val"] * len(splits)
    if table is named.get("train") and len(set(splits)) == 1 and splits[0]:
        return ["train"] * len(splits)
    if "eval" in named:
        return [_REPLACED if split in split_names.EVAL_NAMES else split for split in splits]
    return splits


def _records(
    entries: Sequence[_Entry], index: ImageIndex, has_several: bool
) -> list[Record[Names]]:
    """The rows of one image and split are joined."""
    by_table: dict[Path, list[_Entry]] = {}
    for entry in entries:
        by_table.setdefault(entry.table, []).append(entry)

    found: dict[tuple[str, str | None], tuple[_Entry, Record[Names]]] = {}
    for table, of_table in by_table.items():
        files = (str(table),)
        images = index.find([entry.image for entry in of_table], table)
        for entry, image in zip(of_table, images, strict=True):
            new = Record(
                image or entry.image, entry.names, files, entry.split, not image, entry.line
            )
            first, record = found.setdefault((new.image, entry.split), (entry, new))
            if first.names != entry.names and not has_several:
                raise UserError(
                    f"{record.image} is {first.names[0]!r} in {first.place}, but "
                    f"{entry.names[0]!r} in {entry.place}.",
                    advice="Keep one. If images have several classes, give --label_separator bar.",
                )
            record.annotation = tuple(sorted({*record.annotation, *entry.names}))
    return [record for _, record in found.values()]


def _without_unlabelled(entries: list[_Entry], has_several: bool) -> list[_Entry]:
    """If images may have several classes they may have none, but not in all of a split."""
    labelled = [entry for entry in entries if entry.names]
    if has_several:
        parts_with_labels = {(entry.table, entry.split) for entry in labelled}
        return [entry for entry in entries if (entry.table, entry.split) in parts_with_labels]
    tables_with_labels = {entry.table for entry in labelled}
    if unlabelled := [e for e in entries if not e.names and e.table in tables_with_labels]:
        log.warning(
            f"{len(unlabelled):,} of the rows have no label and are not used. The first is "
            f"{unlabelled[0].place}."
        )
    return labelled


def _several_classes_error(entries: Sequence[_Entry]) -> UserError:
    entry = next(entry for entry in entries if len(entry.names) > 1)
    return UserError(
        f"There are both {entry.names[0]} and {entry.names[1]} in {entry.place}, but an image has "
        "one class here.",
        advice="Give --label_column one of them, or --label_separator auto.",
    )


def _check_spelling(entries: Sequence[_Entry]) -> None:
    places: dict[str, str] = {}
    for entry in entries:
        for name in entry.names:
            if name not in places:
                places[name] = entry.place
    class_naming.check_spelling(places)


def _check_one_table_a_folder(entries: Sequence[_Entry]) -> None:
    """Tables of one split add up if they are in different folders. Two in one conflict."""
    owners: dict[tuple[str | None, Path], Path] = {}
    for split, table in dict.fromkeys((entry.split, entry.table) for entry in entries):
        owner = owners.setdefault((split, table.parent), table)
        if owner != table:
            flag = "--eval_labels" if split in split_names.EVAL_NAMES else "--labels"
            raise UserError(
                f"Both {owner} and {table} give labels.", advice=f"Name one with {flag}."
            )


def _check_class_count(entries: Sequence[_Entry], chosen: Sequence[Table]) -> None:
    """A column whose cells seldom repeat may hold ids, captions or measurements."""
    trained = [entry for entry in entries if entry.split not in split_names.EVAL_NAMES]
    names = {name for entry in trained for name in entry.names}
    if len(trained) < _LEAST_ROWS_TO_EXPECT_REPEATS or len(names) <= len(trained) / 2:
        return
    table = next(table for table in chosen if table.path == trained[0].table)
    advice = "Give --label_column the title of the classes."
    if not any(table.titles):
        advice = f"Add a first line of titles, such as image,label. {advice}"
    raise UserError(
        f"{table.path} has {len(names):,} classes for {len(trained):,} images.", advice=advice
    )
