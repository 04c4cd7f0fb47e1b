"""What the workers of a command have agreed to do."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from official import files, stored
from official.command import agreement, hardware, resuming, tuning
from official.command.process import NeedsRestart
from official.datasets.order import Plan
from official.distribute import self_check
from official.distribute.layout import Layout
from official.distribute.process_group import ProcessGroup
from official.errors import UserError, agreed
from official.outputs.config import RunConfig
from official.run import config, model_dir
from official.run.config import FILE_NAME as CONFIG_FILE
from official.training.settings import Settings
from official.training.task import Task


@dataclasses.dataclass(frozen=True)
class Job:
    """Only the chief reads and writes the run's folder; the others learn all from it."""

    task_class: type[Task[Any]]
    settings: Settings
    folder: Path
    config: RunConfig | None  # None until the folder holds trained weights.
    layout: Layout
    process_group: ProcessGroup
    plan: Plan
    parallel_micro_batches: int

    @property
    def outputs(self) -> Path:
        """The folder that this command writes to."""
        return Path(self.settings.output_dir or self.folder)


def agree_on_job(
    task_class: type[Task[Any]],
    local_settings: Settings,
    given: Mapping[str, Any],
    layout: Layout,
    process_group: ProcessGroup,
    parallel_micro_batches: int,
) -> Job:
    """Returns the job as the chief's folder defines it. Raises if the workers differ.

    Args:
        task_class: The model's task.
        local_settings: The settings as this worker saw them before it heard from the chief.
        given: The flags of this worker's command.
        layout: The strategy and the cluster.
        process_group: The workers.
        parallel_micro_batches: How many micro-batches a replica may run at once.
    """
    agreement.check_versions(process_group)

    model = local_settings.model
    folder = process_group.on_chief(
        lambda: str(local_settings.model_dir or model_dir.new_name(model))
    )
    content = process_group.on_chief(lambda: _config_as_json(folder, model, task_class))
    run_config = config.from_json(content) if content else None
    settings = process_group.together(
        lambda: resuming.resolve(type(local_settings), given, run_config)
    )

    advice = "Give every worker the same flags."
    agreement.check_same(process_group, agreement.shared_flags(settings), advice)
    _check_set_up(process_group, local_settings, settings, layout)
    if settings.deterministic:
        hardware.check_same(process_group, settings)
    if settings.mode in ("train", "eval"):
        self_check.check_step(process_group, settings.deterministic, settings.fp16_compression)

    plan = tuning.make_plan(
        settings, process_group.num_replicas, on_gpu=process_group.device_type == "GPU"
    )
    job = Job(
        task_class,
        settings,
        Path(folder),
        run_config,
        layout,
        process_group,
        plan,
        parallel_micro_batches,
    )
    if settings.mode != "export":
        process_group.on_chief(lambda: _check_outputs(job))
    return job


def suited_to(job: Job, model: keras.Model) -> Job:
    """Returns the job with a micro-batch size for the run to store, if that decides its bits."""
    if job.settings.micro_batch_size or job.settings.couples_whole_batch:
        return job
    size = tuning.fixed_micro_batch_size(job.settings, model)
    if size is None and job.settings.deterministic and job.config is None:
        size = tuning.deterministic_micro_batch_size(job.settings)
    if size is None:
        return job
    settings = dataclasses.replace(job.settings, micro_batch_size=size)
    plan = dataclasses.replace(job.plan, micro_batch_size=size)
    return dataclasses.replace(job, settings=settings, plan=plan)


def check_facts(task_class: type[Task[Any]], run_config: RunConfig, folder: Path) -> None:
    if facts_type := vars(task_class).get("facts_type"):
        stored.typed(run_config.data.facts, facts_type, folder / CONFIG_FILE, "data.facts")


def _check_set_up(
    process_group: ProcessGroup, assumed: Settings, settings: Settings, layout: Layout
) -> None:
    """Each worker has set TensorFlow up before it could hear of the run from the chief."""
    names = ("deterministic", "portable")
    is_right = all(getattr(assumed, name) == getattr(settings, name) for name in names)
    if all(process_group.gather(is_right)):
        return
    flags = [f"--{name}" if getattr(settings, name) else f"--no{name}" for name in names]
    message = f"Give every worker {' '.join(flags)}: only the chief can read that from the run."
    if layout.cluster.joins_only_once:
        raise agreed(UserError(message))
    raise agreed(NeedsRestart(message, flags))


def _config_as_json(folder: str, model: str, task_class: type[Task[Any]]) -> dict[str, Any] | None:
    if not (run_config := config.read(folder, model)):
        return None
    check_facts(task_class, run_config, Path(folder))
    return config.to_json(run_config)


def _check_outputs(job: Job) -> None:
    folder = job.outputs
    if files.is_file(folder):
        raise UserError(f"{folder} is a file.", advice="Give a folder to write to.")
    if os.path.exists(folder) and not os.access(folder, os.W_OK):
        trains = job.settings.mode == "train"
        advice = "Copy it, to train on." if trains else "Give --output_dir a folder that may."
        raise UserError(f"{folder} may not be written to.", advice=advice)
    if not job.settings.follow_links:
        model_dir.refuse_links_out(folder, job.settings.mode)
