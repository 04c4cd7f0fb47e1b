"""Reads the file that names a segmentation data set's classes, and may give their mask values.

classes.txt         A name on each line, or a number and a name.
labelmap.txt        CVAT's lines, such as "road:128,64,128::".
label_colors.txt    CamVid's lines, such as "128 64 128 Road".
class_dict.csv      A table of names with the columns r, g and b, or a colour, or a value.
"""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from official import files
from official.datasets import folders, split_names, tables, text
from official.datasets.formats import class_naming, class_scopes
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["ClassList", "Colour", "find", "read"]

log = logging.getLogger(__name__)

Colour = tuple[int, int, int]  # Red, green and blue, from 0 to 255.

# A class list's name has only these words, and one of the first group.
_FILE_WORDS = {"class", "classes", "labelmap", "map", "names", "colors", "colours"}
_MORE_FILE_WORDS = {"label", "labels", "dict", "list", "seg"}
_SUFFIXES = (".txt", ".csv", ".tsv", ".xlsx")
# A comment, a spreadsheet's empty row, and what LabelMe lists before the classes.
_NO_CLASS = re.compile(rf"#+(\s.*)?|[\s,;]*|{class_naming.LABELME_IGNORED}")
_QUOTED = re.compile(r'"([^"]*)"')

_RGB = r"[\s,;]+".join(rf"(?P<{channel}>\d+(\.\d+)?([eE]\+\d+)?)" for channel in "rgb")
_LINE_FORMS = (
    re.compile(rf"(?P<name>.+?)\s*:\s*{_RGB}\s*(:.*)?"),
    re.compile(rf"{_RGB}[\s,;]+(?P<name>[^\t]+)(\t.*)?"),
    re.compile(rf"(?P<name>.+?)[\s,;]+{_RGB}"),
    re.compile(r"(?P<value>\d+)[\s:,;=]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[\t:,;=]\s*(?P<value>\d+)"),
)
_MAX_LINE_LENGTH = 500
# For each field, the titles of its column, as `tables.column_key` spells them.
_TITLES = {
    "name": ("name", "classname", "classnames", "labelname", "class", "label", "category"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "colour": ("color", "colour", "hex", "rgb"),
    "value": ("pixelvalue", "value", "id", "classid", "labelid", "index"),
}

_Record = dict[str, str]  # The text of one class's fields, under keys of `_TITLES`.


@dataclasses.dataclass(frozen=True)
class ClassList:
    """The classes in the order of the file. `colours` and `values` are empty if it has none."""

    names: list[str] = dataclasses.field(default_factory=list)
    colours: list[Colour] = dataclasses.field(default_factory=list)
    values: list[int] = dataclasses.field(default_factory=list)
    path: Path | None = dataclasses.field(default=None, compare=False)
    ignores_others: bool = False  # Whether masks may hold more values, which count nowhere.

    def __hash__(self) -> int:
        return hash(tuple(self.names))

    def says_no_more_than(self, other: "ClassList") -> bool:
        only_repeats_names = not self.colours and not self.values and self.names == other.names
        return self == other or only_repeats_names

    @property
    def count(self) -> int | None:
        """The number of classes. A single name is that of the objects, and does not give it."""
        return len(self.names) if len(self.names) > 1 else None

    def is_void(self, number: int) -> bool:
        return class_naming.is_void(self.names[number])

    def is_no_object(self, number: int) -> bool:
        return self.is_void(number) or class_naming.is_background(self.names[number])

    def names_of_object(self) -> list[str]:
        """The names of the background and the objects, if the list is just of those."""
        if len(self.names) == 1:
            return [class_naming.BACKGROUND, *self.names]
        return self.names if len(self.names) == 2 and self.is_no_object(0) else []

    def check_colours_differ(self) -> None:
        _check_distinct(self, self.colours, "colour")


def find(listing: Listing) -> ClassList:
    """Reads the class lists that lie highest in a data folder. They must agree.

    Args:
        listing: The folder's files.
    """
    paths = _files(listing)
    top = min((path.count(os.sep) for path in paths), default=0)
    return _agreed([read(Path(path)) for path in paths if path.count(os.sep) == top])


class Lists:
    """The class lists of a data folder. Each holds for the masks that have no nearer one.

    Args:
        listing: The folder's files.
        masks: The paths of the masks that are used.
        chosen: The list that the user has named. It replaces those that hold for the same masks.

    Attributes:
        files: Those that were read.
    """

    def __init__(self, listing: Listing, masks: Sequence[str], chosen: Path | None) -> None:
        splits = {None, *map(listing.split_of, set(map(os.path.dirname, masks)))}
        paths = [path for path in _files(listing) if listing.split_of(path) in splits]
        scopes = class_scopes.by_scope(listing, paths, masks)
        chosen_scope = None
        if chosen:
            of_chosen = (
                s for s, each in scopes.items() if files.stamp(chosen) in map(files.stamp, each)
            )
            chosen_scope = next(of_chosen, "")
            scopes.pop(chosen_scope, None)
        self._by_scope = {
            scope: _agreed([read(Path(path)) for path in each]) for scope, each in scopes.items()
        }
        self.files = [path for each in scopes.values() for path in each]
        if chosen and chosen_scope is not None:
            if not chosen_scope and len(set(self._by_scope.values())) == 1 and len(scopes) > 1:
                self._by_scope.clear()  # They are copies of one list, which it replaces.
            self._by_scope[chosen_scope] = read(chosen)
            self._by_scope.setdefault("", self._by_scope[chosen_scope])
            self.files.append(str(chosen))
        self._scope_of = class_scopes.finder(listing, list(self._by_scope))

    @property
    def differ(self) -> bool:
        return len(set(self._by_scope.values())) > 1

    def of(self, mask: str) -> ClassList | None:
        """A mask that is outside all their folders gets the list that they agree on."""
        scope = self._scope_of(mask)
        if not self._by_scope:
            return None
        return self._of_all if scope is None else self._by_scope[scope]

    @functools.cached_property
    def _of_all(self) -> ClassList:
        return _agreed(list(self._by_scope.values()))


def _agreed(lists: Sequence[ClassList]) -> ClassList:
    """Returns the one that says most. The lists hold for the same masks."""
    best = max(lists, key=lambda one: (len(one.colours), len(one.values)), default=ClassList())
    for other in lists:
        if not other.says_no_more_than(best):
            raise UserError(
                f"{best.path} and {other.path} list the classes differently.",
                advice="Choose one with --class_list.",
            )
    return best


def _files(listing: Listing) -> list[str]:
    paths = [path for path in listing.with_suffix(*_SUFFIXES) if _is_named_like_a_list(path)]
    return [path for path in paths if folders.is_own(path, listing.root)]


def read(path: Path) -> ClassList:
    """Reads a class list.

    Args:
        path: A table, or a text file with a class on each line.
    """
    is_table = path.suffix.lower() in tables.SUFFIXES
    records = _table_records(path) if is_table else _line_records(path)
    fields = records[0].keys() if records else set()
    listed = ClassList(
        names=[folders.plain(record["name"]) for record in records],
        colours=[_colour(record, path) for record in records if fields & {"r", "colour"}],
        values=[_value(record, path) for record in records if "value" in fields],
        path=path,
    )
    _check_distinct(listed, listed.values, "value")
    if "" in listed.names:
        raise UserError(f"Class number {listed.names.index('') + 1} in {path} needs a name.")
    if not records:
        raise UserError(f"{path} lists no classes.", advice="Fix it, or give --ignore_files.")
    return listed


def _is_named_like_a_list(path: str) -> bool:
    words = set(split_names.words(os.path.splitext(os.path.basename(path))[0]))
    return bool(words & _FILE_WORDS) and words <= _FILE_WORDS | _MORE_FILE_WORDS


def _line_records(path: Path) -> list[_Record]:
    lines = text.read_lines(path)
    lines = [_QUOTED.sub(r"\1", line) for line in lines]
    lines = [line for line in lines if not _NO_CLASS.fullmatch(line)]
    if any(len(line) > _MAX_LINE_LENGTH for line in lines):
        raise UserError(
            f"{path} has a line too long for a name.", advice="Put each class on its own line."
        )
    uncommented = [line for line in lines if not line.startswith("#")]
    for form in _LINE_FORMS:
        matches = [match for line in lines if (match := form.fullmatch(line))]
        if matches and all(map(form.fullmatch, uncommented)):
            records = [match.groupdict() for match in matches]
            # In "1 euro" and "2 euro", the number belongs to the name.
            if "r" in records[0] or len({record["name"] for record in records}) > 1:
                return records
        elif "r" in form.groupindex and matches and 2 * len(matches) >= len(uncommented):
            odd_line = next(line for line in uncommented if not form.fullmatch(line))
            raise UserError(f"{odd_line!r} in {path} needs a colour, as in {matches[0][0]!r}.")
    marked = [line for line in lines if line.startswith("#")]
    if comment := next((line for line in marked if not line[1:2].isdigit()), None):
        raise UserError(
            f"{comment!r} in {path} could be a comment or a class.",
            advice="Put a space after the # of a comment, or each class's value before its name.",
        )
    if marked:
        name = marked[0]
        log.warning(f"{name!r} in {path} is taken for a class. A comment has a space after its #.")
    return [{"name": line} for line in lines]


def _table_records(path: Path) -> list[_Record]:
    """The header may stand below a title, and notes may stand below the table."""
    rows = [row.cells for row in tables.read(path)]
    headers = [_columns(cells) for cells in rows]
    start = max(range(len(rows)), key=lambda row: len(headers[row]), default=0)
    if not rows or not headers[start]:
        if any(any(cells[1:]) for cells in rows):
            raise UserError(
                f"{path} needs a header with the column name, and either r, g and b or value."
            )
        return [{"name": cells[0]} for cells in rows]
    columns = headers[start]
    records = [{field: cells[at] for field, at in columns.items()} for cells in rows[start + 1 :]]
    required = columns.keys() - {"name"} or {"name"}
    return [record for record in records if any(record[field] for field in required)]


def _columns(cells: list[str]) -> dict[str, int]:
    """Returns the column of each field that a header has, or nothing if this is no header."""
    keys = list(map(tables.column_key, cells))
    columns = {
        field: keys.index(present[0])
        for field, titles in _TITLES.items()
        if (present := [title for title in titles if title in keys])
    }
    return columns if "name" in columns else {}


def _colour(record: _Record, path: Path) -> Colour:
    if "r" in record:
        rgb = [tables.whole_number(record.get(channel, "")) for channel in "rgb"]
    elif re.fullmatch(r"#?[0-9A-Fa-f]{6}", record["colour"]):
        rgb = list(bytes.fromhex(record["colour"].removeprefix("#")))
    else:
        rgb = [int(number) for number in re.findall(r"\d{1,9}", record["colour"])]
    numbers = [number for number in rgb if number is not None and 0 <= number <= 255]
    if len(numbers) != 3 or len(rgb) != 3:
        raise UserError(
            f"The colour of {record['name']!r} in {path} must be three numbers from 0 to 255."
        )
    return numbers[0], numbers[1], numbers[2]


def _value(record: _Record, path: Path) -> int:
    value = tables.whole_number(record["value"])
    if value is None or abs(value) >= 2**24:
        raise UserError(f"The value of {record['name']!r} in {path} must be a whole number.")
    return value


def _check_distinct(listed: ClassList, keys: list[Colour] | list[int], what: str) -> None:
    name_by_key: dict[object, str] = {}
    for key, name in zip(keys, listed.names, strict=False):
        if name_by_key.setdefault(key, name) != name:
            raise UserError(
                f"{name_by_key[key]!r} and {name!r} have the same {what}, {key}, in {listed.path}.",
                advice="Remove one.",
            )
