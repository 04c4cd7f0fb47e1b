"""Sets a process up before TensorFlow loads."""

import atexit
import contextlib
import gc
import importlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from official.command import late_imports
from official.distribute.layout import Layout
from official.errors import UserError
from official.training.settings import Settings

READ_AT_IMPORT = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # Our defaults that change TensorFlow's results.
SILENT = {"TF_CPP_MIN_LOG_LEVEL": "3"}
QUIET_START = os.path.join(os.path.dirname(__file__), "quiet_start.py")
# What --portable sets, whatever the user's own values.
PORTABLE = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_SET_ONEDNN_FPMATH_MODE": "",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ONEDNN_CPU_ISA_HINTS": "NO_HINTS",
    "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT",
}
_MOST_GLOO_SECONDS = 2_000_000  # It counts milliseconds in 32 bits.


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of lasting objects, which Python would keep scanning."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # It would scan them once more as it exits.


def open_closed_streams() -> None:
    """Else the next file to be opened would get a stream's number, and all that is printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "r+" if number else "r", closefd=False))


class NeedsRestart(UserError):
    """This process is not set up for its run. A command starts anew, and other callers see this.

    Args:
        message: What the user can do instead.
        flags: To be added to the command.
        variables: To be added to the environment.
    """

    def __init__(
        self, message: str, flags: Sequence[str] = (), variables: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.flags = flags
        self.variables = variables or {}

    def restart(self, command: list[str]) -> NoReturn:
        sys.stdout.flush()
        os.execve(sys.executable, [*command, *self.flags], {**os.environ, **self.variables})


def check_nothing_came_early(settings: Settings) -> None:
    """Under --portable, raises if NumPy or TensorFlow has loaded with other kernels."""
    has_onednn_off = "tensorflow" in sys.modules and os.getenv("TF_ENABLE_ONEDNN_OPTS") != "1"
    if settings.portable and (has_onednn_off or _numpy_levels_above_avx2("found")):
        variables = _portable_environment()
        if variables.items() <= os.environ.items():  # A restart would change nothing.
            raise UserError(
                "NumPy uses AVX-512 despite NPY_DISABLE_CPU_FEATURES.", advice="Give --noportable."
            )
        assignments = shlex.join(f"{name}={value}" for name, value in variables.items())
        message = f"For portable=True in a cluster, start the script with: {assignments}"
        raise NeedsRestart(message, variables=variables)


def _portable_environment() -> dict[str, str]:
    levels = _numpy_levels_above_avx2("found") + _numpy_levels_above_avx2("not found")
    return PORTABLE | {"NPY_DISABLE_CPU_FEATURES": " ".join(levels)}


def _numpy_levels_above_avx2(status: str) -> list[str]:
    """With AVX-512, NumPy has other code for `exp`, `log`, `power` and the like."""
    extensions: Any = np.show_config(mode="dicts")["SIMD Extensions"]
    levels = extensions.get(status, [])
    return [level for level in levels if level.startswith(("AVX512", "X86_V4"))]


def check_tensorflow_has_our_defaults(verbose: bool = False) -> None:
    """A one-file model loads it before they are set, so its bits would depend on its starter."""
    defaults = READ_AT_IMPORT if verbose else READ_AT_IMPORT | SILENT
    if "tensorflow" in sys.modules and not defaults.keys() <= os.environ.keys():
        missing = {name: value for name, value in defaults.items() if name not in os.environ}
        raise NeedsRestart("TensorFlow has loaded too early.", variables=missing)


def starting_quietly(command: list[str]) -> list[str]:
    """If this program has loaded TensorFlow by itself, its later starts get no banners."""
    python, program, *_ = [*command, "-"]
    has_no_python_options = program == "-m" or not program.startswith("-")
    if "tensorflow" in sys.modules and has_no_python_options and not sys.flags.safe_path:
        return [python, QUIET_START, *command[1:]]
    return command


def load_tensorflow_quietly() -> None:
    """It writes some banners whatever TF_CPP_MIN_LOG_LEVEL says."""
    with loading_quietly(), late_imports.putting_off():
        importlib.import_module("tensorflow")
        importlib.import_module("keras")


def environment(settings: Settings, layout: Layout) -> dict[str, str]:
    """Defaults that TensorFlow and Horovod read when they load. The user's own values win."""
    if layout.cluster.is_elastic:
        # Some ranks learn of a death only by Gloo's time-out. A slow worker does not trip it.
        gloo_timeout = min(settings.peer_timeout, 30)
    else:
        # The watchdog should time out first, because it can name the lost peer and Gloo cannot.
        gloo_timeout = min(20 * settings.peer_timeout, _MOST_GLOO_SECONDS)
    defaults = {
        **READ_AT_IMPORT,
        # Each GPU gets threads of its own to launch kernels, which decoding cannot hold up.
        "TF_GPU_THREAD_MODE": "gpu_private",
        # The driver's largest, so that kernels which it compiles for a new card are kept.
        "CUDA_CACHE_MAXSIZE": str(2**32),
        "HOROVOD_CYCLE_TIME": "1",
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(gloo_timeout)),
        "HOROVOD_STALL_CHECK_DISABLE": "1",
    }
    if settings.dtype != "fp32":
        # cuDNN's batch norm would otherwise transpose its input and its output. It may overflow
        # in this mode, which in 32 bits would spare it nothing.
        defaults["TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"] = "1"
    if layout.cluster.local_size == layout.cluster.size and not layout.cluster.is_elastic:
        # NCCL would listen on an outward interface, and for its diagnostics on a further port.
        defaults |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if settings.mode == "export" and settings.dtype == "fp32":
        # The check runs 2-D convolutions on single images. See `official.layers.convolution`.
        defaults["TF_ENABLE_ONEDNN_OPTS"] = "0"
    if settings.profile_steps:
        defaults["HOROVOD_TIMELINE"] = "DYNAMIC"
    if not settings.verbose:
        defaults |= SILENT
        defaults["GRPC_VERBOSITY"] = "NONE"
        defaults["HOROVOD_LOG_LEVEL"] = "fatal"
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if settings.portable:
        chosen |= _portable_environment()
    return chosen | {"KERAS_BACKEND": "tensorflow"}


@contextlib.contextmanager
def loading_quietly() -> Iterator[None]:
    """Hides what C++ libraries write while they load, unless loading fails."""
    if sys.__stderr__ is None:  # It was closed before Python started.
        yield
        return
    original = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        except Exception:
            noise.seek(0)
            os.write(original, noise.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
