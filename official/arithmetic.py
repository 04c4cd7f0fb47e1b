"""Whole-number arithmetic that works alike on Python's integers and on tensors."""

from typing import Any, TypeVar

__all__ = ["ceil_div", "round_up"]

T = TypeVar("T", bound=Any)


def ceil_div(dividend: T, divisor: Any) -> T:
    """Divides, and rounds up.

    Args:
        dividend: An integer, or a tensor of them.
        divisor: A positive one.
    """
    # Not `-(-dividend // divisor)`: an ONNX export would round that toward zero.
    return (dividend + divisor - 1) // divisor


def round_up(value: T, multiple: Any) -> T:
    """The smallest multiple of `multiple` that is not below `value`.

    Args:
        value: An integer, or a tensor of them.
        multiple: A positive one.
    """
    return ceil_div(value, multiple) * multiple
