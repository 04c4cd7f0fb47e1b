"""Checks of the values that launchers set."""

import re
import reprlib
from collections.abc import Mapping

from official.distribute.cluster import MAX_WORKERS
from official.errors import UserError


def number(env: Mapping[str, str], name: str, least: int = 0, below: int = 2**31) -> int:
    text = env[name].strip()
    if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) < below:
        raise UserError(
            f"{name} is {quoted(text)}, but must be a whole number from {least} to {below - 1}.",
            advice="Leave it to the launcher, or unset it for a run of its own.",
        )
    return int(text)


def check_count(origin: str, count: int, noun: str) -> None:
    if count > MAX_WORKERS:
        raise UserError(
            f"{origin} has more than the limit of {MAX_WORKERS:,} {noun}.", advice="Use fewer."
        )


def quoted(value: object) -> str:
    """A value of any length or depth, short enough for a message."""
    return repr(value[:300]) if isinstance(value, str) else reprlib.repr(value)
