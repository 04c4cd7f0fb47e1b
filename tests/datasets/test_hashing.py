"""Files are read once, and again whenever they may have changed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash

from official import files
from official.datasets import file_hashes, hashing
from tests.datasets.writers import write_text


@pytest.fixture
def reads(monkeypatch):
    """The files that have been read. None counts as too young to be remembered."""
    paths, hash_of = [], file_hashes._hash_of_content
    monkeypatch.setattr(
        file_hashes, "_hash_of_content", lambda path: paths.append(path) or hash_of(path)
    )
    monkeypatch.setattr(file_hashes, "_NANOSECONDS_TO_SETTLE", -(10**9))
    return paths


def write_files(count):
    paths = [f"data/{number % 2}/{number // 2}" for number in range(count)]
    for number, path in enumerate(paths):
        write_text(path, f"{number:04}")
    return paths


def expected(paths):
    return [xxhash.xxh3_64_intdigest(Path(path).read_bytes()) for path in paths]


def test_only_what_has_changed_is_read_again(reads):
    paths = write_files(600)
    Path(paths[0]).write_bytes(os.urandom(3_000_000))
    assert file_hashes.of_files(paths).tolist() == expected(paths)
    assert sorted(reads) == sorted(paths)

    reads.clear()
    status = os.stat(paths[7])
    write_text(f"{paths[7]}.new", "else")  # As `rsync --times` replaces a file of the same size.
    os.utime(f"{paths[7]}.new", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.replace(f"{paths[7]}.new", paths[7])
    assert file_hashes.of_files(paths).tolist() == expected(paths)
    assert reads == [paths[7]]


def test_folders_that_swap_their_names_get_their_own_hashes(reads):
    paths = write_files(8)
    file_hashes.of_files(paths)
    for old, new in (("0", "2"), ("1", "0"), ("2", "1")):
        os.rename(f"data/{old}", f"data/{new}")
    assert file_hashes.of_files(paths).tolist() == expected(paths)


def test_a_file_that_was_just_written_is_not_remembered():
    paths = write_files(1)
    for content in ("aaaa", "bbbb", "cccc"):  # These may well get the same times.
        write_text(paths[0], content)
        assert file_hashes.of_files(paths).tolist() == expected(paths)
    assert not files.cache_folder().exists()


def test_a_runs_table_serves_where_the_cache_is_empty_or_damaged(reads):
    paths, table = write_files(4), file_hashes.Table()
    with file_hashes.also_using(table):
        file_hashes.of_files(paths)
    table.write(Path("run/table"))
    shutil.rmtree(files.cache_folder())
    reads.clear()
    with file_hashes.also_using(file_hashes.Table.read(Path("run/table"))):
        assert file_hashes.of_files(paths).tolist() == expected(paths)
    assert not reads

    [cached] = files.cache_folder().glob("file-hashes/*")
    cached.write_bytes(cached.read_bytes()[:-1] + b"?")
    assert file_hashes.of_files(paths).tolist() == expected(paths)


def test_what_is_no_readable_file_has_no_hash():
    os.mkfifo("pipe")
    write_text("empty", "")
    assert file_hashes.of_files(["pipe", "empty", "missing", "."]).tolist() == [0] * 4


def test_a_rows_hash_follows_from_its_values_alone(monkeypatch):
    monkeypatch.setattr(hashing, "_BYTES_AT_ONCE", 100)
    numbers = np.arange(60.0).reshape(3, 20).T % 7  # It is not contiguous.
    words = np.array(["a", "bb"] * 10, object)
    rows = [(tuple(number), word) for number, word in zip(numbers, words, strict=True)]
    hashes = hashing.of_rows([numbers, words]).tolist()
    assert [hashes.index(each) for each in hashes] == [rows.index(row) for row in rows]
    assert hashing.of_rows([numbers[5:6], words[5:6]]).tolist() == [hashes[5]]
