"""The code of earlier releases, from git."""

import io
import subprocess
import tarfile

import pytest

from tests.support import ROOT, processes

COMMITS = {"0.2.0": "305f1cea", "0.3.0": "942b197", "0.4.0": "c22c929a"}
every_release = pytest.mark.parametrize("version", list(COMMITS))
since_0_3 = pytest.mark.parametrize("version", list(COMMITS)[1:])


def extract(release, folder):
    """Puts the package `official`, the manual and the examples into `folder`, as released."""
    commit = COMMITS[release]
    command = ["git", "-C", ROOT, "archive", commit, "official", "docs", "examples"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    processes.require(not archive.returncode, f"this checkout lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
