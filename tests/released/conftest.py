"""What release 0.2.0 promised. Its code comes from git, and its runs from the folder `0.2.0/`.

Never write those runs anew. Each is `python -m official.MODEL` with the flags in `flags.txt`,
stopped at step 2. `resumed.json` is what that release reached when it went on to the end.
"""

import io
import subprocess
import tarfile

import pytest

from tests.support import ROOT, processes

COMMIT = "305f1cea"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the package `official` as it was released."""
    command = ["git", "-C", ROOT, "archive", COMMIT, "official"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    processes.require(not archive.returncode, f"this checkout lacks the commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
