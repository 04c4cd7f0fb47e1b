"""Divides this machine's CPUs among local workers, along its sockets and cores."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from official.distribute import cards

SYSFS = Path("/sys")


def plan(workers: int, num_gpus: int | None) -> list[list[int]]:
    """Returns the CPUs of each worker, or nothing if they are not to be pinned.

    Args:
        workers: How many there are.
        num_gpus: As in `Layout`.
    """
    if workers == 1 or not hasattr(os, "sched_getaffinity"):
        return []
    bus_ids = [] if num_gpus == 0 else cards.bus_ids()
    gpus_each = max(len(bus_ids) // workers, 1) if num_gpus == -1 else num_gpus or 1
    first_cards = bus_ids[::gpus_each][:workers]
    return divide(os.sched_getaffinity(0), workers, first_cards)


def divide(
    cpus: Collection[int], workers: int, bus_ids: Sequence[str] = (), sysfs: Path = SYSFS
) -> list[list[int]]:
    """Cuts `cpus` into equal shares of neighbours. Worker i gets one near the card `bus_ids[i]`."""
    each, left_over = divmod(len(cpus), workers)
    if left_over:  # All would wait for the worker with the fewest.
        return []
    ordered = sorted(cpus, key=lambda cpu: _position(cpu, sysfs))
    free = [ordered[start : start + each] for start in range(0, len(ordered), each)]

    chosen = {}
    for worker, bus_id in enumerate(bus_ids):
        nearby = set(_read_list(sysfs / "bus/pci/devices" / bus_id / "local_cpulist"))
        if share := next(filter(nearby.issuperset, free), None):
            chosen[worker] = share
            free.remove(share)
    return [chosen.get(worker) or free.pop(0) for worker in range(workers)]


def _position(cpu: int, sysfs: Path) -> tuple[list[int], list[int], list[int], int]:
    """The socket, memory node and core of `cpu`. Linux often numbers a core's threads far apart."""
    folder = sysfs / f"devices/system/cpu/cpu{cpu}"
    socket = _read_list(folder / "topology/core_siblings_list")
    node = [int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")]
    core = _read_list(folder / "topology/thread_siblings_list")
    return socket, node, core, cpu


def _read_list(file: Path) -> list[int]:
    """Reads the kernel's notation, in which "0-2,8" is 0, 1, 2 and 8. Containers may hide it."""
    try:
        text = file.read_text().strip()
    except OSError:
        return []
    cpus: list[int] = []
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        cpus += range(int(first), int(last or first) + 1)
    return cpus
