"""Works out which columns of a table hold the file names, the labels and the splits."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.datasets import folder_flags, folders, split_names, tables
from official.datasets.formats import name_lists
from official.datasets.tables import Row
from official.errors import UserError

_ROWS_SAMPLED = 200
_IMAGE_TITLE = re.compile(r".*(image|img|file|path|photo|picture).*|id|idcode|name")
_LABEL_TITLE = re.compile(
    r"(labels?|class(es)?|category|target|species|breed|diagnosis|dx|level)(name|id|index|idx)?"
)
_SPLIT_TITLE = re.compile(r"(data)?(split|set)|subset|usage|partition|is(valid|val|test|train)")
_ID = "(id|uid|instanceuid|no|nr|num|number|code)"
# The titles that name a group by default. A patient has several studies, so the widest come first.
GROUP_TITLES = (
    f"patient{_ID}?",
    f"(subject|participant){_ID}",
    f"case{_ID}",
    f"(study|lesion){_ID}",
    f"(series|scan|slide|video|sequence|group){_ID}",
)
_GROUP_TITLE = re.compile("|".join(GROUP_TITLES))
_UNLABELLED = re.compile("unlabell?ed", re.IGNORECASE)
_SUM_TITLE = re.compile(r".*(total|sum|count|mean|average).*")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_HEADER_ROWS = 3  # Units or remarks may stand between the titles and the first entry.


class Table(NamedTuple):
    """A table that names images."""

    path: Path
    titles: list[str]  # They are empty if it has no header.
    body: list[Row]
    image_column: int

    def names_its_labels(self) -> bool:
        """Whether the header leaves no doubt that it gives classes."""
        return bool(self.titled(_LABEL_TITLE)) or bool(self._one_hot_columns())

    def has_labels(self) -> bool:
        return bool(self._other_columns())

    def can_score(self, training: "Table", label_column: str | None) -> bool:
        """Whether it has the labels that `training` has. A contest's test.csv has the rest."""
        if not (any(self.titles) and any(training.titles)):
            return True
        if self._listed_columns(label_column) or (not label_column and self.names_its_labels()):
            return True
        return training.label_key(label_column) in set(map(tables.column_key, self.titles))

    def label_key(self, label_column: str | None) -> str | None:
        """The title of the labels' column, or None if each class has a column."""
        if self.has_class_columns(label_column):
            return None
        return tables.column_key(self.titles[self._label_column(label_column)])

    def label_reader(self, label_column: str | None) -> Callable[[Row], Sequence[str]]:
        """Returns what gives a row's cell of labels, or else the titles of its columns of ones.

        Args:
            label_column: The title that the user has given, if any.
        """
        if columns := self._columns_of_classes(label_column):
            return lambda row: self._titles_marked(row, columns)
        column = self._label_column(label_column)
        return lambda row: [row.cells[column]] if row.cells[column] else []

    def has_class_columns(self, label_column: str | None) -> bool:
        """Whether each class has a column of zeros and ones."""
        return bool(self._columns_of_classes(label_column))

    def split_reader(self) -> Callable[[Row], str | None]:
        """Returns what gives a row's split, as `split_names.split_named` names it."""
        by_column = {column: self.splits_by_cell(column) for column in self.split_columns()}
        columns = [column for column, by_cell in by_column.items() if any(by_cell.values())]
        if not columns:
            return lambda row: None
        rows = [row for row in self.body if row.cells[self.image_column]]
        first, *others = ([by_column[at].get(row.cells[at]) for row in rows] for at in columns)
        if not all(_are_same_splits(first, other) for other in others):
            named = " or ".join(self.titles[column] for column in columns)
            raise UserError(
                f"The splits in {self.path} could be in the column {named}.",
                advice="Give --split_column its title.",
            )
        return lambda row: by_column[columns[0]].get(row.cells[columns[0]])

    def splits_by_cell(self, column: int) -> dict[str, str | None]:
        title = self.titles[column]
        cells = {row.cells[column] for row in self.body if row.cells[self.image_column]}
        split_by_cell = {
            cell: split_names.split_named(_as_split(title, cell))
            for cell in cells
            if not _UNLABELLED.fullmatch(cell)
        }
        is_text = all(tables.whole_number(cell) is None for cell in cells)
        if tables.column_key(title) == "dataset" and is_text and not any(split_by_cell.values()):
            return {}  # It says where each image is from.
        if len(cells) > 1 and None in split_by_cell.values():
            row = next(row for row in self.body if not split_by_cell.get(row.cells[column], "-"))
            raise UserError(
                f"The {title} {row.cells[column]!r} in line {row.line} of {self.path} is unknown.",
                advice="Make it train, val or test, or give --split_column none or another title.",
            )
        return split_by_cell

    def split_columns(self) -> list[int]:
        title = folder_flags.current().split_column
        if title == folder_flags.NO_COLUMN:
            return []
        return self.titled(
            re.compile(re.escape(tables.column_key(title))) if title else _SPLIT_TITLE
        )

    def _label_column(self, wanted: str | None) -> int:
        if wanted is not None:
            keys = list(map(tables.column_key, self.titles))
            if tables.column_key(wanted) not in keys:
                raise UserError(
                    f"{self.path} has no column {wanted!r}.", advice="Check --label_column."
                )
            return keys.index(tables.column_key(wanted))

        columns = self.titled(_LABEL_TITLE) or self._other_columns()
        if not columns:
            raise UserError(
                f"{self.path} has file names, but no column of labels.", advice="Add one."
            )
        # A class's number and its name say the same, and the name is of more use.
        labels = [[row.cells[column] for row in self.body] for column in columns]
        if all(are_alike(labels[0], other) for other in labels[1:]):
            return min(columns, key=self._is_numeric)
        named = " or ".join(self.titles[column] or f"number {column + 1}" for column in columns[:6])
        raise UserError(
            f"The labels in {self.path} could be in the column {named}.",
            advice="Give --label_column its title, or those of a column for each class, as a,b,c.",
        )

    def _other_columns(self) -> list[int]:
        """Those that might hold labels: not the images, the splits, or pandas's row numbers."""
        taken = [self.image_column, *self.titled(_SPLIT_TITLE), *self.split_columns()]
        has_header = any(self.titles)
        return [
            column
            for column, title in enumerate(self.titles)
            if column not in taken
            and any(row.cells[column] for row in self.body)
            and (not has_header or (title and not title.startswith("Unnamed")))
        ]

    def titled(self, pattern: re.Pattern[str]) -> list[int]:
        """The columns whose `tables.column_key` fits, except for that of the images."""
        keys = map(tables.column_key, self.titles)
        matching = [column for column, key in enumerate(keys) if pattern.fullmatch(key)]
        return [column for column in matching if column != self.image_column]

    def _is_numeric(self, column: int) -> bool:
        return tables.whole_number(self.body[0].cells[column]) is not None

    def _columns_of_classes(self, label_column: str | None) -> list[int]:
        if label_column is not None:
            return self._listed_columns(label_column)
        columns = self._class_columns()
        if len(columns) > 2 and (odd_one := self._beside_one_hot(columns)) is not None:
            titles = ",".join(self.titles[column] for column in columns if column != odd_one)
            raise UserError(
                f"Each row of {self.path} has one class, unless {self.titles[odd_one]} is one too.",
                advice=f"List the classes' columns, as in --label_column {shlex.quote(titles)}",
            )
        return columns

    def _listed_columns(self, label_column: str | None) -> list[int]:
        """Those of a flag such as "cat,dog", if the table has them all."""
        keys = list(map(tables.column_key, self.titles))
        listed = [tables.column_key(title) for title in (label_column or "").split(",")]
        are_columns = len(listed) > 1 and set(listed) <= set(keys)
        return list(map(keys.index, listed)) if are_columns else []

    def _beside_one_hot(self, columns: Sequence[int]) -> int | None:
        """The column without which each row would have just one mark, such as "is_blurry"."""
        marks = np.array(
            [
                [tables.whole_number(row.cells[column]) == 1 for column in columns]
                for row in self.body[:_ROWS_SAMPLED]
            ]
        )
        marks_of_others = marks.sum(axis=1, keepdims=True) - marks  # [rows, columns]
        is_extra = (marks_of_others == 1).all(axis=0) & marks.any(axis=0)
        return columns[is_extra.argmax()] if is_extra.any() else None

    def _class_columns(self) -> list[int]:
        """The one-hot columns, unless another has the labels. A class may be called "level"."""
        columns, titled = self._one_hot_columns(), self.titled(_LABEL_TITLE)
        is_a_class = set(titled) <= set(columns) and self._exclude_each_other(columns)
        return columns if not titled or is_a_class else []

    def _exclude_each_other(self, columns: Sequence[int]) -> bool:
        return all(
            sum(tables.whole_number(row.cells[column]) == 1 for column in columns) == 1
            for row in self.body[:_ROWS_SAMPLED]
        )

    def _one_hot_columns(self) -> list[int]:
        """Those of zeros and ones, if each class has such a column."""
        sample = self.body[:_ROWS_SAMPLED]

        def is_binary(column: int) -> bool:
            cells = [row.cells[column] for row in sample if row.cells[column]]
            return sum(tables.whole_number(cell) in (0, 1) for cell in cells) >= 0.9 * len(cells)

        of_groups = self.titled(_GROUP_TITLE)
        others = [column for column in self._other_columns() if column not in of_groups]
        columns = list(filter(is_binary, others))
        if len(columns) < 2 or not any(self.titles):
            return []
        # Beside other columns, these may be yes-or-no facts.
        return columns if columns == others or self._exclude_each_other(columns) else []

    def _titles_marked(self, row: Row, columns: Sequence[int]) -> list[str]:
        marked = []
        for column in columns:
            title, cell = self.titles[column], row.cells[column]
            mark = tables.whole_number(cell or "0")
            if mark not in (0, 1):
                raise UserError(
                    f"Line {row.line} of {self.path} has {cell!r} for {title}.",
                    advice="Make it 0 or 1.",
                )
            if mark:
                marked.append(title)
        return marked


