"""What each `--mode` does, once its job is prepared."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from official import errors, files
from official.command import agreement, example_reports, hardware, reporting, tuning
from official.command.data import changed_data, loading, sheets
from official.command.data.loading import LoadedData
from official.command.data.stored_run import StoredRun
from official.command.job import Job, suited_to
from official.command.preparation import Prepared
from official.datasets import folders
from official.engine import stopping
from official.engine.evaluation import ExactEvaluator
from official.engine.loop import TrainingLoop
from official.engine.observers.observer import Observer
from official.engine.observers.op_watch import OpWatch
from official.engine.observers.standard import standard_observers
from official.engine.tracing import unsupported_layers
from official.errors import UserError, agreed
from official.outputs import console
from official.outputs.config import RunConfig
from official.run import config, exports
from official.run.checkpoints import Checkpoints
from official.run.results import Results
from official.serving import saved_model, single_file, tasks
from official.serving.formats import FORMATS
from official.serving.predicting import Predictions
from official.training import pretrained
from official.training.task import Task

log = logging.getLogger(__name__)


class _Evaluation(NamedTuple):
    metrics: dict[str, Any]
    records: dict[str, np.ndarray]  # Of each example.


def train(job: Job, prepared: Prepared, observers: Sequence[Observer] = ()) -> Results:
    """Trains and evaluates. `observers` watch the loop beside those that the flags ask for."""
    job = suited_to(job, prepared.task.model)
    process_group, task, state, loaded = (
        job.process_group,
        prepared.task,
        prepared.state,
        prepared.loaded,
    )
    process_group.together(lambda: unsupported_layers.refuse(task.model))
    _announce_training(job, prepared)
    scored_data = state.progress.scored_data
    is_same_eval = loaded.choice.is_same_eval and scored_data in (None, loaded.choice.eval_digest)
    if job.config and loaded.choice.eval_digest and not is_same_eval:
        log.info("The evaluation data has changed, so the best checkpoint is chosen anew.")
        state.progress.forget_scores()
    state.progress.scored_data = loaded.choice.eval_digest
    stopping.follow_scoring(task, state.progress)
    run_config = _run_config(job, loaded)
    process_group.on_chief(lambda: _store(job, loaded, run_config))
    if not (job.config or job.settings.use_synthetic_data):
        process_group.on_chief(lambda: sheets.save(job, task.data))

    def make_loop() -> TrainingLoop:
        standard = standard_observers(task, state.progress, process_group, job.plan, job.folder)
        return TrainingLoop(
            task,
            state,
            process_group,
            job.plan,
            job.parallel_micro_batches,
            Checkpoints(job.folder),
            prepared.is_saved,
            observers=[*observers, *standard],
        )

    loop = process_group.together(make_loop)
    with process_group.watchdog.stopping_gracefully():
        _run_to_the_end(loop, job, loaded)
        with state.as_evaluated():
            process_group.on_chief(lambda: exports.write_weights(task.model, job.folder))
            evaluation = None
            is_chosen = stopping.reason_to_stop_early(task, state.progress) is not None
            if task.data.test:
                run = StoredRun(job.folder, run_config, has_manifest=True, manifest=loaded.manifest)
                loaded = loading.load_test_split(job, loaded, run)
                task.data = loaded.data
                evaluation = _score(job, task, "test")
                is_chosen &= loaded.choice.is_monitored
            elif loop.evaluator and loop.evaluator.records and state.progress.evaluation:
                evaluation = _Evaluation(state.progress.evaluation, loop.evaluator.records)
            elif task.data.eval:  # The run had ended already, and a checkpoint keeps no records.
                evaluation = _score(job, task, "eval")
            return _write_results(job, prepared, loaded, "results.json", evaluation, is_chosen)


def _run_to_the_end(loop: TrainingLoop, job: Job, loaded: LoadedData) -> None:
    try:
        is_finished = loop.run()
    except UserError:
        if loop.input_failed and loaded.manifest and loaded.data.train:  # Only the chief has one.
            position = loop.progress.position
            changed_data.allow_mending(loaded.manifest, job, loaded.data.train, position)
        raise
    if not is_finished:
        raise agreed(errors.stopped_and_saved(loop.progress.step))


def evaluate(job: Job, prepared: Prepared) -> Results:
    job = suited_to(job, prepared.task.model)
    process_group, task, loaded = job.process_group, prepared.task, prepared.loaded
    run = loaded.run
    is_chosen = False
    if run and loaded.choice.is_monitored:
        # Of a pretrained run only the weights are loaded, so its flags must tell.
        stopped = stopping.reason_to_stop_early(task, prepared.state.progress)
        has_stopped_early = bool(stopped) if job.config else run.stops_early
        is_chosen = job.settings.checkpoint == "best" or has_stopped_early
    evaluation = _score(job, task, "eval")

    if job.outputs == job.folder:
        if not job.config:
            process_group.on_chief(lambda: _store(job, loaded, _run_config(job, loaded)))
        elif run and run.is_rebuilt:
            process_group.on_chief(lambda: run.manifest.write(job.folder) if run.manifest else None)
    name = "results_best.json" if job.settings.checkpoint == "best" else "results.json"
    return _write_results(job, prepared, loaded, name, evaluation, is_chosen)


def _score(job: Job, task: Task[Any], split: str) -> _Evaluation:
    """Evaluates the task's weights on `task.data.eval`, which the log calls `split`."""
    assert task.data.eval is not None
    process_group = job.process_group
    watches_ops = job.settings.portable and job.settings.mode == "eval"
    evaluator = ExactEvaluator(
        task,
        task.data.eval,
        process_group,
        job.plan.micro_batch_size,
        job.parallel_micro_batches,
        observers=[OpWatch.of(task, process_group, job.outputs)] if watches_ops else [],
    )
    with console.progress_bar(
        "Evaluating", len(task.data.eval), shown=process_group.is_chief
    ) as bar:
        metrics = evaluator.run(on_progress=bar.update)
    if metrics is None:
        raise agreed(errors.stopped_without_saving())
    log.info(f"{split}  {console.describe(metrics)}  on {metrics['examples']:,} examples")
    return _Evaluation(metrics, evaluator.records)


