import re

from tests.distribute.scenarios import TWELVE_STEPS, squares
from tests.support import layouts, run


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
    )
    for pattern, (chief, other) in zip(expected, observed(layouts.STOPS)["refusals"], strict=True):
        assert re.search(pattern, chief)
        assert other == chief
