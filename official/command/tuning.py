"""Choices that follow the hardware: the micro-batch size, and how the cores are used."""

import contextlib
import logging
import os

import keras
import tensorflow as tf

from official.arithmetic import ceil_div, round_up
from official.datasets.order import Plan
from official.distribute import devices
from official.distribute.layout import Layout
from official.engine.tracing import keras_layers
from official.errors import UserError
from official.portable import determinism, processors
from official.training.settings import Settings

log = logging.getLogger(__name__)

_REPLICAS_TO_SERVE = 8  # The most GPUs that a usual machine has.
PART_OF_THE_RECIPE = (
    "Micro-batches of {} are part of the recipe, in every layout: Keras's batch norm and random "
    "layers work on one at a time."
)


def make_plan(settings: Settings, num_replicas: int, on_gpu: bool) -> Plan:
    """Chooses the micro-batch size, which without stock layers changes only speed and rounding."""
    batch, group = settings.batch_size, settings.group_size or 1
    local_batch = ceil_div(batch, num_replicas)
    if settings.couples_whole_batch:
        if (settings.micro_batch_size or local_batch) < local_batch and settings.mode == "train":
            raise UserError(
                f"--sync_bn needs one forward pass a replica, of {local_batch} examples, but "
                f"--micro_batch_size is {settings.micro_batch_size}.",
                advice="Drop one.",
            )
        return Plan(batch, round_up(local_batch, group), num_replicas)
    if settings.micro_batch_size:
        return Plan(batch, settings.micro_batch_size, num_replicas)
    if settings.deterministic:
        size = settings.recipe_micro_batch_size
    else:  # Equal pieces of the local batch that are no larger than the recipe's.
        largest = settings.gpu_micro_batch_size if on_gpu else settings.recipe_micro_batch_size
        passes = ceil_div(local_batch, largest or local_batch)
        size = ceil_div(local_batch, passes)
    return Plan(batch, round_up(size, group), num_replicas)


def fixed_micro_batch_size(settings: Settings, model: keras.Model) -> int | None:
    """The default in every layout, if stock layers make the size a part of the recipe."""
    if settings.couples_whole_batch:
        return None
    if keras_layers.has_batch_norm(model):
        size = keras_layers.BATCH_NORM_GROUP
    elif keras_layers.has_random_layer(model):
        size = settings.recipe_micro_batch_size
    else:
        return None
    return round_up(min(size, settings.batch_size), settings.group_size or 1)


def deterministic_micro_batch_size(settings: Settings) -> int:
    """That of a new run: the recipe's, or less if some of eight replicas would be idle."""
    size = min(settings.recipe_micro_batch_size, settings.batch_size // _REPLICAS_TO_SERVE)
    group = settings.group_size or 1
    return group * max(size // group, 1)


def warn_of_idle_replicas(plan: Plan, group_size: int | None, dashes: str = "--") -> None:
    if (idle := plan.num_replicas - plan.num_micro_batches) > 0:
        limit = "bn_group_size" if plan.micro_batch_size == group_size else "micro_batch_size"
        log.warning(
            f"{idle} of {plan.num_replicas} replicas will be idle: a batch of {plan.batch_size} "
            f"has {plan.num_micro_batches} micro-batches of {plan.micro_batch_size}. "
            f"Raise {dashes}batch_size or lower {dashes}{limit}."
        )


def configure_tensorflow(settings: Settings, layout: Layout) -> int:
    """Sets what must be set before the first op. The user's own thread counts win.

    Returns how many micro-batches a replica should run at once.
    """
    if settings.deterministic:
        determinism.enable()
    if settings.portable:
        processors.enable()
    if devices.uses_gpu(layout):
        return 1
    if layout.cluster.size > 1:
        _let_threads_finish_their_turns()
    cores = devices.cores_of_worker(layout)
    replicas = max(layout.num_gpus or 1, 1)
    threads_per_op = _threads_per_op(settings, layout.cluster.size, replicas, cores)
    with contextlib.suppress(RuntimeError):  # A script has run an op already.
        tf.config.threading.set_intra_op_parallelism_threads(threads_per_op)
        if "TF_NUM_INTEROP_THREADS" not in os.environ:
            # Only an idle thread starts a collective, so one that is to overlap needs a second.
            workers = layout.cluster.size
            can_overlap = (
                workers > 1 and make_plan(settings, workers * replicas, on_gpu=False).takes_one_pass
            )
            tf.config.threading.set_inter_op_parallelism_threads(max(cores, 1 + can_overlap))
    return ceil_div(cores, replicas) if threads_per_op == 1 else 1


def _threads_per_op(settings: Settings, workers: int, replicas: int, cores: int) -> int:
    """Whole micro-batches in parallel beat threads within an op, while there are enough of them."""
    if settings.deterministic:
        return 1
    if settings.mode in ("predict", "export"):
        return cores
    plan = make_plan(settings, workers * replicas, on_gpu=False)
    has_enough = ceil_div(plan.num_micro_batches, workers) >= cores
    return int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1 if has_enough else cores))


def _let_threads_finish_their_turns() -> None:
    """Keeps a thread that wakes from taking a busy core, unless the user has chosen a policy.

    Gloo's thread wakes every millisecond, and spins if it has displaced the holder of its lock.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
