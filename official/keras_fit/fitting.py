"""What a fit does around its epochs: it resumes from its `model_dir`, and writes its files."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras

from official.command import agreement, reporting
from official.engine import state
from official.engine.saving import Saver
from official.keras_fit import identity
from official.keras_fit.driver import Driver, Logs
from official.keras_fit.resuming import ResumePoint, catch_up
from official.keras_fit.settings import FitSettings
from official.keras_fit.storage import Position, Storage
from official.keras_fit.training import Training
from official.outputs import console
from official.outputs.config import DataIdentity, RunConfig
from official.run import config, exports, model_dir
from official.run.checkpoints import Checkpoints
from official.run.results import Results

log = logging.getLogger(__name__)


def train(
    driver: Driver,
    callbacks: Any,
    verbose: Any,
    epochs: range,
    validation_freq: int | Collection[int],
    validate_through: Callable[[Callable[..., Logs]], Logs],
) -> dict[str, Any]:
    """Returns the attributes of the `History`. The last two arguments are those of `Training`."""
    model, settings, data = driver.model, driver.settings, driver.data
    listed = driver.callback_list(callbacks, verbose, epochs.stop)
    resume_point = ResumePoint(Position(first_epoch=epochs.start, epoch=epochs.start))
    folder = Path(settings.model_dir) if settings.model_dir else None
    storage, saver, stored = None, None, None
    with contextlib.ExitStack() as stack:
        if folder:
            if not settings.follow_links:
                model_dir.refuse_links_out(folder, "train")
            stack.enter_context(model_dir.locked(folder))
            checkpoints = Checkpoints(folder)
            storage = Storage(checkpoints, model, driver.inventory.variables, listed.callbacks)
            saver = Saver(checkpoints, settings, driver.alone)
            stack.enter_context(saver.finishing())
            if stored := stored_fit(settings):
                resume_point = ResumePoint(storage.read())
            size = settings.micro_batch_size
            job = identity.describe(model, data, driver.inventory, listed.callbacks, size, stored)
            if stored:
                job = identity.continued(stored, job, data["train"], settings.assume_same, folder)
        with driver.working():
            if storage and stored:
                resume_point = catch_up(resume_point.position, storage, data, settings)
                _tell_of_resuming(driver, stored, resume_point.position, epochs)
            if folder:
                _write_config(driver, job, stored, folder)
            training = Training(
                driver, listed, resume_point, storage, saver, validation_freq, validate_through
            )
            training.run(epochs.stop)
            history = getattr(model, "history", None) or keras.callbacks.History()
            if folder:
                _write_results(driver, training, resume_point.position, job, folder)
    epoch = getattr(history, "epoch", [])
    return {"history": history.history, "epoch": epoch, "params": history.params}


def stored_fit(settings: FitSettings) -> RunConfig | None:
    """The config of the run to resume. A checkpoint of the first weights makes no run."""
    stored = config.read(settings.model_dir, settings.model)
    return stored if stored and any(Checkpoints(Path(str(settings.model_dir))).steps()) else None


def _tell_of_resuming(driver: Driver, stored: RunConfig, position: Position, epochs: range) -> None:
    settings = driver.settings
    reporting.log_changes(settings, stored, _decides_bits(driver, stored), dashes="")
    if stored.predates_manifests:
        log.warning(
            f"{settings.model_dir} is a run of 0.3.0, which stored too little to show that the "
            "model, the loss and all of the data are the same. They are taken to be."
        )
    if position.epoch >= epochs.stop or position.stop_training:
        log.warning(f"{settings.model_dir} holds a finished run. The model gets its weights.")


def _write_config(
    driver: Driver, job: DataIdentity, stored: RunConfig | None, folder: Path
) -> None:
    settings = driver.settings
    now = _decides_bits(driver, stored)
    flags = dataclasses.asdict(settings)
    config.write(RunConfig(settings.model, flags, job, agreement.versions(), hardware=now), folder)


def _decides_bits(driver: Driver, stored: RunConfig | None) -> dict[str, str]:
    """Only a deterministic fit waits for its workers to tell."""
    if driver.settings.deterministic:
        return driver.executor.hardware.decides_bits
    return stored.hardware if stored else {}


def _write_results(
    driver: Driver, training: Training, position: Position, job: DataIdentity, folder: Path
) -> None:
    model, used = driver.model, driver.executor.hardware
    validated = {
        k.removeprefix("val_"): v for k, v in position.logs.items() if k.startswith("val_")
    }
    if not validated and "test" in driver.data:  # Training has ended within an epoch.
        validated = training.validate(keras.callbacks.CallbackList())
    exports.write_weights(model, folder)
    Results(
        model=driver.settings.model,
        strategy=driver.layout.strategy,
        device=used.device_type,
        num_replicas=used.workers * used.replicas,
        step=position.step,
        train_examples_per_second=None,
        weights_sha256=state.State(model).weights_sha256(),
        data="your data",
        skipped_files=[],
        eval=console.scalars(validated) or None,
        eval_data=job.eval,
        chosen_on_eval=bool(validated) and training.is_chosen_by_validation(),
    ).write(folder / "results.json")
