"""Chooses this worker's devices and threads. All of it must happen before TensorFlow runs an op."""

import logging
import math
import os
import platform
import re
from pathlib import Path

import tensorflow as tf

from official.distribute import cards
from official.distribute.cluster import LAUNCHER_VARIABLE
from official.distribute.layout import Layout
from official.errors import UserError

log = logging.getLogger(__name__)


def claim_devices(layout: Layout, cpu_fallback: bool = True) -> list[str]:
    """Returns the device of each of this worker's replicas, and hides the other GPUs."""
    gpus = tf.config.list_physical_devices("GPU")
    chosen = choose_gpus(layout, len(gpus))
    count = max(layout.num_gpus or 1, 1)
    if not chosen and layout.num_gpus != 0:
        _check_cpu_may_stand_in(layout, cpu_fallback)
    try:
        tf.config.set_visible_devices([gpus[i] for i in chosen], "GPU")
        for i in chosen:
            tf.config.experimental.set_memory_growth(gpus[i], True)
        cpu = tf.config.list_physical_devices("CPU")[0]
        configured = tf.config.get_logical_device_configuration(cpu) or [cpu]
        if not chosen and len(configured) < count:
            replicas = [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
            tf.config.set_logical_device_configuration(cpu, replicas)
    except RuntimeError:
        raise UserError(
            "TensorFlow has already run an op, so its devices are fixed.",
            advice="Make the strategy first in the program.",
        ) from None
    kind, count = ("GPU", len(chosen)) if chosen else ("CPU", count)
    return [f"/device:{kind}:{i}" for i in range(count)]


def choose_gpus(layout: Layout, visible: int) -> list[int]:
    """Returns which of the `visible` GPUs are this worker's."""
    if layout.num_gpus == 0 or visible == 0:
        return []
    cluster = layout.cluster
    # Slurm, or the user, may show each worker only its own GPUs.
    bound = "SLURM_LOCALID" in os.environ or (
        "CUDA_VISIBLE_DEVICES" in os.environ and not cluster.is_horovod
    )
    wanted = layout.num_gpus or 1
    if wanted in (1, -1) and cards.OWN_SLICE_VARIABLE in os.environ:
        return [0]
    if wanted == -1 and _has_own_gpus_from_slurm():
        return list(range(visible))
    each = max(visible // cluster.local_size, 1) if wanted == -1 else wanted
    if each * cluster.local_size <= visible:
        return list(range(cluster.local_index * each, (cluster.local_index + 1) * each))
    if bound and each == visible and LAUNCHER_VARIABLE not in os.environ:
        return list(range(each))
    raise UserError(
        f"This host needs {each * cluster.local_size} GPUs ({each} for each of "
        f"{cluster.local_size} workers), but TensorFlow sees {visible}.",
        advice="Lower --num_gpus or the worker count, check CUDA_VISIBLE_DEVICES, or use the CPU "
        "with --num_gpus 0.",
    )


def _has_own_gpus_from_slurm() -> bool:
    """Slurm 23.11 moved --gpus-per-task from the first variable to the second."""
    per_task = os.environ.get("SLURM_TRES_PER_TASK", "")
    return "SLURM_GPUS_PER_TASK" in os.environ or bool(re.search(r"\bgres[/:]gpu\b", per_task))


def must_compile_kernels() -> bool:
    """Whether a card is newer than all that this TensorFlow has kernels for, as Blackwell is."""
    built_for = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())  # As "sm_89".
    newest = max((int(re.sub(r"\D", "", name)) // 10 for name in built_for), default=math.inf)
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return any(about.get("compute_capability", (0, 0))[0] > newest for about in details)


def claimed_gpus() -> list[int]:
    """This worker's GPUs, by their numbers among those that the process was started with."""
    gpus = tf.config.list_physical_devices("GPU")
    return [gpus.index(gpu) for gpu in tf.config.get_visible_devices("GPU")]


def product_names(device_type: str) -> list[str]:
    """What the makers call this worker's GPUs, or its processor."""
    if device_type == "GPU":
        gpus = tf.config.get_visible_devices("GPU")
        details = map(tf.config.experimental.get_device_details, gpus)
        return [about.get("device_name", "an unnamed GPU") for about in details]
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    return [model[1].strip() if model else platform.machine()]


def uses_gpu(layout: Layout) -> bool:
    return layout.num_gpus != 0 and bool(tf.config.list_physical_devices("GPU"))


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_of_worker(layout: Layout) -> int:
    """This worker's part of the host's cores, whether or not a launcher has pinned it to them."""
    return max(1, min(allowed_cores(), (os.cpu_count() or 1) // layout.cluster.local_size))


def _has_nvidia_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and cards.has_nvidia_card()


def _check_cpu_may_stand_in(layout: Layout, cpu_fallback: bool) -> None:
    if _has_nvidia_card():
        raise UserError(
            "This machine has an NVIDIA card that TensorFlow cannot use.",
            advice="Install its libraries with `pip install 'tensorflow[and-cuda]'`, or use the "
            "CPU with --num_gpus 0.",
        )
    if not cpu_fallback:
        raise UserError(
            "No GPU was found, and --nocpu_fallback is set.", advice="Drop it to use the CPU."
        )
    if layout.num_gpus is not None:
        replicas = max(layout.num_gpus, 1) * layout.cluster.size
        stand_in = "the CPU stands" if replicas == 1 else f"{replicas} CPU replicas stand"
        log.warning(f"No GPU was found, so {stand_in} in. The same is computed, more slowly.")
