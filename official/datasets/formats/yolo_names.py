"""Names the numbers of YOLO's classes: by `data.yaml`, or by the list that is nearest to a file."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from official.datasets import folders, text
from official.datasets.formats import class_scopes, yolo_lines
from official.datasets.formats.yolo_layout import Layout
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

Names = Mapping[int, str]  # It is empty if nothing names the classes.

_LISTS = ("classes.txt", ".names", "_darknet.labels")


def files(listing: Listing) -> list[str]:
    return [path for path in listing.with_suffix(*_LISTS) if folders.is_own(path, listing.root)]


def finder(listing: Listing, layout: Layout, label_files: Sequence[str]) -> Callable[[str], Names]:
    """Returns what gives the names for a file of labels."""
    lists = {path: _read(path) for path in files(listing)}
    if layout.config:
        _the_longest({layout.config: layout.names, **lists})
        return lambda path: layout.names

    # LabelImg writes the list into each folder, as far as it has grown by then.
    longest = max(lists.values(), key=len, default={})
    if all(names.items() <= longest.items() for names in lists.values()):
        return lambda path: longest

    scopes = class_scopes.by_scope(listing, lists, label_files)
    names_by_scope = {s: _the_longest({p: lists[p] for p in paths}) for s, paths in scopes.items()}
    scope_of = class_scopes.finder(listing, list(scopes))

    def names_of(path: str) -> Names:
        scope = scope_of(path)
        return _the_longest(lists) if scope is None else names_by_scope[scope]

    return names_of


def check_numbers(
    lines: Mapping[str, Sequence[yolo_lines.Line]], names_of: Callable[[str], Names]
) -> None:
    """Refuses a class that has no name. Some converters number the classes from 1."""
    used = {line.category for of_file in lines.values() for line in of_file}
    advice = "If the classes are numbered from 1, put any name before the first."
    for path, of_file in lines.items():
        names = names_of(path)
        for line in of_file:
            if names and line.category not in names:
                reason = f"its class {line.category} is not among the {len(names)} names"
                raise yolo_lines.fault(path, line.number, reason, "" if 0 in used else advice)
    if used and 0 not in used and (first := names_of(next(iter(lines))).get(0)):
        log.warning(f"Class 0, {first!r}, has no objects. {advice}")


def _read(path: str) -> Names:
    if names := text.read_lines(Path(path)):
        return dict(enumerate(map(folders.class_name, names)))
    raise UserError(f"{path} lists no classes.", advice="Fix it, or give --ignore_files.")


def _the_longest(lists: Mapping[str, Names]) -> Names:
    """The lists hold for the same files, so one number must not mean two classes."""
    longest = max(lists, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if not names.items() <= lists[longest].items():
            raise UserError(
                f"{path} and {longest} name the classes differently.",
                advice="Fix one, or set it aside with --ignore_files.",
            )
    return lists[longest]
