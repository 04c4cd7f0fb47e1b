"""GPUs for a machine that has none. docs/gpus.md says what they show, and what they do not.

A process that starts with `environment(...)` gets them when it imports TensorFlow, and so does
every process that it starts. The other functions here are for use inside such a process.
"""

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
_UNLIMITED = 2**60


class Event(NamedTuple):
    """Something that happened `count` times. Ops that only alias or read shapes are left out.

    kind            name                    what it is
    to_gpu                                  a copy from the host
    from_gpu        the graph's edge        a copy to the host
    between_gpus                            a copy to `gpu` from another
    kernel          the op                  a GPU's kernel
    host_kernel     the op                  one that computes in the host's memory, as for int32
    cpu_kernel      the op                  the CPU's kernel, in a graph that also runs on a GPU
    build           the op                  a GPU's kernel is made, as its graph is instantiated
    collective      nccl, ring or auto      what an all-reduce asks to be carried by
    """

    kind: str
    gpu: int  # -1 for the last three kinds.
    name: str
    dtype: str  # This and `elements` are those of the largest tensor involved.
    elements: int
    count: int
    bytes: int  # Read and written, by all of them together.


def environment(library, gpus, bytes_each=_UNLIMITED):
    """Returns the variables that give a process `gpus` mock GPUs, from a built `library`."""
    return {
        "PYTHONPATH": os.pathsep.join([str(FOLDER / "startup"), str(FOLDER.parents[2])]),
        "MOCK_GPU_LIBRARY": str(library),
        "MOCK_GPU_COUNT": str(gpus),
        "MOCK_GPU_BYTES": str(bytes_each),
    }


def is_installed():
    return "MOCK_GPU_LIBRARY" in os.environ


def install():
    """Call it after importing TensorFlow, and before that lists its devices."""
    count, bytes_each = int(os.environ["MOCK_GPU_COUNT"]), int(os.environ["MOCK_GPU_BYTES"])
    if problem := _library().mock_install(count, ctypes.c_int64(bytes_each)):
        raise RuntimeError(f"The mock GPU cannot be installed: {problem.decode()}.")


def take_events():
    """Returns what has happened since the last call."""
    events = []
    for line in _library().mock_take_events().decode().splitlines():
        kind, gpu, name, dtype, *numbers = line.split("\t")
        events.append(Event(kind, int(gpu), name, dtype, *map(int, numbers)))
    return events


def take_peak_bytes(gpu):
    """Returns the most memory that tensors have held on a GPU since the last call."""
    return _library().mock_take_peak_bytes(gpu)


def set_dry_run(is_dry):
    """In a dry run, costly kernels give zeros without computing. Only the counts mean anything."""
    _library().mock_set_dry_run(is_dry)


@functools.cache
def _library():
    library = ctypes.CDLL(os.environ["MOCK_GPU_LIBRARY"])
    library.mock_install.restype = ctypes.c_char_p
    library.mock_take_events.restype = ctypes.c_char_p
    library.mock_take_peak_bytes.restype = ctypes.c_int64
    return library
