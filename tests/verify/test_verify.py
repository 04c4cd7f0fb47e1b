import re

import pytest

from tests.support import ROOT, processes
from tests.support.processes import PYTHON

VERIFY = (PYTHON, "-m official.verify")


def test_the_worked_example_passes_on_every_strategy():
    processes.require_horovod()
    assert len((ROOT / "examples/next_letter.py").read_text().splitlines()) < 100
    strategies = "--strategies mirrored,multi_worker_mirrored,horovod"
    done = processes.finish(*VERIFY, strategies, "examples.next_letter --width 8", timeout=600)
    assert done.status == 0, done.output
    assert re.search(r"micro-batches of 64 +same( +close){3}\n", done.output)
    for layout in ("mirrored", "multi_worker_mirrored", "horovod"):
        assert re.search(rf"\n{layout}, 2( +same){{5}}\n", done.output)


@pytest.mark.parametrize(
    ("fault", "strategies", "finding"),
    [
        ("dropout", "one_device", r"resumed: differs first at step 4: loss.*\n.*\(Dropout\) draws"),
        ("batch_norm", "", r"step 1: .* of net/first/kernel.*\n.*over a replica's share"),
        ("own_norm", "", r"step 1: .* of net/first/kernel.*\n.*over a replica's share"),
        ("mean", "", r"step 1: .*\n.*loss_l2 is averaged per replica"),
        (
            "augmentation",
            "mirrored",
            r"2: differs first at step 1: 'x' of .*\n.*Unkeyed augmentation",
        ),
    ],
)
def test_planted_faults_are_caught_and_explained(fault, strategies, finding):
    # A batch of 12 is one micro-batch unless the verifier makes them smaller, as it must at first.
    flags = "" if fault == "mean" else "--micro_batch_size 3"
    done = processes.finish(
        *VERIFY, f"--strategies={strategies} tests.verify.faulty --fault", fault, flags
    )
    assert done.status == 1, done.output
    assert "DIFFERS" in done.output
    assert re.search(finding, done.output), done.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("official.mnist --num_gpus=2", "chooses --num_gpus itself"),
        ("official.mnist --bogus", "Unknown command line flag 'bogus'"),
        ("--replicas 1 official.mnist", "2 or more"),
        ("official.nothing", "No module named official.nothing"),
        ("this", "took 0 steps"),
    ],
)
def test_a_wrong_command_gets_a_message(arguments, message):
    done = processes.finish(*VERIFY, arguments)
    assert (done.status, message in done.output) == (2, True), done.output
    assert "Traceback" not in done.output