def predict(task: Task[Any], folder: Path) -> list[dict[str, Any]]:
    """Writes `predictions.json` for the files of --inputs into `folder`, with any pictures."""
    inputs = Path(task.settings.inputs)
    serving = tasks.to_predict(task)
    paths = folders.input_files(inputs, serving.input_suffixes)
    is_folder, predictions = files.is_dir(inputs), []
    with files.publishing(folder) as staged, console.progress_bar("Predicting", len(paths)) as bar:

        def save(path: Any, picture: Image.Image, ending: str) -> str:
            name = path.relative_to(inputs) if is_folder else Path(path.name)
            return _save_picture(staged, folder, name, picture, ending)

        results_by_file = Predictions(serving, task.settings.skips_bad_examples).of(paths, save)
        for path, results in zip(paths, results_by_file, strict=True):
            for result in results:
                log.info(f"{path}: {result.pop('summary', 'done')}")
                predictions.append({"file": files.as_given(path), **result})
            bar.update()
        files.write_json(staged / "predictions.json", predictions)
    log.info(f"Predictions are in {folder / 'predictions.json'}")
    return predictions


def export(task: Task[Any]) -> Path:
    """Writes the model into --export_dir, in --export_format, and returns that folder."""
    folder = Path(task.settings.export_dir)
    if files.is_file(folder):
        raise UserError(f"{folder} is a file.", advice="Give --export_dir a new folder.")
    name = task.settings.export_format
    if name == "saved_model":
        saved_model.write(task, folder)
    else:
        single_file.write(task, FORMATS[name], folder)
    return folder


def _run_config(job: Job, loaded: LoadedData) -> RunConfig:
    listed_by = job.config.data.listed_by if job.config else None
    return RunConfig(
        job.settings.model,
        dataclasses.asdict(job.settings),
        dataclasses.replace(loaded.identity, listed_by=listed_by),
        agreement.versions() | _version_of_pretrained(job),
        hardware=hardware.describe(job.settings, job.process_group.device_type),
    )


def _version_of_pretrained(job: Job) -> dict[str, str]:
    """A name on Hugging Face may later stand for other weights, so a run notes their commit."""
    if job.config:
        commit = job.config.versions.get("pretrained")
    else:
        commit = pretrained.downloaded_commit(getattr(job.settings, "pretrained", None))
    return {"pretrained": commit} if commit else {}


def _store(job: Job, loaded: LoadedData, run_config: RunConfig) -> None:
    """The manifest comes first, since a config of today's format says that there is one."""
    loading.store_manifest(job, loaded)
    config.write(run_config, job.folder)


def _write_results(
    job: Job,
    prepared: Prepared,
    loaded: LoadedData,
    name: str,
    evaluation: _Evaluation | None,
    is_chosen: bool,
) -> Results:
    """`loaded` has the examples of `evaluation`. `is_chosen` is `Results.chosen_on_eval`."""
    results = Results(
        model=job.settings.model,
        strategy=job.layout.strategy,
        device=job.process_group.device_type,
        num_replicas=job.process_group.num_replicas,
        step=prepared.state.progress.step,
        train_examples_per_second=prepared.state.progress.examples_per_second,
        weights_sha256=prepared.state.weights_sha256(),
        data=prepared.loaded.data.description,
        skipped_files=prepared.loaded.skipped,
        eval=evaluation.metrics if evaluation else None,
        eval_data=loaded.choice.eval_digest,
        trained_on_eval=loaded.choice.trained_on_eval,
        chosen_on_eval=is_chosen,
    )

    def write() -> None:
        tables, pictures = example_reports.Files({}, {})
        try:
            if evaluation:
                tables, pictures = example_reports.files_of(prepared.task, evaluation.records)
                pictures |= prepared.task.draw_evaluation(evaluation.metrics)
        finally:  # A fault in a task's drawing must not cost the scores.
            results.write(job.outputs / name, pictures, tables)

    job.process_group.on_chief(write)
    return results


def _announce_training(job: Job, prepared: Prepared) -> None:
    settings, process_group, model = job.settings, job.process_group, prepared.task.model
    micro_batch_size = min(job.plan.micro_batch_size, settings.batch_size)
    used = reporting.Hardware.of(process_group, settings)
    log.info(f"Model: {settings.model}, {model.count_params():,} weights, in {job.folder}")
    batch = f"{settings.batch_size} in micro-batches of {micro_batch_size}"
    reporting.log_layout(job.layout.strategy, used, batch)
    if tuning.fixed_micro_batch_size(settings, model):
        log.info(tuning.PART_OF_THE_RECIPE.format(micro_batch_size))
    tuning.warn_of_idle_replicas(job.plan, settings.group_size)
    if prepared.state.progress.step:
        log.info(f"Resuming at step {prepared.state.progress.step}.")
    if job.config:
        reporting.log_changes(settings, job.config, used.decides_bits)
    if settings.portable and process_group.device_type == "GPU":
        log.warning("--portable covers processors alone. The bits depend on the type of GPU.")


def _save_picture(staged: Path, folder: Path, name: Path, picture: Image.Image, ending: str) -> str:
    """The input's whole name is kept, so that a.jpg and a.png get different pictures."""
    path = Path("predictions", f"{name}.{ending}")
    with files.writing(folder / path):
        (staged / path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(staged / path, quality=92)
    return files.absolute(folder / path)
