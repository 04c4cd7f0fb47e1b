"""A small disk of our own, which can be filled."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_VARIABLE = "SAMESTEP_HAS_OWN_MOUNTS"


def restart_with_own_mounts() -> None:
    """In namespaces of its own, any user may mount, and the mounts end with the process."""
    if _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = "1"
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--mount", *as_root, sys.executable, *sys.orig_argv[1:]])


@contextlib.contextmanager
def mounted() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512m", "tmpfs", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk: Path, filler: BinaryIO) -> None:
    """Makes `filler`, a file on the disk, take all the room that is left."""
    size = os.fstat(filler.fileno()).st_size
    if free := shutil.disk_usage(disk).free:
        with contextlib.suppress(OSError):  # Another writer was quicker.
            os.posix_fallocate(filler.fileno(), size, free)
