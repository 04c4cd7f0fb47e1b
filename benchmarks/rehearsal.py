"""Rehearses what grows with the number of workers.

The chief is a process that runs Samestep's own code. The other workers are threads of a second
process, each with a real connection for its heartbeats. The all-reduce is a pipe between the two,
so nothing here says how long TensorFlow or NCCL take on so many machines.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from official.command import agreement
from official.datasets import order, sharing
from official.distribute import assembly, network
from official.distribute.cluster import Cluster
from official.distribute.process_group import ProcessGroup
from official.distribute.resolvers import find_cluster
from official.distribute.watchdog import Watchdog
from official.errors import RunError
from official.resnet.settings import ResNetSettings

EXAMPLES = 1_281_167  # ImageNet's.
SECONDS_OF_HEARTBEATS = 10
MOST_SECONDS_TO_JOIN = 10
_FILES_IN_A_CHUNK = 256


class Chief(ProcessGroup):
    def __init__(self, size: int, stand_ins: Connection) -> None:
        self.index, self.size, self.watchdog = 0, size, Watchdog()
        self._stand_ins = stand_ins

    def sum(self, words: np.ndarray) -> np.ndarray:
        self._stand_ins.send_bytes(words.data)
        return np.frombuffer(self._stand_ins.recv_bytes(), np.int64)


class Meeting:
    """Where the stand-ins' threads join their parts, and take part in a collective as one."""

    def __init__(self, size: int, chief: Connection) -> None:
        self._chief = chief
        self._parts: list[Any] = [b""] * size
        self._result: Any = None
        self._collective: Callable[[], Any] = self.sum
        self._barrier = threading.Barrier(size - 1, self._run)

    def meet(self, collective: Callable[[], Any], index: int, part: Any) -> Any:
        self._collective, self._parts[index] = collective, part
        self._barrier.wait()
        return self._result

    def _run(self) -> None:
        self._result = self._collective()

    def sum(self) -> np.ndarray:
        return self._add_to_the_chiefs(np.sum(self._parts[1:], axis=0))

    def gather_bytes(self) -> list[bytes]:
        """The other side of `ProcessGroup.gather_bytes`."""
        contents = self._parts[1:]
        sizes = self._add_to_the_chiefs(np.array([0, *map(len, contents)]))
        if not sizes.any():
            return [b"", *contents]
        ours = (bytes(sizes[0]) + b"".join(contents)).ljust(sizes.sum() // 8 * 8 + 8, b"\0")
        total = self._add_to_the_chiefs(np.frombuffer(ours, np.int64))
        return [total.tobytes()[: sizes[0]], *contents]

    def _add_to_the_chiefs(self, words: np.ndarray) -> np.ndarray:
        total, start = words.copy(), 0
        while start < len(total):  # The chief sends a long array in pieces.
            chiefs = np.frombuffer(self._chief.recv_bytes(), np.int64)
            piece = total[start : start + len(chiefs)]
            piece += chiefs
            self._chief.send_bytes(piece.data)
            start += len(piece)
        return total


class StandIn(ProcessGroup):
    def __init__(self, index: int, size: int, meeting: Meeting) -> None:
        self.index, self.size, self.watchdog = index, size, Watchdog()
        self._meeting = meeting

    def sum(self, words: np.ndarray) -> np.ndarray:
        return np.asarray(self._meeting.meet(self._meeting.sum, self.index, words))

    def gather_bytes(self, content: bytes) -> list[bytes]:
        contents: list[bytes] = self._meeting.meet(self._meeting.gather_bytes, self.index, content)
        if sum(map(len, contents)) > EXAMPLES:
            raise TooMuchToRead
        return contents


class TooMuchToRead(Exception):
    """A stand-in sends its part of the manifest, but one process cannot read it 1,023 times."""


def join(group: ProcessGroup, cluster: Cluster) -> None:
    assembly.join(group, cluster, heartbeat_port=0)
    agreement.check_versions(group)
    agreement.check_same(group, _flags(), advice="")


def hash_files(group: ProcessGroup) -> None:
    """Each worker has hashed its share of the files, and all learn the results."""
    chunks = range(EXAMPLES // _FILES_IN_A_CHUNK)
    rows = np.ones([_FILES_IN_A_CHUNK, 2], np.uint64)
    with contextlib.suppress(TooMuchToRead), sharing.among(group):
        sharing.map_files(lambda _: [rows], chunks, identify=lambda: "the same files")
    if not group.is_chief:
        group.gather_bytes(b"")  # What `among` says as it leaves.


def agree_on_an_error(group: ProcessGroup) -> None:
    with contextlib.suppress(RunError):
        group.share_error(RunError("Every worker has failed. " * 100))


@functools.cache
def _flags() -> dict[str, Any]:
    return agreement.shared_flags(ResNetSettings.create({}))


def _cluster(size: int, index: int) -> Cluster:
    cluster = find_cluster([f"127.0.0.1:{1 + each}" for each in range(size)], index)
    assert cluster is not None
    return cluster


def stand_in_for_all(size: int, chief: Connection) -> None:
    network.allow_many_files()
    meeting, addresses = Meeting(size, chief), _cluster(size, 0).addresses

    def work(index: int) -> None:
        group = StandIn(index, size, meeting)
        join(group, Cluster(index=index, size=size, addresses=addresses))
        hash_files(group)
        agree_on_an_error(group)
        group.watchdog.finish()

    with ThreadPoolExecutor(size) as threads:
        list(threads.map(work, range(1, size)))


def be_the_chief(size: int, stand_ins: Connection, results: Connection) -> None:
    figures: dict[str, float] = {}
    process, group = psutil.Process(), Chief(size, stand_ins)
    threads_before, bytes_before = process.num_threads(), process.memory_info().rss

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.process_time()
        yield
        figures[name] = time.process_time() - started

    with timed("joining, s"):
        join(group, _cluster(size, 0))
    with timed(f"{SECONDS_OF_HEARTBEATS} s of heartbeats, s"):
        time.sleep(SECONDS_OF_HEARTBEATS)
    figures["more threads"] = process.num_threads() - threads_before
    figures["more memory by then, MB"] = (process.memory_info().rss - bytes_before) / 1e6
    with timed("the manifest's hashes, s"):
        hash_files(group)
    with timed("an epoch's order, s"):
        order.epoch_order(seed=0, epoch=0, size=EXAMPLES)
    with timed("agreeing on an error, s"):
        agree_on_an_error(group)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["more memory at the peak, MB"] = (peak_bytes - bytes_before) / 1e6
    group.watchdog.finish()
    results.send_bytes(json.dumps(figures).encode())


def rehearse(size: int) -> dict[str, float]:
    """Returns the chief's figures. Its times are those of the processor, on all of its threads."""
    context = multiprocessing.get_context("spawn")
    (chiefs_end, others_end), (results, for_results) = context.Pipe(), context.Pipe()
    processes = [
        context.Process(target=be_the_chief, args=(size, chiefs_end, for_results), daemon=True),
        context.Process(target=stand_in_for_all, args=(size, others_end), daemon=True),
    ]
    for process in processes:
        process.start()
    for end in (chiefs_end, others_end, for_results):  # So that each notices if another fails.
        end.close()
    figures: dict[str, float] = json.loads(results.recv_bytes())
    for process in processes:
        process.join()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workers", type=int, nargs="*", default=[8, 128, 1024])
    sizes = parser.parse_args().workers
    columns = list(map(rehearse, sizes))
    print("| workers |", " | ".join(f"{size:,}" for size in sizes), "|")
    print("| --- " * (len(sizes) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{round(column[name], 2):g}" for column in columns), "|")
    if any(column["joining, s"] > MOST_SECONDS_TO_JOIN for column in columns):
        sys.exit(f"Joining takes more than {MOST_SECONDS_TO_JOIN} s.")
    if len({column["more threads"] for column in columns}) > 1:
        sys.exit("The chief's threads grow with the workers.")


if __name__ == "__main__":
    main()
