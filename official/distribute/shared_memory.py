"""Adds up the arrays of workers on one machine, through memory that they share.

gRPC copies a tensor several times on its way, and that takes the cores which the step needs. Here
each worker writes its array into its own slot, adds up its own part of all slots, and reads the
whole result. Pipes tell the workers when all have finished a stage.

The memory and the pipes have no names, so no other user can open them, and nothing stays behind.
A worker opens those of another through /proc.
"""

import mmap
import os
import secrets
import select
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_SLOT_BYTES = 16 << 20  # A larger array takes several rounds.
_MILLISECONDS_BETWEEN_CHECKS = 100  # For whether a wait is aborted.


class SharedMemory:
    """One worker's end. All workers must call `sum` in the same order. `connect` makes it.

    Args:
        index: This worker's.
        memory: The same on all workers, of `_bytes_for` their number.
        inbox: The end of a pipe that this worker reads.
        outboxes: The other workers' pipes, to write to.
    """

    def __init__(self, index: int, memory: mmap.mmap, inbox: int, outboxes: Sequence[int]) -> None:
        self._index, self._size = index, len(outboxes) + 1
        slot_bytes = (self._size + 1) * _SLOT_BYTES
        self._slots = np.frombuffer(memory, np.uint8, slot_bytes).reshape(-1, _SLOT_BYTES)
        self._array_bytes = np.frombuffer(memory, np.int64, offset=slot_bytes)  # By worker.
        self._inbox, self._outboxes = inbox, outboxes
        self._is_aborted = False
        self._events = select.poll()
        self._events.register(inbox, select.POLLIN)
        for outbox in outboxes:
            self._events.register(outbox, select.POLLERR)  # Its reader has ended.

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Returns the sum of all workers' arrays, added in the order of the workers."""
        *slots, result_slot = self._slots.view(array.dtype)
        values, total = array.reshape(-1), np.empty(array.size, array.dtype)
        self._array_bytes[self._index] = array.nbytes
        for start in range(0, len(values), len(result_slot)):
            chunk = values[start : start + len(result_slot)]
            slots[self._index][: len(chunk)] = chunk
            self._wait_for_all()

            if (self._array_bytes != array.nbytes).any():
                raise ValueError("The workers are adding up arrays of different sizes.")
            bounds = [len(chunk) * worker // self._size for worker in range(self._size + 1)]
            own = slice(bounds[self._index], bounds[self._index + 1])
            with np.errstate(all="ignore"):  # The step judges what is not finite.
                np.add(slots[0][own], slots[1][own], out=result_slot[own])
                for slot in slots[2:]:
                    result_slot[own] += slot[own]
            self._wait_for_all()

            total[start : start + len(chunk)] = result_slot[: len(chunk)]
        return total.reshape(array.shape)

    def abort(self) -> None:
        """Has `sum` fail, now and from now on. Any thread may call it."""
        self._is_aborted = True

    def _wait_for_all(self) -> None:
        for outbox in self._outboxes:
            os.write(outbox, b".")
        missing = len(self._outboxes)
        while missing:
            events = dict(self._events.poll(_MILLISECONDS_BETWEEN_CHECKS))
            has_news = events.get(self._inbox, 0) & select.POLLIN
            if self._is_aborted or (events and not has_news):
                raise ConnectionError("A worker is lost.")
            if has_news:
                missing -= len(os.read(self._inbox, missing))


def connect(index: int, size: int, gather: Callable[[Any], list[Any]]) -> SharedMemory | None:
    """Returns None on all workers unless all can open each other's memory.

    Args:
        index: This worker's.
        size: The number of workers, all of which must call this.
        gather: From each worker's value, as JSON, to the list of all.
    """
    opened: list[int] = []
    shared = None
    try:
        memory = os.memfd_create(f"samestep-{secrets.token_hex(16)}")
        opened += [memory, *os.pipe()]
        _, inbox, _ = opened
        os.ftruncate(memory, _bytes_for(size))  # Only the first worker's is ever touched.
        offer = {"memory": _address_of(memory), "inbox": _address_of(inbox)}
    except (AttributeError, OSError):  # Only Linux has these.
        offer = None

    if all(offers := gather(offer)):
        try:
            opened.append(_open(offers[0]["memory"], os.O_RDWR))
            mapped = mmap.mmap(opened[-1], _bytes_for(size))
            others = offers[:index] + offers[index + 1 :]
            for other in others:
                opened.append(_open(other["inbox"], os.O_WRONLY))
            shared = SharedMemory(index, mapped, inbox, outboxes=opened[-len(others) :])
        except OSError:  # The workers may be in containers that share only their network.
            pass

    if all(gather(shared is not None)):
        return shared
    for descriptor in opened:
        os.close(descriptor)
    return None


def _bytes_for(workers: int) -> int:
    """A slot for each worker and one for the result, and then the size of each one's array."""
    return (workers + 1) * _SLOT_BYTES + workers * np.int64().nbytes


def _address_of(descriptor: int) -> tuple[str, str]:
    """The path by which another process can open it, and the unique name that it has there."""
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return path, os.readlink(path)


def _open(address: Sequence[str], mode: int) -> int:
    path, name = address
    if os.readlink(path) != name:  # In another container, that id is another process's.
        raise FileNotFoundError(path)
    return os.open(path, mode)
