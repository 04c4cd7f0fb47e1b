"""What each `--mode` does, once its job is prepared."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from official import files
from official.command import agreement, hardware, inspection, resuming, tuning
from official.command.job import Job, suited_to
from official.command.predicting import Predictions
from official.command.preparation import Prepared
from official.datasets import folders
from official.distribute import all_reduce, devices
from official.errors import Stopped, UserError, agreed
from official.exporting import saved_model, single_file
from official.exporting.formats import FORMATS
from official.observers.op_watch import OpWatch
from official.observers.standard import standard_observers
from official.outputs import console, exports
from official.outputs.checkpoints import Checkpoints
from official.outputs.config import DataIdentity, RunConfig
from official.outputs.results import Results
from official.training import hazards, stopping
from official.training.evaluation import ExactEvaluator
from official.training.loop import TrainingLoop
from official.training.observer import Observer
from official.training.settings import shared_flag
from official.training.task import Task

log = logging.getLogger(__name__)


def train(job: Job, prepared: Prepared, observers: Sequence[Observer] = ()) -> Results:
    """Trains and evaluates. `observers` watch the loop beside those that the flags ask for."""
    job = suited_to(job, prepared.task.model)
    team, task, state = job.team, prepared.task, prepared.state
    _announce_training(job, prepared)
    if job.config and job.config.data.eval != prepared.loaded.identity.eval:
        log.info("The evaluation data has changed, so the best checkpoint is chosen anew.")
        state.progress.forget_scores()
    stopping.follow_scoring(task, state.progress)
    team.on_chief(lambda: write_config(job, prepared.loaded.identity))
    if not (job.config or job.settings.use_synthetic_data):
        team.on_chief(lambda: inspection.save_contact_sheet(job, task.data))

    def make_loop() -> TrainingLoop:
        standard = standard_observers(task, state.progress, team, job.plan, job.folder)
        return TrainingLoop(
            task,
            state,
            team,
            job.plan,
            job.parallel_micro_batches,
            Checkpoints(job.folder),
            prepared.is_saved,
            observers=[*observers, *standard],
        )

    loop = team.together(make_loop)
    with team.watchdog.stopping_gracefully():
        if not loop.run():
            raise agreed(Stopped(f"Stopped and saved at step {state.progress.step}."))
        with state.as_evaluated():
            team.on_chief(lambda: exports.write_weights(task.model, job.folder))
            return write_results(job, prepared, "results.json", state.progress.evaluation)


def evaluate(job: Job, prepared: Prepared) -> Results:
    job = suited_to(job, prepared.task.model)
    team, task = job.team, prepared.task
    assert task.data.eval is not None
    evaluator = ExactEvaluator(
        task,
        task.data.eval,
        team,
        job.plan.micro_batch_size,
        job.parallel_micro_batches,
        observers=[OpWatch(task, team, job.outputs)] if job.settings.portable else [],
    )
    with console.progress_bar("Evaluating", len(task.data.eval), shown=team.is_chief) as bar:
        metrics = evaluator.run(on_progress=bar.update)
    assert metrics is not None
    log.info(f"eval  {console.describe(metrics)}  on {metrics['examples']:,} examples")
    if not job.config and job.outputs == job.folder:
        team.on_chief(lambda: write_config(job, prepared.loaded.identity))
    name = "results_best.json" if job.settings.checkpoint == "best" else "results.json"
    return write_results(job, prepared, name, metrics)


def predict(task: Task[Any], folder: Path) -> list[dict[str, Any]]:
    """Writes `predictions.json` for the files of --inputs into `folder`, with any pictures."""
    inputs = Path(task.settings.inputs)
    paths = folders.input_files(inputs, task.input_suffixes)
    predictions = []
    with files.publishing(folder) as staged, console.progress_bar("Predicting", len(paths)) as bar:

        def save(path: Any, picture: Image.Image, ending: str) -> str:
            name = path.relative_to(inputs) if inputs.is_dir() else Path(path.name)
            return _save_picture(staged, folder, name, picture, ending)

        results_by_file = Predictions(task, task.settings.skips_bad_examples).of(paths, save)
        for path, results in zip(paths, results_by_file, strict=True):
            for result in results:
                log.info(f"{path}: {result.pop('summary', 'done')}")
                predictions.append({"file": str(path), **result})
            bar.update()
        files.write_json(staged / "predictions.json", predictions)
    log.info(f"Predictions are in {folder / 'predictions.json'}")
    return predictions


def export(task: Task[Any]) -> Path:
    """Writes the model into --export_dir, in --export_format, and returns that folder."""
    folder = Path(task.settings.export_dir)
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --export_dir a new folder.")
    name = shared_flag(task.settings, "export_format")
    if name == "saved_model":
        saved_model.write(task, folder)
    else:
        single_file.write(task, FORMATS[name], folder)
    return folder


def write_config(job: Job, identity: DataIdentity) -> None:
    settings = dataclasses.asdict(job.settings)
    run_config = RunConfig(
        job.settings.model,
        settings,
        identity,
        agreement.versions(),
        hardware=hardware.describe(job.settings, job.team.device_type),
    )
    if job.config:
        run_config = dataclasses.replace(run_config, format_version=job.config.format_version)
    run_config.write(job.folder)


def write_results(
    job: Job, prepared: Prepared, name: str, evaluation: dict[str, Any] | None
) -> Results:
    results = Results(
        model=job.settings.model,
        strategy=job.layout.strategy,
        device=job.team.device_type,
        num_replicas=job.team.num_replicas,
        step=prepared.state.progress.step,
        train_examples_per_second=prepared.state.progress.examples_per_second,
        weights_sha256=prepared.state.weights_sha256(),
        data=prepared.task.data.description,
        skipped_files=prepared.loaded.skipped,
        eval=evaluation,
    )

    def write() -> None:
        pictures = prepared.task.draw_evaluation(evaluation) if evaluation else {}
        results.write(job.outputs / name, pictures)

    job.team.on_chief(write)
    return results


def _announce_training(job: Job, prepared: Prepared) -> None:
    settings, team, model = job.settings, job.team, prepared.task.model
    micro_batch_size = min(job.plan.micro_batch_size, settings.batch_size)
    names_by_worker = team.gather(devices.product_names(team.device_type))
    products = sorted({name for names in names_by_worker for name in names})
    log.info(f"Model: {settings.model}, {model.count_params():,} weights, in {job.folder}")
    log.info(
        f"Layout: {job.layout.strategy}, {team.size} x {len(team.replica_ids)} {team.device_type} "
        f"(workers x replicas); batch {settings.batch_size} in micro-batches of {micro_batch_size}"
        f"; on {', '.join(products)}; all-reduce: {all_reduce.name_of(team.strategy)}"
    )
    if tuning.fixed_micro_batch_size(settings, model):
        log.info(tuning.PART_OF_THE_RECIPE.format(micro_batch_size))
    tuning.warn_of_idle_replicas(job.plan, settings.group_size)
    for hazard in hazards.find(model):
        log.warning(f"Layouts will not agree. {hazard}")
    if prepared.state.progress.step:
        log.info(f"Resuming at step {prepared.state.progress.step}.")
    for name, before, after in resuming.changes(settings, job.config):
        log.info(f"--{name} changes from {before or 'none'} to {after or 'none'}.")
    if job.config and settings.deterministic:
        changed = agreement.changed_versions(job.config.versions)
        if changed:
            log.warning(f"The bits may change with the versions: {', '.join(changed)}.")
        now = hardware.describe(settings, team.device_type)
        if warning := hardware.warning_of_changes(job.config.hardware, now):
            log.warning(warning)
    if settings.portable and team.device_type == "GPU":
        log.warning("--portable covers processors alone. The bits depend on the type of GPU.")


def _save_picture(staged: Path, folder: Path, name: Path, picture: Image.Image, ending: str) -> str:
    """The input's whole name is kept, so that a.jpg and a.png get different pictures."""
    path = Path("predictions", f"{name}.{ending}")
    with files.writing(folder / path):
        (staged / path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(staged / path, quality=92)
    return str((folder / path).absolute())
