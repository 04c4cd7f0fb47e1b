"""The speed benchmark's tf_keras peer, which only the Model Garden's environment has."""

import importlib.util

import pytest

from benchmarks.speed.cases import Case
from benchmarks.speed.trial import Trial

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tf_keras"), reason="needs tf_keras; see .ci/install-garden"
)


@pytest.mark.timeout(180)
def test_two_workers_of_tf_keras_reach_each_other_under_our_launcher():
    case = Case("two_layers", "tf_keras", "multi_worker_mirrored", 2, "oneDNN on")
    with Trial(case) as trial:
        trial.warm_up()
        figures = trial.turn(0.1)
    assert figures["examples_per_second"] * figures["step_seconds"] == pytest.approx(128)
