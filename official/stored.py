"""Checks JSON from a run's files against types, since such a file may be damaged or edited."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from official.errors import UserError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]  # It fits an int64.

MAX_DEPTH = 100  # What is read gets copied, compared and written by functions that recurse.


def parse(content: bytes) -> Any:
    """Returns JSON's value. Raises `ValueError` if it is not valid, or is nested too deeply."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [part for node in level for part in _parts(node)]
        if not level:
            return value
    raise too_deep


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


def check_version(version: int, newest_known: int, file: object) -> None:
    if version > newest_known:
        raise UserError(f"{file} has format {version}, which is newer.", advice="Upgrade Samestep.")


def check_kind(array: np.ndarray, dtype: str, file: object, field: str) -> None:
    """Refuses whole numbers in place of floats, and the like. Checksums do not cover the types."""
    if _kind(array.dtype.name) != _kind(dtype):
        raise damaged(file, field, f"it holds {array.dtype}, not {dtype}")


def damaged(file: object, field: str, fault: str) -> UserError:
    at = f" at {field}" if field else ""
    return UserError(
        f"{file} is damaged{at}: {fault}.", advice="Restore it, or use a new --model_dir."
    )


def _kind(dtype: str) -> str:
    """The width may differ with the device, or with the version of Keras."""
    return next((kind for kind in ("float", "int", "complex") if kind in dtype), dtype)


def _parts(node: Any) -> Iterable[Any]:
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list) else ()
