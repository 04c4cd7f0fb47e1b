"""What a fit does around its epochs: it resumes from its `model_dir`, and writes its files."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras

from official.command import agreement, hardware, resuming
from official.keras_fit import identity
from official.keras_fit.driver import Driver, Logs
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
    place = Place(Position(first_epoch=epochs.start, epoch=epochs.start))
    folder = Path(settings.model_dir) if settings.model_dir else None
    storage, stored = None, None
    with contextlib.ExitStack() as stack:
        if folder:
            if not settings.follow_links:
                model_dir.refuse_links_out(folder, "train")
            stack.enter_context(model_dir.locked(folder))
            variables, keep = driver.inventory.variables, settings.keep_checkpoints
            storage = Storage(folder, keep, model, variables, listed.callbacks)
            stack.enter_context(storage.finishing())
            if stored := stored_fit(settings):
                place = Place(storage.read())
            size = settings.micro_batch_size
            job = identity.describe(model, data, driver.inventory, listed.callbacks, size, stored)
            if stored:
                job = identity.continued(stored, job, data["train"], settings.assume_same, folder)
        with driver.working():
            if storage and stored:
                place = catch_up(place.position, storage, data, settings)
                _tell_of_resuming(settings, stored, place.position, epochs)
            if folder:
                _write_config(driver, job, stored, folder)
            training = Training(driver, listed, place, storage, validation_freq, validate_through)
            training.run(epochs.stop)
            history = getattr(model, "history", None) or keras.callbacks.History()
            if folder:
                _write_results(driver, training, place.position, job, folder)
    epoch = getattr(history, "epoch", [])
    return {"history": history.history, "epoch": epoch, "params": history.params}


def stored_fit(settings: FitSettings) -> RunConfig | None:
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
    driver: Driver, job: DataIdentity, stored: RunConfig | None, folder: Path
) -> None:
    settings = driver.settings
    earlier = stored.hardware if stored else {}
    now = driver.executor.hardware.decides_bits if settings.deterministic else earlier
    if warning := hardware.warning_of_changes(earlier, now):
        log.warning(warning)
    flags = dataclasses.asdict(settings)
    RunConfig(settings.model, flags, job, agreement.versions(), hardware=now).write(folder)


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
