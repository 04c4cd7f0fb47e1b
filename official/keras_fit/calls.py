"""What a call of `fit`, `evaluate` or `predict` does around its batches, in each host's script."""

import contextlib
import dataclasses
import itertools
import logging
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from official.command import agreement, hardware, resuming
from official.distribute.layout import Layout
from official.distribute.watchdog import Watchdog
from official.errors import Stopped, UserError
from official.keras_fit import copying, crew, examination, identity
from official.keras_fit.batches import Draw, Epochs
from official.keras_fit.conductor import Conductor, InputFailed
from official.keras_fit.examination import Purpose
from official.keras_fit.resuming import Place, catch_up
from official.keras_fit.settings import FitSettings
from official.keras_fit.storage import Position, Storage
from official.keras_fit.training import Training
from official.outputs import config, console, exports, model_dir
from official.outputs.checkpoints import Checkpoints
from official.outputs.config import DataIdentity, RunConfig
from official.outputs.results import Results
from official.training import state

log = logging.getLogger(__name__)

# For each purpose, what makes its data. Only the chief's script calls them.
DataMakers = Mapping[Purpose, Callable[[Draw], Epochs]]
# Counts each model's calls, so that dropout in inference draws anew in each.
_inferences = weakref.WeakKeyDictionary[keras.Model, Iterator[int]]()


def call(
    model: keras.Model,
    data: DataMakers,
    given: Mapping[str, Any],
    verbose: Any,
    conduct: Callable[[Conductor], Any],
) -> Any:
    """Returns what `conduct` returns in the chief's script, in the scripts of all workers."""
    examination.check_standard(model, list(data))
    settings = FitSettings.create(given)
    layout = _layout(settings)
    if layout.cluster.index:
        # Not knowing the batch, it gives its worker's threads to the ops.
        return _follow(model, next(iter(data)), layout, dataclasses.replace(settings, batch_size=1))

    with contextlib.ExitStack() as stack:
        stack.enter_context(_logging(verbose))
        stored = _stored_fit(settings)
        settings = resuming.resolve(FitSettings, given, stored)
        draw = Draw(settings.seed, identity.first_iteration(model, stored))
        epochs = {purpose: make(draw) for purpose, make in data.items()}
        for each in epochs.values():
            stack.callback(each.rewind)  # It ends a `PyDataset`'s threads.
        first_batches = [each.first for each in epochs.values()]  # Bad data starts no worker.
        settings = dataclasses.replace(settings, batch_size=first_batches[0].size)
        workers = stack.enter_context(crew.hired(layout, settings))
        conductor = Conductor(model, epochs, settings, workers)
        try:
            result = conduct(conductor)
        except InputFailed as error:
            assert error.__cause__ is not None
            raise error.__cause__ from error.__cause__.__cause__
        except Stopped as stop:
            if workers.members:
                conductor.end(None, stop)
            raise
        conductor.end(result)
        return result


def infer(conductor: Conductor, purpose: Purpose, callbacks: Any, verbose: Any) -> Any:
    listed = _listed(conductor, callbacks, verbose, purpose, epochs=1)
    with conductor.working():
        run = conductor.test if purpose == "test" else conductor.predict
        result = run(listed, next(_inferences.setdefault(conductor.model, itertools.count())))
    if conductor.signals.stop_requested:
        raise Stopped("Stopped.")
    return result


def train(
    conductor: Conductor,
    callbacks: Any,
    verbose: Any,
    epochs: range,
    validation_freq: int | Collection[int],
) -> dict[str, Any]:
    """Returns the attributes of the `History`."""
    model, settings = conductor.model, conductor.settings
    listed = _listed(conductor, callbacks, verbose, "train", epochs.stop)
    place = Place(Position(first_epoch=epochs.start, epoch=epochs.start))
    data = {purpose: stream.epochs for purpose, stream in conductor.streams.items()}
    folder = Path(settings.model_dir) if settings.model_dir else None
    storage, stored = None, None
    with contextlib.ExitStack() as stack:
        if folder:
            if not settings.follow_links:
                model_dir.refuse_links_out(folder, "train")
            stack.enter_context(model_dir.locked(folder))
            keep = settings.keep_checkpoints
            storage = Storage(folder, keep, model, conductor.variables, listed.callbacks)
            stack.enter_context(storage.finishing())
            if stored := _stored_fit(settings):
                place = Place(storage.read())
            job = identity.describe(model, data, conductor.variables, listed.callbacks, stored)
            if stored:
                job = identity.continued(stored, job, data["train"], settings.assume_same, folder)
        first_iteration = identity.first_iteration(model, stored)
        with conductor.working(place.position.step):
            if storage and stored:
                place = catch_up(place.position, storage, data, settings)
                conductor.crew.tell(verb="go_back", step=place.position.step)
                _tell_of_resuming(settings, stored, place.position, epochs)
            if folder:
                _write_config(conductor, job, stored, folder)
            training = Training(conductor, listed, place, storage, validation_freq, first_iteration)
            training.run(epochs.stop)
            history = getattr(model, "history", None) or keras.callbacks.History()
            if folder:
                _write_results(conductor, training, place.position, job, folder)
    epoch = getattr(history, "epoch", [])
    return {"history": history.history, "epoch": epoch, "params": history.params}


