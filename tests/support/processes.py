"""Real processes for tests, each with a time-out, and none left behind."""

import contextlib
import functools
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from tests.support import ROOT, require, words

PYTHON = Path(sys.executable)


class Process:
    """A command and all that it starts. Use it in a `with`."""

    def __init__(self, *command, env=None, cwd=None, stderr=subprocess.STDOUT):
        self._mark = uuid.uuid4().hex  # Inherited, so that even orphans can be found.
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "HOROVOD_"))}
        ours = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "TEST_MARK": self._mark}
        self.environment = inherited | ours | (env or {})
        self.popen = subprocess.Popen(
            words(*command),
            env=self.environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=stderr,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, _type, error, _traceback):
        if error:  # The cause may lie with any of a test's processes.
            error.add_note(self._describe())
        self.kill()

    def kill(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait(30)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def status(self):
        return self.popen.returncode

    def family(self):
        """The living processes that came from this one, oldest first."""
        found = psutil.process_iter(["environ", "pid"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_MARK") == self._mark]

    def wait_for(self, text, timeout=180):
        until(lambda: text in self.output or self.popen.poll() is not None, timeout)
        assert text in self.output, self.output

    def finish(self, timeout=300):
        assert until(lambda: self.popen.poll() is not None, timeout), f"It hangs:\n{self.output}"
        assert until(lambda: not self.family(), 10), f"Left behind: {self.family()}"
        return self

    def _describe(self):
        state = "still runs" if self.popen.poll() is None else f"ended with status {self.status}"
        return f"`{shlex.join(self.popen.args)}` {state}:\n{self.output[-2000:]}"


def finish(*command, timeout=300, **options):
    with Process(*command, **options) as process:
        return process.finish(timeout)


def until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def require_horovod(mpi=False):
    require(importlib.util.find_spec("horovod"), "Horovod is not built: it needs g++ and make")
    require(not mpi or _horovod_has_mpi(), "Horovod is built without MPI")


@functools.cache
def _horovod_has_mpi():
    from horovod.tensorflow import mpi_built

    return bool(shutil.which("mpirun") and mpi_built())
