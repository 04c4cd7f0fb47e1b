"""Shows how far the loading of data has come, once it has taken long."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_is_shown = contextvars.ContextVar("is_shown", default=True)
_SECONDS_ON_A_TERMINAL = 2
_SECONDS_IN_A_LOG = 15


def over(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Yields the items. `label` says what is done to them, as in "Measuring images"."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        items,
        label,
        total,
        leave=False,
        unit="",
        delay=_SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG,
        mininterval=0.2 if is_terminal else _SECONDS_IN_A_LOG,
        maxinterval=2 * _SECONDS_IN_A_LOG,
        disable=not _is_shown.get(),
    )


@contextlib.contextmanager
def shown(is_shown: bool) -> Iterator[None]:
    """Only one of a job's workers should show its progress."""
    token = _is_shown.set(is_shown)
    try:
        yield
    finally:
        _is_shown.reset(token)
