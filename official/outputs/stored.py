"""Checks JSON from a run's files against types, since such a file may be damaged or edited."""

from typing import Any, TypeVar

import msgspec

from official.errors import UserError

T = TypeVar("T")


def typed(content: Any, kind: type[T], file: object, field: str = "") -> T:
    """Returns `content` as a `kind`, or raises a `UserError` that names the file and the field.

    Args:
        content: Parsed JSON.
        kind: A dataclass, a `TypedDict`, or any other annotation.
        file: Where it is from.
        field: Where in that file, such as "data.facts".
    """
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        fault, _, inner = str(error).partition(" - at `$")
        where = (field + inner.removesuffix("`")).removeprefix(".")
        raise damaged(file, where, fault) from None


def damaged(file: object, field: str, fault: str) -> UserError:
    at = f" at {field}" if field else ""
    return UserError(f"{file} is damaged{at}: {fault}. Restore it, or use a new --model_dir.")
