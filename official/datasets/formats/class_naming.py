"""What the name of a class says, in any format."""

from collections.abc import Mapping

from official.datasets import folders, tables
from official.errors import UserError

BACKGROUND = "background"
# LabelMe's names for shapes that only paint over others in a mask.
LABELME_BACKGROUND = "_background_"
LABELME_IGNORED = "__ignore__"

_BACKGROUND_KEYS = {BACKGROUND, "bg"}
_VOID_KEYS = {"void", "ignore", "ignored", "unlabeled", "unlabelled", "unknown", "nodata", "none"}


def is_background(name: str) -> bool:
    return tables.column_key(name) in _BACKGROUND_KEYS


def is_void(name: str) -> bool:
    return tables.column_key(name) in _VOID_KEYS


def check_spelling(places: Mapping[str, str]) -> None:
    """Refuses one class under two spellings. `places` says where each name first stands."""
    first_of_spelling: dict[str, str] = {}
    for name, place in places.items():
        first = first_of_spelling.setdefault(_spelling(name), name)
        if first != name:
            raise UserError(
                f"There is the class {first!r} in {places[first]}, and {name!r} in {place}.",
                advice="Spell them alike, or more unlike if they are two classes.",
            )


def _spelling(name: str) -> str:
    """Single characters, such as "A" and "a", are classes of their own."""
    if len(name) == 1:
        return name
    return folders.class_name(name).casefold().replace("_", " ").replace("-", " ")
