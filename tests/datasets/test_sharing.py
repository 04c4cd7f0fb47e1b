"""Workers share the indexing. Threads stand for them here, and one test has real ones."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from official.datasets import sharing
from official.datasets.formats import mask_survey, page_pairs, paired_files, record_index, records
from official.errors import UserError
from tests.datasets.writers import save
from tests.support import processes

KEYS = records.Keys("image/encoded", "image/class/label", "image/class/synset")


class Worker:
    def __init__(self, index, board, barrier):
        self.index, self.size = index, len(board)
        self._board, self._barrier = board, barrier

    def gather_bytes(self, content):
        self._board[self.index] = content
        self._barrier.wait()
        gathered = list(self._board)
        self._barrier.wait()
        return gathered


def on_workers(count, load):
    """Returns what `load(index)` gives on each, or its error's text. None may be left waiting."""
    board, barrier = [None] * count, threading.Barrier(count, timeout=30)

    def work(index):
        worker = Worker(index, board, barrier)
        try:
            with sharing.among(worker):
                result = load(index)
        except UserError as error:
            result = str(error)
        assert worker.gather_bytes(b"in step") == [b"in step"] * count
        return result

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def squares(items, reads, bad=None):
    def read(item):
        reads.append(item)
        if item == bad:
            raise UserError(f"{item} is bad.")
        return [np.array(item**2)] * (item % 3)

    results = sharing.map_files(read, items, identify=lambda: str(items))
    return [[int(array) for array in arrays] for arrays in results]


def expected_squares(items):
    return [[item**2] * (item % 3) for item in items]


@settings(max_examples=25)
@given(st.integers(1, 4), st.integers(0, 9))
def test_each_item_is_read_once_and_all_get_every_result(num_workers, num_items):
    reads, items = [], range(num_items)
    results = on_workers(num_workers, lambda _: squares(items, reads))
    assert results == [expected_squares(items)] * num_workers
    assert sorted(reads) == list(items)


MISHAPS = ["none", "fails first", "fails between", "has no files", "has other files", "bad file"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(MISHAPS), min_size=2, max_size=3))
def test_whatever_befalls_the_workers_none_hangs_and_none_gets_a_wrong_result(mishaps):
    def load(index):
        mishap = mishaps[index]
        if mishap == "has no files":
            return "nothing"
        if mishap == "fails first":
            raise UserError("first")
        items = range(1, 8) if mishap == "has other files" else range(7)
        own_item = items[index]
        first = squares(items, [], bad=own_item if mishap == "bad file" else None)
        if mishap == "fails between":
            raise UserError("between")
        return first, squares(range(4), [])

    for index, result in enumerate(on_workers(len(mishaps), load)):
        assert result == {
            "none": (expected_squares(range(7)), expected_squares(range(4))),
            "has other files": (expected_squares(range(1, 8)), expected_squares(range(4))),
            "has no files": "nothing",
            "fails first": "first",
            "fails between": "between",
            "bad file": f"{index} is bad.",
        }[mishaps[index]]  # fmt: skip


def write_shards(folder, labels):
    """Writes a shard of two records for each label."""
    folder.mkdir()
    shards = [folder / f"train-{n:05}-of-{len(labels):05}" for n in range(len(labels))]
    for shard, label in zip(shards, labels, strict=True):
        example = tf.train.Example()
        features = example.features.feature
        features[KEYS.image].bytes_list.value.append(
            tf.io.encode_jpeg(np.full((8, 8, 3), label, np.uint8)).numpy()
        )
        features[KEYS.label].int64_list.value.append(label)
        features[KEYS.class_name].bytes_list.value.append(b"n%d" % label)
        with tf.io.TFRecordWriter(str(shard)) as writer:
            writer.write(example.SerializeToString())
            writer.write(example.SerializeToString())
    return shards


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda first, *rest: calls.append(first) or function(first, *rest)
    )
    return calls


def test_each_shard_is_scanned_on_one_host_and_cached_on_all(monkeypatch):
    shards = [write_shards(Path(host), labels=[3, 1, 2]) for host in "ab"]
    scanned = counting(monkeypatch, record_index, "_scan")
    for source in on_workers(2, lambda index: records.RecordSource(shards[index], KEYS)):
        assert source.labels.tolist() == [3, 3, 1, 1, 2, 2]
        assert source.class_names == {1: "n1", 2: "n2", 3: "n3"}
    records.RecordSource(shards[1], KEYS)
    assert sorted(scanned) == [shards[0][0], shards[0][2], shards[1][1]]


def test_a_host_with_other_records_under_the_same_names_reads_its_own():
    shards = [write_shards(Path("a"), labels=[1, 2]), write_shards(Path("b"), labels=[2, 1])]
    labels = on_workers(2, lambda index: records.RecordSource(shards[index], KEYS).labels.tolist())
    assert labels == [[1, 1, 2, 2], [2, 2, 1, 1]]


def test_a_shared_survey_reads_each_pair_once_and_finds_the_same(monkeypatch):
    for number in range(5):
        save(Path(f"images/{number}.png"), np.full((2, 2), 10 * number, np.uint8))
        save(Path(f"masks/{number}.png"), np.full((2, 2), number, np.uint8))
    dataset = paired_files.find(Path())
    read = counting(monkeypatch, page_pairs, "read")
    for survey in on_workers(3, lambda _: mask_survey.survey(dataset)):
        assert (survey.coding.values, survey.mean) == ([0, 1, 2, 3, 4], [20])
    assert sorted(read) == dataset.splits["train"]


@pytest.mark.slow
def test_real_workers_train_on_shared_records_and_stop_together_at_a_bad_shard(tmp_path):
    def train(*flags):
        command = "-m official.resnet --num_workers 2 --resnet_size 9 --image_size 8 -bs 4"
        command += " --max_train_steps 1"
        environment = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return processes.finish(processes.PYTHON, command, *flags, env=environment)

    shards = write_shards(Path("good"), labels=[1, 1, 1, 2, 2, 2])
    done = train("--data_dir good --model_dir run")
    assert done.status == 0, done.output

    shutil.copytree("good", "bad")
    Path("bad", shards[1].name).write_bytes(shards[1].read_bytes()[:-1])
    done = train("--data_dir bad --model_dir other")
    assert done.status == 2, done.output
    assert done.output.count(f"{shards[1].name} is cut off") == 1
