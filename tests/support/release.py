"""The code of release 0.2.0, from git."""

import io
import subprocess
import tarfile

from tests.support import ROOT, processes

COMMIT = "305f1cea"


def extract(folder):
    """Puts the package `official` into `folder`, as it was released."""
    command = ["git", "-C", ROOT, "archive", COMMIT, "official"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    processes.require(not archive.returncode, f"this checkout lacks the commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
