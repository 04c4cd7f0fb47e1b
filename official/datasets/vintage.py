"""A run reads its data for life as it did at its start, even where today's readers know better."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_0_2 = contextvars.ContextVar("is_0_2", default=False)


@contextlib.contextmanager
def of_0_2(applies: bool = True) -> Iterator[None]:
    """Meanwhile, this thread reads files as 0.2.0 did, through `compat.first_readers`."""
    token = _is_0_2.set(applies)
    try:
        yield
    finally:
        _is_0_2.reset(token)


def is_0_2() -> bool:
    return _is_0_2.get()
