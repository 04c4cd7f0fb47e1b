"""Reads pickles of plain containers and NumPy arrays of numbers, without running their code.

A pickle may name any function, which the usual unpickler imports and calls. This one knows only
the few names that NumPy writes, and calls a harmless stand-in for each.
"""

import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

__all__ = ["read_dict"]


def read_dict(path: Path) -> dict[str, Any]:
    """Reads a pickled dict that Python 2 or 3 wrote.

    Args:
        path: The pickle.

    Returns:
        The dict, with its keys as `str`. Python 2's strings among the values are `bytes`.

    Raises:
        pickle.UnpicklingError: It holds more than containers, strings, numbers and arrays of
            numbers. A damaged pickle may raise any other exception.
    """
    with path.open("rb") as file:
        content = _ArraysOnlyUnpickler(file, encoding="bytes").load()
    return {as_str(key): value for key, value in content.items()}


def as_str(value: object) -> str:
    """Converts an unpickled string, which is `bytes` if Python 2 wrote it."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class _ArraysOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        numpy1_module = module.replace("._core", ".core")  # NumPy 2 renamed `numpy.core`.
        stand_in = _STAND_INS.get((numpy1_module, name))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return stand_in


def _array_class() -> str:
    """Pickles name `ndarray` only as an argument of `_reconstruct`, whose stand-in ignores it."""
    return "ndarray"


def _empty_array(*_: object) -> np.ndarray:
    """The unpickler then sets this array's shape, type and content."""
    return np.empty(0, np.uint8)


def _numeric_dtype(code: str | bytes, *_: object) -> np.dtype[Any]:
    type_code = as_str(code)
    if not re.fullmatch(r"[iuf]\d", type_code):
        raise pickle.UnpicklingError(f"it has an array of {type_code}")
    return np.dtype(type_code, copy=True)  # The unpickler then modifies it, so it must be a copy.


def _scalar(dtype: np.dtype[Any], content: bytes) -> Any:
    return np.frombuffer(content, dtype)[0]


def _array_from_buffer(content: bytes, dtype: np.dtype[Any], shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _bytes_from_latin1(string: str, _encoding: str) -> bytes:
    """Under protocol 2, Python 3 stores `bytes` as a call that encodes a string."""
    return string.encode("latin1")


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "ndarray"): _array_class,
    ("numpy", "dtype"): _numeric_dtype,
    ("numpy.core.multiarray", "_reconstruct"): _empty_array,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _array_from_buffer,
    ("_codecs", "encode"): _bytes_from_latin1,
}
