"""What a call of `fit`, `evaluate` or `predict` does around its batches, in each host's script."""

import contextlib
import dataclasses
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from official import files
from official.command import resuming
from official.distribute.layout import Layout
from official.errors import Stopped, UserError
from official.internals import keras_hooks
from official.keras_fit import executor, hand_over, identity, own_rows, pool, tracing
from official.keras_fit.driver import Driver, InputFailed
from official.keras_fit.epochs import Data, Epochs, Seeding
from official.keras_fit.fitting import stored_fit
from official.keras_fit.pool import WorkerPool
from official.keras_fit.restarts import RestartingPool
from official.keras_fit.settings import FitSettings
from official.keras_fit.tracing import Purpose
from official.outputs import console

# For each purpose, what makes its data. A model's own `evaluate` may take part in that.
DataMakers = Mapping[Purpose, Callable[[], Data]]
# Counts each model's calls, so that what is random in inference draws anew in each.
_inferences = weakref.WeakKeyDictionary[keras.Model, Iterator[int]]()


def call(
    model: keras.Model,
    data: DataMakers,
    given: Mapping[str, Any],
    verbose: Any,
    drive: Callable[[Driver], Any],
) -> Any:
    """Returns what `drive` returns in the chief's script, in the scripts of all workers."""
    tracing.check_model(model, list(data))
    settings = FitSettings.create(given)
    layout = _layout(settings)
    if layout.cluster.index:
        return hand_over.follow(
            model, {purpose: make() for purpose, make in data.items()}, layout, settings
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(_logging(verbose))
        files.forget_listings()  # The credentials may have changed since the last call.
        stored = stored_fit(settings)
        if not stored and (seed := keras_hooks.global_seed()) is not None:
            given = {"seed": seed % 2**32, **given}
        settings = resuming.resolve(FitSettings, given, stored)
        seeding = Seeding(settings.seed, identity.first_iteration(model, stored))
        made = {purpose: make() for purpose, make in data.items()}
        needs_workers = not executor.runs_in_process(model, layout, settings)
        if needs_workers:
            made = own_rows.with_copies(made, settings.deterministic)
        epochs = {
            purpose: Epochs(
                each, seeding if purpose == "train" else Seeding(0, 0), settings.read_threads
            )
            for purpose, each in made.items()
        }
        for each in epochs.values():
            stack.callback(each.rewind)  # It ends a `PyDataset`'s threads.
        first_batches = [each.first for each in epochs.values()]  # Bad data starts no worker.
        settings = dataclasses.replace(settings, batch_size=max(first_batches[0].size, 1))

        workers = None
        if needs_workers:
            kind = RestartingPool if settings.max_restarts else WorkerPool
            workers = stack.enter_context(pool.started(layout, settings, kind))
            workers.sources = own_rows.for_workers(made)
        calls = _inferences.setdefault(model, itertools.count())
        first_draw = seeding.first_iteration if "train" in data else next(calls)
        driver = Driver(model, epochs, settings, layout, workers, first_draw)
        try:
            result = drive(driver)
        except InputFailed as error:
            assert error.__cause__ is not None
            raise error.__cause__ from error.__cause__.__cause__
        except Stopped as stop:
            hand_over.end(driver, workers, None, stop)
            raise
        hand_over.end(driver, workers, result)
        return result


def infer(driver: Driver, purpose: Purpose, callbacks: Any, verbose: Any) -> Any:
    listed = driver.callback_list(callbacks, verbose, epochs=1)
    with driver.working():
        result = driver.test(listed) if purpose == "test" else driver.predict(listed)
    if driver.signals.stop_requested:
        raise Stopped("Stopped.")
    return result


def _layout(settings: FitSettings) -> Layout:
    layout = settings.choose_layout()
    if layout.cluster.is_elastic:
        raise UserError(
            "The chief's script holds the data and the callbacks, so its process group cannot be "
            "elastic.",
            advice="Give a model_dir, and start the job again after a failure.",
        )
    if settings.max_restarts and layout.cluster.size > 1:
        raise UserError(
            f"max_restarts needs local workers, but {layout.cluster.origin} started this script.",
            advice="Give a model_dir, and let that restart the job.",
        )
    return layout


@contextlib.contextmanager
def _logging(verbose: Any) -> Iterator[None]:
    """With `verbose=0`, only warnings are printed."""
    screen = console.Console()
    screen.begin("")
    screen.setLevel(logging.WARNING if verbose == 0 else logging.INFO)
    yield
    screen.setLevel(logging.INFO)
