"""Sets a process up before TensorFlow loads."""

import atexit
import contextlib
import gc
import os
import sys
import tempfile
from collections.abc import Iterator

from official.distribute.layout import Layout
from official.training.settings import Settings

READ_AT_IMPORT = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # Our defaults that change TensorFlow's results.
# The verifier's flags for a script that calls `api.fit`, as a JSON list.
FIT_FLAGS_VARIABLE = "SAMESTEP_FIT_FLAGS"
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


def restart_if_tensorflow_came_early(command: list[str]) -> None:
    """A one-file model loads it before our defaults, so its bits would depend on who started it."""
    if "tensorflow" in sys.modules and not all(name in os.environ for name in READ_AT_IMPORT):
        sys.stdout.flush()
        defaults = {"TF_CPP_MIN_LOG_LEVEL": "3", **READ_AT_IMPORT}
        os.execve(sys.executable, command, defaults | os.environ)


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
        # In 16 bits, cuDNN's batch norm would otherwise transpose its input and its output.
        "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT": "1",
        "HOROVOD_CYCLE_TIME": "1",
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(int(gloo_timeout)),
        "HOROVOD_STALL_CHECK_DISABLE": "1",
    }
    if settings.profile_steps:
        defaults["HOROVOD_TIMELINE"] = "DYNAMIC"
    if not settings.verbose:
        defaults["TF_CPP_MIN_LOG_LEVEL"] = "3"
        defaults["GRPC_VERBOSITY"] = "NONE"
        defaults["HOROVOD_LOG_LEVEL"] = "fatal"
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return chosen | {"KERAS_BACKEND": "tensorflow"}


@contextlib.contextmanager
def loading_quietly() -> Iterator[None]:
    """Hides what C++ libraries write while they load, unless loading fails."""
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
