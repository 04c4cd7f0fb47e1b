"""The code of earlier releases, from git."""

import io
import subprocess
import tarfile

import pytest

from tests.support import ROOT, processes

COMMITS = {"0.2.0": "305f1cea", "0.3.0": "942b197", "0.4.0": "6372d7a1"}


def since(first):
    """That release and all later ones."""
    versions = list(COMMITS)
    return versions[versions.index(first) :]


every_release = pytest.mark.parametrize("version", since("0.2.0"))
since_0_3 = pytest.mark.parametrize("version", since("0.3.0"))
since_0_4 = pytest.mark.parametrize("version", since("0.4.0"))


def extract(release, folder):
    """Puts the package `official`, the manual and the examples into `folder`, as released."""
    commit = COMMITS[release]
    command = ["git", "-C", ROOT, "archive", commit, "official", "docs", "examples"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    processes.require(not archive.returncode, f"this checkout lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
