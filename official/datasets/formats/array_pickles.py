"""Reads pickles of plain containers and NumPy arrays of numbers, without running their code.

A pickle may name any function, which the usual unpickler imports and calls. This one knows only
the few names that NumPy writes, and calls a harmless stand-in for each. It is built on the
unpickler written in Python, because that in C reserves whatever memory a file declares.
"""

import io
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from official import files

__all__ = ["read_dict"]

_Name = str | bytes | int | float | np.number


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
    content = _ArraysOnlyUnpickler(io.BytesIO(files.read_bytes(path)), encoding="bytes").load()
    return {as_str(key): value for key, value in content.items() if isinstance(key, _Name)}


def as_str(value: object) -> str:
    """Converts an unpickled string, which is `bytes` if Python 2 wrote it, or a number."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # A few bytes can make a list of 2**100 items, which would never finish printing.
    if not isinstance(value, _Name):
        raise pickle.UnpicklingError(f"it has a {type(value).__name__} in place of a name")
    return str(value)


def _without_nested_tuples(load_tuple: Callable[[Any], None]) -> Callable[[Any], None]:
    """A list cannot be a key. Hashing nested tuples could take for ever, or overflow the stack."""

    def load(unpickler: Any) -> None:
        load_tuple(unpickler)
        if any(isinstance(item, tuple) for item in unpickler.stack[-1]):
            unpickler.stack[-1] = list(unpickler.stack[-1])

    return load


def _load_item(unpickler: Any) -> None:
    _check_is_dict(unpickler.stack[-3])
    _Unpickler.load_setitem(unpickler)


def _load_items(unpickler: Any) -> None:
    _check_is_dict(unpickler.metastack[-1][-1])
    _Unpickler.load_setitems(unpickler)


def _check_is_dict(target: object) -> None:
    """An array would try to convert whatever is assigned to it, however vast."""
    if not isinstance(target, dict):
        raise pickle.UnpicklingError(f"it assigns to a {type(target).__name__}")


def _load_bytearray(unpickler: Any) -> None:
    """Reads before it reserves."""
    length = int.from_bytes(unpickler.read(8), "little")
    unpickler.append(bytearray(unpickler.read(length)))


def _load_state(unpickler: Any) -> None:
    """NumPy trusts a state, so it gets only the parts that an array of numbers needs."""
    state = unpickler.stack.pop()
    match unpickler.stack[-1], state:
        case np.dtype() as dtype, [_, byte_order, *_]:
            plain_state = (3, as_str(byte_order), None, None, None, -1, -1, 0)
            dtype.__setstate__(plain_state)  # type: ignore[attr-defined]
        case np.ndarray(size=0) as array, [*_, tuple(shape), np.dtype() as dtype, order, content]:
            values = _array_from_buffer(content, dtype, shape, "C")  # This checks the length.
            array_state: Any = (1, values.shape, dtype, bool(order), content)
            array.__setstate__(array_state)
        case _:
            raise pickle.UnpicklingError("it has a damaged array")


_Unpickler: Any = pickle._Unpickler  # noqa: SLF001
_TUPLE_CODES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3


class _ArraysOnlyUnpickler(_Unpickler):
    dispatch = (
        _Unpickler.dispatch
        | {code: _without_nested_tuples(_Unpickler.dispatch[code]) for code in _TUPLE_CODES}
        | {ord(pickle.SETITEM): _load_item, ord(pickle.SETITEMS): _load_items}
        | {ord(pickle.BYTEARRAY8): _load_bytearray, ord(pickle.BUILD): _load_state}
    )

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
    return _array_from_buffer(content, dtype, -1, "C")[0]


def _array_from_buffer(content: bytes, dtype: np.dtype[Any], shape: Any, order: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype):  # Only `_numeric_dtype` makes one.
        raise pickle.UnpicklingError("it has an array without a type")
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