def read(path: Path, is_image: Callable[[str], bool]) -> Table | None:
    """Returns None unless a column names images. `is_image` says whether a cell does."""
    if path.suffix.lower() in name_lists.SUFFIXES:
        lines = name_lists.read(str(path), is_image)
        rows = [Row(line.number, [line.name, line.rest]) for line in lines]
    else:
        rows = tables.read(path)
    sample = rows[:_ROWS_SAMPLED]
    width = len(rows[0].cells) if rows else 0

    def fitness(column: int) -> tuple[int, int, bool]:
        """Numbers in other columns may happen to be the names of images too."""
        cells = [row.cells[column] for row in sample]
        found = {cell for cell in set(cells) if cell and is_image(cell)}
        has_title = any(_IMAGE_TITLE.fullmatch(tables.column_key(cell)) for cell in cells)
        return sum(map(_has_suffix, found)), len(found), has_title

    by_column = list(map(fitness, range(width)))
    if not any(num_found for _, num_found, _ in by_column):
        return None
    column = by_column.index(max(by_column))

    # Titles and notes may stand above the header, and sums and notes below the table.
    named = [i for i, row in enumerate(rows) if _is_entry(row, column, is_image)]
    if not named:
        return None
    first, last = _with_look_alikes(rows, named[0], named[-1], column)
    header = _header(rows[:first][-_HEADER_ROWS:], column)
    has_header = sum(map(bool, header)) > 1 or (bool(header) and width == 1)
    body = [row for row in rows[first : last + 1] if row.cells != header]
    return Table(path, header if has_header else [""] * width, body, column)


