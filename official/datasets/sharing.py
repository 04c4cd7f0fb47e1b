"""Lets the workers of a job share the reading that each would otherwise repeat at the start.

A reader calls `map_files`, and need not know whether there are other workers. They share only as
long as all ask for the same work. Once one fails, finishes or has other files, each goes on alone,
so that nobody waits for a worker that will not come.
"""

import contextlib
import contextvars
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

from official import files
from official.datasets import progress
from official.datasets.source import digest
from official.distribute.devices import allowed_cores
from official.errors import RunError

Item = TypeVar("Item")
Arrays = list[np.ndarray]


class Workers(Protocol):
    """What sharing needs of a `ProcessGroup`."""

    index: int
    size: int

    def gather_bytes(self, content: bytes) -> list[bytes]: ...


_workers = contextvars.ContextVar[Workers | None]("workers", default=None)
_CHUNK, _CHUNK_IN_A_BUCKET = 256, 8
_LABEL = "Reading files"
_LEAVING = b""  # What a worker asks for when it has nothing more to share.


@contextlib.contextmanager
def among(workers: Workers) -> Iterator[None]:
    """Meanwhile, `map_files` shares its work. Every worker must enter this together."""

    def leave() -> None:
        if _workers.get() is not None:
            workers.gather_bytes(_LEAVING)

    token = _workers.set(workers if workers.size > 1 else None)
    try:
        yield
    except RunError:  # Any other error ends the process, which the watchdog tells the others.
        leave()
        raise
    else:
        leave()
    finally:
        _workers.reset(token)


def map_files(
    read: Callable[[Item], Arrays], items: Sequence[Item], identify: Callable[[], str]
) -> list[Arrays]:
    """Returns `read(item)` for each item, on all cores and, inside `among`, on all workers.

    Args:
        read: Reads one item. It may raise `UserError`.
        items: Files, or whatever else `read` takes.
        identify: Returns a digest of the items, which is equal on workers that have the same files.
    """
    results: dict[int, Arrays] = {}
    workers = _workers.get()
    if workers is not None:
        requests = workers.gather_bytes(f"{len(items)} {identify()}".encode())
        if len(set(requests)) == 1:
            results = _read_together(read, items, workers)
        else:
            _workers.set(None)

    # This includes an item that failed on some worker, so its error is raised as it is alone.
    missing = [number for number in range(len(items)) if number not in results]
    with ThreadPoolExecutor(_threads()) as pool:
        map_ = pool.map if len(missing) > 1 else map  # A thread would only delay a single item.
        arrays = map_(read, [items[number] for number in missing])
        results.update(zip(missing, progress.over(arrays, _LABEL, len(missing)), strict=True))
    return [results[number] for number in range(len(items))]


def map_headers(read: Callable[[str], Sequence[float]], paths: Sequence[str]) -> np.ndarray:
    """`map_files` for a few numbers from each of many files. Returns them as [files, numbers]."""

    def read_chunk(chunk: Sequence[str]) -> Arrays:
        return [np.array([read(path) for path in chunk])]

    size = _CHUNK_IN_A_BUCKET if files.reads_to_overlap() else _CHUNK
    chunks = [paths[start : start + size] for start in range(0, len(paths), size)]
    results = map_files(read_chunk, chunks, lambda: identify_files(paths))
    return np.concatenate([rows for [rows] in results]) if results else np.empty([0, 0])


def identify_files(paths: Iterable[str]) -> str:
    """A digest of the files' names and sizes, which is the same in any folder."""

    def name_and_size(path: str) -> str:
        with contextlib.suppress(OSError):  # Reading the file names the fault.
            return f"{os.path.basename(path)} {files.size(path)}"
        return ""

    return digest(map(name_and_size, paths))


def _threads() -> int:
    return max(allowed_cores(), files.reads_to_overlap())


def _read_together(
    read: Callable[[Item], Arrays], items: Sequence[Item], workers: Workers
) -> dict[int, Arrays]:
    """Each worker reads every n-th item, up to its first fault. Returns the results by number."""
    local = io.BytesIO()
    own = items[workers.index :: workers.size]
    with contextlib.suppress(RunError), ThreadPoolExecutor(_threads()) as pool:
        for arrays in progress.over(pool.map(read, own), _LABEL, len(own)):
            for array in (np.array(len(arrays)), *arrays):
                np.save(local, array, allow_pickle=False)

    results = {}
    for worker, content in enumerate(workers.gather_bytes(local.getvalue())):
        stream = io.BytesIO(content)
        number = worker
        while stream.tell() < len(content):
            num_arrays = int(np.load(stream))
            results[number] = [np.load(stream) for _ in range(num_arrays)]
            number += workers.size
    return results
