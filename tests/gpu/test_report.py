"""`make test-gpu`, as far as a machine without cards can follow it."""

from pathlib import Path

import pytest

from official.distribute import cards
from tests.gpu import report
from tests.support import ROOT, processes


def test_the_report_tells_a_pass_from_a_failure_and_a_hang():
    table = Path("table.md").absolute()
    programs = {
        "Good": f"open({str(table)!r}, 'w').write('| 5 a second |')",
        "Bad": "raise SystemExit('weights differ')",
        "Stuck": "import time; time.sleep(100)",
        "Last": "",
    }
    checks = [report.Check(title, ["-c", code], table) for title, code in programs.items()]
    outcomes = [report.perform(check, env={}, seconds=60) for check in checks[:2]]
    outcomes.append(report.perform(checks[2], env={}, seconds=0.1))
    text = report.render(report.describe(gpus=2), checks, outcomes)
    for expected in (
        "| Good | passed |",
        "\n| 5 a second |",
        "| Bad | FAILED with status 1 |",
        "```\nweights differ\n```",
        "| Stuck | FAILED to end in time |",
        "| Last | not run yet |",
        "tensorflow 2.",
    ):
        assert expected in text


@pytest.mark.parametrize(("gpus", "replicas"), [(1, None), (2, "2"), (8, "2,8")])
def test_the_verifier_gets_no_more_replicas_than_there_are_cards(gpus, replicas):
    checks = report.choose_checks(["verifier"], ["mnist"], gpus, Path())
    given = [check.arguments[check.arguments.index("--replicas") + 1] for check in checks]
    assert given == ([replicas] if replicas else [])


@pytest.mark.skipif(cards.has_nvidia_card(), reason="This machine has a card.")
def test_without_a_card_make_says_so_and_installs_nothing():
    venv = Path("venv").absolute()
    command = ["make --no-print-directory -C", ROOT, "test-gpu", Path(f"VENV={venv}")]
    done = processes.finish(*command, env={"MAKEFLAGS": "", "PYTHON": str(processes.PYTHON)})
    assert done.status == 2
    [message] = done.output.splitlines()
    assert "no NVIDIA card" in message
    assert not venv.exists()
