"""Whole-number arithmetic that works alike on Python's integers and on tensors."""

from typing import Any, TypeVar

T = TypeVar("T", bound=Any)


def ceil_div(dividend: T, divisor: Any) -> T:
    """Divides, and rounds up."""
    return -(-dividend // divisor)


def round_up(value: T, multiple: Any) -> T:
    """The smallest multiple of `multiple` that is not below `value`."""
    return ceil_div(value, multiple) * multiple
