"""Choices that follow the hardware: the micro-batch size, and how the cores are used."""

import contextlib
import logging
import os

import tensorflow as tf

from official.datasets.order import Plan
from official.distribute import devices
from official.distribute.layout import Layout
from official.errors import UserError
from official.training import determinism
from official.training.settings import Settings

log = logging.getLogger(__name__)


def make_plan(settings: Settings, num_replicas: int, on_gpu: bool) -> Plan:
    """Chooses the micro-batch size, which changes speed, memory and rounding only."""
    batch, group = settings.batch_size, settings.group_size or 1
    share = -(-batch // num_replicas)
    if settings.couples_whole_batch:
        if (settings.micro_batch_size or share) < share and settings.mode == "train":
            raise UserError(
                f"--sync_bn needs one forward pass a replica, of {share} examples, but "
                f"--micro_batch_size is {settings.micro_batch_size}. Drop one."
            )
        return Plan(batch, share, num_replicas)
    if settings.micro_batch_size:
        return Plan(batch, settings.micro_batch_size, num_replicas)
    size = settings.recipe_micro_batch_size
    if not settings.deterministic:
        # On a CPU, equal pieces of the share that are no larger than the recipe's.
        size = share if on_gpu else -(-share // -(-share // size))
    return Plan(batch, -(-size // group) * group, num_replicas)


def warn_of_idle_replicas(plan: Plan, group_size: int | None) -> None:
    if (idle := plan.num_replicas - plan.num_micro_batches) > 0:
        limit = "bn_group_size" if plan.micro_batch_size == group_size else "micro_batch_size"
        log.warning(
            f"{idle} of {plan.num_replicas} replicas will be idle: a batch of {plan.batch_size} "
            f"has {plan.num_micro_batches} micro-batches of {plan.micro_batch_size}. "
            f"Raise --batch_size or lower --{limit}."
        )


def configure_tensorflow(settings: Settings, layout: Layout) -> int:
    """Sets what must be set before the first op. The user's own thread counts win.

    Returns how many micro-batches a replica should run side by side.
    """
    if settings.deterministic:
        determinism.enable()
    if devices.uses_gpu(layout):
        return 1
    if layout.cluster.size > 1:
        _let_threads_finish_their_turns()
    cores, replicas = devices.cores_of_worker(layout), max(layout.num_gpus or 1, 1)
    plan = make_plan(settings, replicas * layout.cluster.size, on_gpu=False)
    ours = -(-plan.num_micro_batches // layout.cluster.size)
    # Whole micro-batches side by side beat threads within an op, while there are enough of them.
    # A result depends on the threads within an op, so --deterministic always has one.
    per_op = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 1 if ours >= cores else cores))
    if settings.deterministic:
        per_op = 1
    elif settings.mode in ("predict", "export"):
        per_op = cores
    with contextlib.suppress(RuntimeError):  # A script has run an op already; see below.
        tf.config.threading.set_intra_op_parallelism_threads(per_op)
        if "TF_NUM_INTEROP_THREADS" not in os.environ:
            tf.config.threading.set_inter_op_parallelism_threads(cores)
    if settings.deterministic and tf.config.threading.get_intra_op_parallelism_threads() != 1:
        raise UserError(
            "--deterministic must fix TensorFlow's threads before its first op, but this program "
            "has run one. Make models and tensors inside the task."
        )
    return -(-cores // replicas) if per_op == 1 else 1


def _let_threads_finish_their_turns() -> None:
    """Keeps a thread that wakes from taking a busy core, unless the user has chosen a policy.

    Gloo's thread wakes every millisecond, and spins if it has displaced the holder of its lock.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
