"""The harness's arithmetic, and that it runs. No test here depends on how fast anything is."""

import contextlib
import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.speed import __main__ as command
from benchmarks.speed import projection, report
from benchmarks.speed.cases import OURS, Case
from benchmarks.speed.results import Results
from official.errors import UserError
from tests.support import processes
from tests.support.processes import PYTHON

TWO = Case("mnist", OURS, "horovod", 2)
MACHINE = {"cores": 2, "cpu": "x", "vectors": [], "gpus": [], "date": "d", "versions": {}}


def results_of(speeds):
    results = Results(MACHINE, 1, [2.0])
    rest = {"step_seconds": 0.1, "first_step_seconds": 1, "peak_megabytes": 1, "megabytes_grown": 0}
    parts = {"input_seconds": 0.01, "communication_seconds": 0.02, "bytes_sent": 2**20}
    for case, values in speeds.items():
        for value in values:
            results.add(case, {"examples_per_second": value, **rest, **parts})
    return results


def test_ratios_shares_and_efficiency():
    text = report.markdown(
        results_of(
            {
                TWO: [150, 180, 900],
                dataclasses.replace(TWO, trainer="tf_keras"): [120],
                dataclasses.replace(TWO, variant="weak"): [190],
                Case("mnist", OURS, "one_device", 2, "alone"): [100],
            }
        )
    )
    assert "| mnist / samestep / horovod, 2 | 180 | 150 to 900 |" in text
    assert "| 120 | 120 to 120 | 1.50 |" in text
    assert "| 100 | 10% | 70% | 20% | 1.0 |" in text
    assert "| 90% | 95% |" in text


def test_a_ratio_compares_turns_of_the_same_round():
    peer, results = dataclasses.replace(TWO, trainer="tf_keras"), results_of({})
    for speeds in ((110, 100), (240, 200), (65, 50), (700, 500), (150, 100)):
        this = results.next_round()
        for case, speed in zip((TWO, peer), speeds, strict=True):
            [turn] = results_of({case: [speed]}).trials[case]
            results.add(case, turn | {"round": this})
    assert "| 1.30 (1.20 to 1.40) |" in report.markdown(results)  # The medians would give 1.50.


def test_a_file_of_format_1_opens_with_its_peers_marked_as_pinned():
    results = Results.read(Path(__file__).with_name("format-1.json"))
    row = "| mnist / tf_keras / horovod, 2 / oneDNN on, pinned | 1,157 | 958 to 1,404 | 1.24 |"
    assert row in report.markdown(results)
    assert len(results.trials) == 3


def test_two_files_are_compared(tmp_path):
    for name, values in {"a": [10, 12], "b": [13, 20], "c": [11, 22]}.items():
        results_of({TWO: values}).write(tmp_path / name)
    a, b, c = (Results.read(tmp_path / name) for name in "abc")
    assert report.comparison(a, b).endswith("| 11 | 16.5 | 1.50 | faster |")
    assert report.comparison(a, c).endswith("| 1.50 |  |")
    (tmp_path / "a").write_text("[]")
    with pytest.raises(UserError, match="not a result file"):
        Results.read(tmp_path / "a")


def test_the_fit_finds_a_known_network():
    network = projection.fit([(2, 1e6, 2 * 0.001 + 0.002), (4, 4e6, 6 * 0.001 + 0.012)])
    assert (network.latency, network.seconds_per_byte) == pytest.approx((0.001, 2e-9))
    assert network.seconds(8, 8e6) == pytest.approx(14 * (0.001 + 0.002))


@pytest.mark.parametrize("gigabytes", [8, 24, 256])
def test_cases_that_take_turns_leave_memory_to_grow_into(gigabytes, monkeypatch, tmp_path):
    memory, lowest = SimpleNamespace(available=gigabytes * 2**30), []

    class GrowingTrial(contextlib.ExitStack):
        """Starts with 1 GB, and takes a fifth more over ten turns."""

        def __init__(self, case, python):
            super().__init__()
            self.case = case

        def warm_up(self):
            memory.available -= 2**30

        def turn(self, seconds):
            memory.available -= 2**30 / 50
            lowest.append(memory.available)
            return {}

    monkeypatch.setattr(command.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(command.trial, "Trial", GrowingTrial)
    monkeypatch.setattr(command.trial, "bare_import_seconds", lambda: 1)
    waiting = [(Case("mnist", OURS, "mirrored", replicas), PYTHON) for replicas in range(2, 302)]
    arguments = SimpleNamespace(at_once=None, repeats=10, seconds=1, out=tmp_path)
    command.measure(waiting, arguments, Results({"gpus": []}, 1))
    assert min(lowest) > 0.1 * gigabytes * 2**30
    assert 300 - len(waiting) >= gigabytes / 2


@pytest.mark.slow
def test_the_command_writes_its_files_and_leaves_no_process(tmp_path):
    flags = "--models mnist --strategies mirrored --peers --extras --repeats 2 --seconds 0.1"
    done = processes.finish(PYTHON, "-m benchmarks.speed", flags, "--out", tmp_path)
    assert done.status == 0, done.output
    [case] = json.loads((tmp_path / "results.json").read_text())["trials"]
    assert [turn["bytes_sent"] for turn in case["trials"]] == pytest.approx(
        [4 * 3_274_634] * 2, 1e-4
    )
    communication = [turn["communication_seconds"] for turn in case["trials"]]
    assert min(communication) >= 0
    assert 0 < sum(communication) < sum(turn["step_seconds"] for turn in case["trials"])
    assert (tmp_path / "speed.png").exists()
    assert "mnist / samestep / mirrored, 2" in (tmp_path / "results.md").read_text()