def _follow(model: keras.Model, purpose: Purpose, layout: Layout, settings: FitSettings) -> Any:
    """Gives this host's worker the model, and takes the trained values from it at the end."""
    with crew.hired(layout, settings) as workers:
        workers.assemble(purpose, settings)
        [request] = workers.answers()
        for each, (structure, outlines) in request["examples"].items():
            # Arrays of these shapes that take no memory.
            blanks = {k: np.broadcast_to(np.empty([], t), s) for k, (s, t) in outlines.items()}
            examination.build(model, each, structure, blanks)
        copy = copying.dump(model, trains=purpose == "train")
        workers.tell(model=copy.content)
        signals = Watchdog()
        with signals.stopping_gracefully():
            while not workers.links[0].has_message(seconds=0.1):
                if signals.stop_requested:
                    signals.stop_requested = False
                    workers.request_stop()
        [ending] = workers.answers()
        for index, value in ending["values"].items():
            copy.variables[index].assign(value)
    if ending["stop"]:
        raise Stopped(ending["stop"])
    return ending["result"]


def _layout(settings: FitSettings) -> Layout:
    layout = settings.choose_layout()
    if layout.cluster.is_elastic:
        raise UserError(
            "The chief's script holds the data and the callbacks, so its team cannot be elastic. "
            "Give a model_dir, and start the job again after a failure."
        )
    return layout


def _listed(
    conductor: Conductor, callbacks: Any, verbose: Any, purpose: Purpose, epochs: int
) -> keras.callbacks.CallbackList:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return keras.callbacks.CallbackList(
        callbacks,
        add_history=purpose == "train",
        add_progbar=verbose != 0,
        model=conductor.model,
        verbose=verbose,
        epochs=epochs,
        steps=conductor.streams[purpose].epochs.steps_per_epoch,
    )


@contextlib.contextmanager
def _logging(verbose: Any) -> Iterator[None]:
    """With `verbose=0`, only warnings are printed."""
    screen = console.Console()
    screen.begin("")
    screen.setLevel(logging.WARNING if verbose == 0 else logging.INFO)
    yield
    screen.setLevel(logging.INFO)


def _stored_fit(settings: FitSettings) -> RunConfig | None:
    """The config of the run to resume. A checkpoint of the first weights makes no run."""
    stored = config.read(settings.model_dir, settings.model)
    return stored if stored and any(Checkpoints(Path(str(settings.model_dir))).steps()) else None


def _tell_of_resuming(
    settings: FitSettings, stored: RunConfig, position: Position, epochs: range
) -> None:
    for name, before, after in resuming.changes(settings, stored):
        log.info(f"{name} changes from {before or 'none'} to {after or 'none'}.")
    if settings.deterministic and (changed := agreement.changed_versions(stored.versions)):
        log.warning(f"The bits may change with the versions: {', '.join(changed)}.")
    if stored.predates_manifests:
        log.warning(
            f"{settings.model_dir} is a run of 0.3.0, which stored too little to show that the "
            "model, the loss and all of the data are the same. They are taken to be."
        )
    if position.epoch >= epochs.stop or position.stop_training:
        log.warning(f"{settings.model_dir} holds a finished run. The model gets its weights.")


def _write_config(
    conductor: Conductor, job: DataIdentity, stored: RunConfig | None, folder: Path
) -> None:
    """Only the workers know their hardware, so this waits until they have started."""
    settings = conductor.settings
    earlier = stored.hardware if stored else {}
    now = conductor.crew.members[0]["decides_bits"] if settings.deterministic else earlier
    if warning := hardware.warning_of_changes(earlier, now):
        log.warning(warning)
    flags = dataclasses.asdict(settings)
    RunConfig(settings.model, flags, job, agreement.versions(), hardware=now).write(folder)


def _write_results(
    conductor: Conductor, training: Training, position: Position, job: DataIdentity, folder: Path
) -> None:
    model, crew = conductor.model, conductor.crew
    validated = {
        k.removeprefix("val_"): v for k, v in position.logs.items() if k.startswith("val_")
    }
    if not validated and "test" in conductor.streams:  # Training has ended within an epoch.
        validated = training.validate(keras.callbacks.CallbackList())
    exports.write_weights(model, folder)
    Results(
        model=conductor.settings.model,
        strategy=crew.layout.strategy,
        device=crew.members[0]["device_type"],
        num_replicas=conductor.num_replicas,
        step=position.step,
        train_examples_per_second=None,
        weights_sha256=state.State(model).weights_sha256(),
        data="your data",
        skipped_files=[],
        eval=console.scalars(validated) or None,
        eval_data=job.eval,
        chosen_on_eval=bool(validated) and training.is_chosen_by_validation(),
    ).write(folder / "results.json")
