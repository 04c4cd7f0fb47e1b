"""Sums through shared memory: by themselves in real processes, and as a run's all-reduce."""

import json
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from official.distribute import shared_memory
from official.run.checkpoints import Checkpoints
from tests.support import processes
from tests.support.processes import PYTHON

MNIST = "-m official.mnist --deterministic --batch_size 8 --micro_batch_size 4"


def sums(memory, index):
    random, found = np.random.default_rng(0), []
    for size in [1, 2, 1000, 5_000_001, *random.integers(1, 50_000, 40)]:  # One takes two rounds.
        arrays = random.normal(size=[3, size]).astype(np.float32)
        expected = (arrays[0] + arrays[1]) + arrays[2]
        found.append(np.array_equal(memory.sum(arrays[index]), expected))
    found.append(memory.sum(np.full([2, 2], 2**40 + index)).tolist() == [[3 * 2**40 + 3] * 2] * 2)
    return all(found)


def other_sizes(memory, index):
    return memory.sum(np.ones(4 + index))


def one_dies(memory, index):
    return os._exit(0) if index == 2 else memory.sum(np.ones(4))


def one_is_absent(memory, index):
    threading.Timer(0.2, memory.abort).start()
    return None if index == 2 else memory.sum(np.ones(4))


def work(scenario, index, board, barrier):
    def gather(value):
        board[index] = json.dumps(value)
        barrier.wait(60)
        values = [json.loads(board[worker]) for worker in range(3)]
        barrier.wait(60)
        return values

    try:
        outcome = scenario(shared_memory.connect(index, 3, gather), index)
    except (ValueError, OSError) as error:
        outcome = "lost" if isinstance(error, ConnectionError) else str(error)
    board[f"outcome {index}"] = outcome
    if scenario is not one_dies:
        barrier.wait(60)


def outcomes(scenario):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        board, barrier = manager.dict(), manager.Barrier(3)
        workers = [
            context.Process(target=work, args=(scenario, index, board, barrier))
            for index in range(3)
        ]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(120)
        finally:
            for worker in workers:
                worker.kill()
        return [board.get(f"outcome {index}") for index in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (sums, [True] * 3),
        (other_sizes, ["The workers are adding up arrays of different sizes."] * 3),
        (one_dies, ["lost", "lost", None]),
        (one_is_absent, ["lost", "lost", None]),
    ],
)
def test_three_processes(scenario, expected):
    assert outcomes(scenario) == expected


def test_a_process_of_another_container_is_not_taken_for_a_worker():
    def gather(value):
        if not isinstance(value, dict):
            return [value, True]
        path, _ = value["inbox"]
        return [value, value | {"inbox": [path, "pipe:[1]"]}]

    before = len(os.listdir("/proc/self/fd"))
    assert shared_memory.connect(0, 2, gather) is None
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.quiet
def test_a_frozen_peer_costs_no_step_and_grpc_has_the_same_bits():
    forever = "--num_workers 2 --log_every_steps 1 --peer_timeout 6 --model_dir run"
    with processes.Process(PYTHON, MNIST, forever) as job:
        job.wait_for("step 3 ")
        assert "all-reduce: shared memory" in job.output
        [*_, last_worker] = [p for p in job.family() if "TF_CONFIG" in p.environ()]
        last_worker.send_signal(signal.SIGSTOP)
        assert job.finish(60).status == 1, job.output
    [step] = Checkpoints(Path("run")).steps()

    hashes = []
    for folder, flags in (("run", ""), ("ring", "--num_workers 2 --all_reduce_alg ring")):
        limit = f"--max_train_steps {step + 1} --model_dir {folder}"
        done = processes.finish(PYTHON, MNIST, flags, limit)
        hashes.append(json.loads(Path(folder, "results.json").read_text())["weights_sha256"])
    assert "all-reduce: ring over gRPC" in done.output
    assert hashes[0] == hashes[1]
