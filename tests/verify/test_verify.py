import re

import pytest

from official.verify.verifier import Verifier
from tests.support import ROOT, processes, run
from tests.support.processes import PYTHON
from tests.verify import faulty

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
    ("fault", "finding"),
    [
        ("dropout", r"mirrored, 2: differs first at step 1: loss.*\n.*\(Dropout\) draws"),
        ("batch_norm", r"step 1: .* of net/first/kernel.*\n.*over a replica's share"),
        ("own_norm", r"step 1: .* of net/first/kernel.*\n.*over a replica's share"),
        ("mean", r"step 1: .*\n.*loss_l2 is averaged per replica"),
        ("augmentation", r"2: differs first at step 1: 'x' of .*\n.*Unkeyed augmentation"),
        ("metric_mean", r"step 1: m is .*\n.*m is averaged per replica"),
        ("eval_mean", r"at evaluation: .*\n.*loss_l2 is averaged per replica"),
        ("none", "^$"),
    ],
)
def test_planted_faults_are_caught_and_explained(fault, finding, tmp_path, monkeypatch):
    def launch_here(module, flags):
        try:
            run((faulty.FaultySettings, faulty.load_task()), *flags)
        except Exception as error:
            return 1, str(error)
        return 0, ""

    monkeypatch.setattr("official.verify.runs.launch", launch_here)
    # Its batch is one micro-batch, which the verifier must cut up.
    verifier = Verifier("faulty", ["--fault", fault], 4, tmp_path)
    verifier.verify({"mirrored, 2": ["--num_gpus", "2"]})
    assert re.search(finding, "\n".join(verifier.findings)), verifier.findings


def test_a_difference_ends_the_command_with_status_1():
    flags = "--strategies= tests.verify.faulty --fault mean --micro_batch_size 3"
    done = processes.finish(*VERIFY, flags)
    assert done.status == 1, done.output
    assert re.search("micro-batches of 6 +same +DIFFERS", done.output)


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
