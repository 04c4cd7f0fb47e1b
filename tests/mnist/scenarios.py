"""MNIST's runs in each layout."""

from tests.support import layouts

FIFTY_STEPS = "--deterministic -bs 30 --micro_batch_size 8 --max_train_steps"
ONE_SGD_STEP = "--optimizer sgd -lr 1 --warmup_epochs 0 -bs 50 --max_train_steps 1"


def observe(series):
    seen = {"mnist": series.job("mnist", "mnist", FIFTY_STEPS, 50)}
    series.job("mnist", "mnist_sgd", ONE_SGD_STEP)
    seen["mnist_sgd"] = str(series.folder / "mnist_sgd")
    if series.name in (layouts.STOPS, layouts.FINISHES):
        last = 23 if series.name == layouts.STOPS else 50
        seen["mnist_moved"] = series.job("mnist", "../mnist_moved", FIFTY_STEPS, last)
    return seen
