"""Feeds mutated samples to a parser, under caps on time and memory, and counts what comes of it."""

import contextlib
import dataclasses
import logging
import os
import resource
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

import psutil

from official import files
from official.datasets import progress
from official.errors import UserError

SECONDS = 10  # Of CPU time for one input, so a busy machine does not count against it.
BYTES = 512 * 2**20  # Beyond what the process holds before the first input.


class File(NamedTuple):
    content: bytes
    mutate: Callable[[bytes, Random], bytes] | None = None  # None for a file that stays as it is.


class Sample(NamedTuple):
    """A valid input: a folder, and how a user's command reads it."""

    read: Callable[[Path], object]
    files: dict[str, File]
    weight: float = 1  # Samples that are slow to read are drawn less often.


class Fault(NamedTuple):
    number: int
    error: str  # Its type and its place, which the inputs that show one bug have in common.
    details: str


@dataclasses.dataclass
class Report:
    results: int = 0
    user_errors: int = 0
    faults: list[Fault] = dataclasses.field(default_factory=list)
    seconds: float = 0  # Of CPU time, with that of mutating.
    slowest: tuple[float, int] = (0, 0)  # The CPU time of one input, and its number.


class OutOfTime(BaseException):
    """No `Exception`, which a parser might take for a sign of a damaged file."""


def run(name, samples, numbers, seed=0, seconds=SECONDS):
    """Tries the inputs with these numbers. The caps hold for the whole process meanwhile."""
    report = Report()
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="fuzz-", dir=memory) as root, _without_outputs():
        folders = [Path(root, str(index)) for index in range(len(samples))]
        for sample, folder in zip(samples, folders, strict=True):
            write(folder, {path: file.content for path, file in sample.files.items()})
            sample.read(folder)  # A sample that is refused as it is would test nothing.

        started = time.process_time()
        with capped_memory():
            for number in numbers:
                index, changes = mutant(name, samples, number, seed)
                sample, folder = samples[index], folders[index]
                write(folder, changes)
                _try(sample, folder, number, seconds, report)
                write(folder, {path: sample.files[path].content for path in changes})
        report.seconds = time.process_time() - started
    return report


def mutant(name, samples, number, seed):
    """Returns the index of a sample, and new contents for some of its files. None removes one."""
    random = Random(f"{seed} {name} {number}")
    [index] = random.choices(range(len(samples)), [sample.weight for sample in samples])
    mutable = {path: file for path, file in samples[index].files.items() if file.mutate}
    changes = {}
    for path in random.choices(list(mutable), k=random.choice([1, 1, 1, 2])):
        content, mutate = mutable[path]
        changes[path] = None if random.random() < 0.01 else mutate(content, random)
    return index, changes


def write(folder, contents):
    for name, content in contents.items():
        path = folder / name
        if content is None:
            path.unlink()
        else:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
            path.write_bytes(content)


def _try(sample, folder, number, seconds, report):
    started = time.process_time()
    try:
        with capped_time(seconds):
            sample.read(folder)
        report.results += 1
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a library of Rust is no `Exception`.
        if is_refusal(error):
            report.user_errors += 1
        else:
            report.faults.append(_fault(number, error))
    report.slowest = max(report.slowest, (time.process_time() - started, number))


def is_refusal(error):
    """A `UserError` that stands for a `MemoryError` is none: only the cap has brought it about."""
    cause = error
    while cause and not isinstance(cause, MemoryError):
        cause = cause.__context__
    return isinstance(error, UserError) and cause is None


def _fault(number, error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if f"{os.sep}official{os.sep}" in frame.filename]
    last = (ours or frames)[-1]
    kind = "MemoryError" if isinstance(error, UserError) else type(error).__name__
    place = f"{os.path.basename(last.filename)}:{last.lineno}"
    lines = "".join(traceback.format_exception(error, limit=-6)).splitlines()
    details = "\n".join(ascii(line[:200])[1:-1] for line in lines)
    return Fault(number, f"{kind} at {place}", details)


@contextlib.contextmanager
def capped_time(seconds=SECONDS):
    def give_up(*_):
        raise OutOfTime(f"It took more than {seconds} s.")

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextlib.contextmanager
def capped_memory():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    in_use = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _without_outputs():
    """No warnings, and no cache: it tells files apart by time, and mutants come too fast."""
    logging.disable(logging.WARNING)
    try:
        no_cache = mock.patch.object(files, "cache_folder", lambda: Path(os.devnull))
        with no_cache, progress.shown(False):
            yield
    finally:
        logging.disable(logging.NOTSET)
