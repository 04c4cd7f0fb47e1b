"""Messages between the user's process and a worker: plain containers, with arrays in them.

They are pickles in which no class or function may be named, so reading one runs no code. Each
array's bytes follow as they lie in memory.
"""

import contextlib
import io
import pickle
import select
import socket
import struct
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<Q")


class Connection:
    """One end of a connection. Both methods raise `OSError` once the other end is gone."""

    def __init__(self, stream: socket.socket) -> None:
        stream.settimeout(None)  # The watchdog bounds the waits.
        if stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = stream
        self._reader = stream.makefile("rb")
        self._writer = stream.makefile("wb", buffering=1 << 16)

    def send(self, **message: Any) -> None:
        header = io.BytesIO()
        packer = _Packer(header)
        packer.dump(message)
        self._writer.write(_LENGTH.pack(header.tell()) + header.getvalue())
        for array in packer.arrays:
            self._writer.write(array.reshape(-1).view(np.uint8).data)
        self._writer.flush()

    def receive(self) -> dict[str, Any]:
        [length] = _LENGTH.unpack(_read(self._reader, _LENGTH.size))
        header = io.BytesIO(_read(self._reader, length))
        return dict(_Unpacker(header, self._reader).load())

    def has_message(self, seconds: float) -> bool:
        """Waits that long at most. It is for a connection on which the two ends take turns."""
        return bool(select.select([self._socket], [], [], seconds)[0])

    def cut(self) -> None:
        """Also wakes a thread that is waiting on this connection."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        for part in (self._reader, self._writer, self._socket):
            with contextlib.suppress(OSError):
                part.close()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[np.ndarray] = []

    def persistent_id(self, value: Any) -> tuple[str, tuple[int, ...], Any] | None:
        if not isinstance(value, np.ndarray | np.generic):
            return None
        if value.dtype.hasobject:  # Strings.
            return "object", value.shape, value.reshape(-1).tolist()
        self.arrays.append(np.ascontiguousarray(value, value.dtype.name))
        return value.dtype.name, value.shape, None


class _Unpacker(pickle.Unpickler):
    def __init__(self, header: io.BytesIO, arrays: io.BufferedIOBase) -> None:
        super().__init__(header)
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"A message may not name {module}.{name}.")

    def persistent_load(self, description: Any) -> np.ndarray:
        dtype, shape, strings = description
        if np.dtype(dtype).hasobject:
            return np.array(strings, object).reshape(shape)
        array = np.empty(shape, dtype)
        _read_into(self._arrays, array.reshape(-1).view(np.uint8).data)
        return array


def _read(reader: io.BufferedIOBase, size: int) -> bytearray:
    content = bytearray(size)
    _read_into(reader, memoryview(content))
    return content


def _read_into(reader: io.BufferedIOBase, buffer: memoryview) -> None:
    if reader.readinto(buffer) != len(buffer):
        raise ConnectionError("The connection is closed.")
