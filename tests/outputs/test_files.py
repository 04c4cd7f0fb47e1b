"""The ways of replacing a file or a folder."""

import errno
import os
from pathlib import Path

import pytest

from official import files
from tests.outputs.support import contents

OUT = Path("out")


def replace_file():
    files.write_bytes(OUT / "a", b"new")


def publish():
    with files.publishing(OUT) as staged:
        (staged / "a").write_bytes(b"new")


def replace_folder():
    with files.replacing_folder(OUT) as staged:
        (staged / "a").write_bytes(b"new")


@pytest.fixture(params=[replace_file, publish, replace_folder])
def replace(request, clean_slate):
    files.write_bytes(OUT / "a", b"old")
    return request.param


def test_the_file_is_synced_before_it_has_its_name_and_the_folder_after(replace, monkeypatch):
    synced = set()
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.add((os.fstat(fd).st_ino, (OUT / "a").read_bytes()))
    )
    replace()
    folder = Path() if replace is replace_folder else OUT
    assert {((OUT / "a").stat().st_ino, b"old"), (folder.stat().st_ino, b"new")} <= synced


def test_a_disk_that_fails_only_when_it_is_synced_costs_nothing(replace, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(files.WriteError, match=r"Input/output error\..* fix that"):
        replace()
    assert contents(".") == {OUT / "a": b"old"}


def test_a_staging_folder_is_removed_only_once_it_is_abandoned():
    abandoned = OUT / ".partial-samestep-killed"
    abandoned.mkdir(parents=True)
    with files.publishing(OUT) as in_use:
        assert abandoned.exists()  # Its writer may be about to lock it.
        for folder in (abandoned, in_use):
            os.utime(folder, (0, 0))
        replace_file()
        assert (abandoned.exists(), in_use.exists()) == (False, True)
