"""One suite, with one set of expected values, for both strategies that span processes."""

import functools
import json

import pytest

from tests.distribute.strategy_suite import CASES
from tests.support import processes
from tests.support.processes import PYTHON


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    @functools.cache
    def launch(strategy):
        folder = tmp_path_factory.mktemp(strategy)
        return folder, processes.finish(
            PYTHON, "-m tests.distribute.strategy_suite", strategy, folder
        )

    def by_rank(strategy):
        if strategy == "horovod":
            processes.require_horovod()
        folder, done = launch(strategy)
        assert done.status == 0, done.output
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return by_rank


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("strategy", ["multi_worker_mirrored", "horovod"])
@pytest.mark.slow
def test_own_loops(seen, strategy, name):
    assert tuple(worker[name] for worker in seen(strategy)) == CASES[name][2]


def test_keras_fit_is_refused_under_horovod(seen):
    for worker in seen("horovod"):
        assert "fit, evaluate and predict do not work across workers" in worker["fit"]
