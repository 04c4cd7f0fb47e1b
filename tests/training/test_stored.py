"""Runs that earlier releases stored must open. Never write the files in `stored/` anew."""

import shutil
from pathlib import Path

import pytest

from tests.distribute.scenarios import TWELVE_STEPS, squares
from tests.support import records, run


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda p: p.name
)
def test_a_run_stopped_at_step_6_goes_on(stored, capsys):
    shutil.copytree(stored, "run")
    resumed = run(squares(), "--model_dir run")
    assert "bits may change with the versions: samestep 0.1.0 to" in capsys.readouterr().err
    assert [record["step"] for record in records("run", "eval")] == [4, 6, 8, 12]
    assert resumed["eval"] == pytest.approx(run(squares(), TWELVE_STEPS)["eval"])
    run(squares(), "--model_dir run -te 4")
    assert "bits may change" not in capsys.readouterr().err