def are_alike(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two lists of labels sort the examples into the same groups."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _are_same_splits(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """One column may say "val" where another says "valid"."""
    pairs = zip(first, second, strict=True)
    return are_alike(first, second) and all((a == "train") == (b == "train") for a, b in pairs)


def _header(rows_above: Sequence[Row], image_column: int) -> list[str]:
    """The last row that has a title for the images and more, or else just the last."""
    for _, cells in reversed(rows_above):
        is_titled = _IMAGE_TITLE.fullmatch(tables.column_key(cells[image_column]))
        if is_titled and sum(map(bool, cells)) >= sum(map(bool, rows_above[-1].cells)):
            return cells
    return rows_above[-1].cells if rows_above else []


def _is_entry(row: Row, column: int, is_image: Callable[[str], bool]) -> bool:
    """A row whose image is missing counts too, so that it is reported and not dropped."""
    cell = row.cells[column]
    if _has_suffix(cell) and sum(map(bool, row.cells)) > 1:
        return True
    looks_like_an_id = bool(re.fullmatch(r"[^\s\d]*\d\S*", cell)) and all(row.cells)
    is_title = bool(_IMAGE_TITLE.fullmatch(tables.column_key(cell))) and cell.isalpha()
    return looks_like_an_id or (bool(cell) and not is_title and is_image(cell))


def _with_look_alikes(rows: Sequence[Row], first: int, last: int, column: int) -> tuple[int, int]:
    """Widens a range of entries by rows that have the same labels, but a mistyped image."""
    sample = [row.cells for row in rows[first : last + 1][:_ROWS_SAMPLED]]
    usual_cells = [set(cells) for cells in zip(*sample, strict=True)]

    def looks_alike(row: Row) -> bool:
        key = tables.column_key(row.cells[column])
        others = [(at, cell) for at, cell in enumerate(row.cells) if cell and at != column]
        if not (key and others) or _IMAGE_TITLE.fullmatch(key) or _SUM_TITLE.fullmatch(key):
            return False
        return 2 * sum(cell in usual_cells[at] for at, cell in others) >= len(others)

    while first > 0 and looks_alike(rows[first - 1]):
        first -= 1
    while last + 1 < len(rows) and looks_alike(rows[last + 1]):
        last += 1
    return first, last


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(folders.IMAGE_SUFFIXES)


def _as_split(title: str, cell: str) -> str:
    """Under fastai's title is_valid, "True" becomes "valid" and "False" becomes "train"."""
    key = tables.column_key(title)
    if not key.startswith("is") or cell.lower() not in _TRUTH:
        return cell
    split = key.removeprefix("is")
    other = "test" if split == "train" else "train"
    return split if _TRUTH[cell.lower()] else other
