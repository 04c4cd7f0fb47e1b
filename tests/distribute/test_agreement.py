import contextlib
import json
import re
from pathlib import Path

import pytest

from tests.distribute.scenarios import TWELVE_STEPS, squares
from tests.support import layouts, processes, run, slow_toy
from tests.support.processes import PYTHON


def test_stopped_on_two_workers_and_resumed_on_three_ranks(observed):
    whole = run(squares(), TWELVE_STEPS)["weights_sha256"]
    resumed = observed(layouts.FINISHES)["resumed"]  # The last from a checkpoint before a cut one.
    assert [(results["step"], results["weights_sha256"]) for results in resumed] == [
        (12, whole)
    ] * 3


def test_early_stopping_follows_the_global_loss(observed):
    assert observed(layouts.STOPS)["early_stopping"] == 5


def test_unlike_flags_data_and_weights_are_named_on_every_worker(observed):
    expected = (
        "differ in --learning_rate: worker 0 has 1.0, and worker 1 has 2.0",
        "differ in train: worker 0 has 3 examples .* worker 1 has 4 examples",
        "weights of replica 1 differ",
        "differ in oneDNN's switches: .*worker 1 has .*ONEDNN_MAX_CPU_ISA=AVX2.* Use --portable",
    )
    for pattern, (chief, other) in zip(expected, observed(layouts.STOPS)["refusals"], strict=True):
        assert re.search(pattern, chief)
        assert other == chief


RESUME = "-m tests.support.slow_toy --model_dir run"


@pytest.fixture
def stopped():
    """A deterministic run in `0/run`. Worker 1 works in `1`, and so cannot see it."""
    classes = slow_toy.SlowSettings, slow_toy.load_task()
    run(classes, slow_toy.FLAGS, "--model_dir 0/run --max_train_steps 7")
    Path("1").mkdir()


@pytest.mark.slow
def test_a_cluster_resumes_a_deterministic_run_without_the_flag(stopped, undisturbed):
    hosts = "--worker_hosts", ",".join(processes.free_addresses(2))
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(processes.Process(PYTHON, RESUME, *hosts, "--task_index", i, cwd=i))
            for i in "01"
        ]
        assert [worker.finish().status for worker in workers] == [0, 0], workers[0].output
    assert json.loads(Path("0/run/results.json").read_text())["weights_sha256"] == undisturbed
