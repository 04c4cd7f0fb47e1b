"""The one place that chooses a distribution strategy."""

from collections.abc import Sequence

import tensorflow as tf

from official.distribute.devices import claim_devices
from official.distribute.layout import Layout, check_all_reduce, choose_layout
from official.distribute.multi_worker import MultiWorkerStrategy
from official.errors import UserError


def get_distribution_strategy(
    distribution_strategy: str = "auto",
    num_gpus: int | None = None,
    all_reduce_alg: str | None = None,
    num_packs: int = 1,
    *,
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    cpu_fallback: bool = True,
) -> tf.distribute.Strategy:
    """Returns a strategy for this process. Call it before TensorFlow runs its first op.

    Args:
        distribution_strategy: `auto`, `off`, `one_device`, `mirrored`, `multi_worker_mirrored` or
            `horovod`. `auto` goes by the launcher, `TF_CONFIG`, Slurm and `num_gpus`. `off` gives
            TensorFlow's default strategy.
        num_gpus: Replicas for each worker; 0 is one on the CPU, -1 all GPUs. By default one GPU
            if there is one, else the CPU.
        all_reduce_alg: `nccl` or `hierarchical_copy` for `mirrored`; `ring` or `nccl` for
            `multi_worker_mirrored`. By default TensorFlow chooses.
        num_packs: How many packs `mirrored` puts gradients into; 0 packs nothing.
        worker_hosts: The `host:port` of each worker, in place of `TF_CONFIG`.
        task_index: This worker's place in `worker_hosts`.
        cpu_fallback: Whether CPU replicas stand in on a machine that has no GPU.

    Raises:
        UserError: The arguments contradict each other, the launcher or the machine.
    """
    layout = choose_layout(distribution_strategy.lower(), num_gpus, 1, worker_hosts, task_index)
    if layout.workers_to_start:
        raise UserError(
            "A Horovod rank has one device, and this function starts no processes. "
            "Start one rank for each GPU with `horovodrun -np N`."
        )
    return strategy_for(layout, all_reduce_alg, num_packs, cpu_fallback)


def strategy_for(
    layout: Layout, all_reduce_alg: str | None = None, num_packs: int = 1, cpu_fallback: bool = True
) -> tf.distribute.Strategy:
    """Makes the strategy of a layout that is already chosen."""
    check_all_reduce(layout.strategy, all_reduce_alg, num_packs)
    devices = claim_devices(layout, cpu_fallback)
    on_gpu = "GPU" in devices[0]
    if all_reduce_alg in ("nccl", "hierarchical_copy") and not on_gpu:
        raise UserError(f"--all_reduce_alg {all_reduce_alg} needs GPUs. Leave it out on the CPU.")
    if num_packs != 1 and not on_gpu:
        raise UserError("--num_packs needs GPUs. Leave it out on the CPU.")
    if layout.strategy == "horovod":
        try:
            from official.distribute.horovod_strategy import HorovodStrategy
        except (ImportError, tf.errors.NotFoundError) as error:
            raise UserError(
                f"Horovod is installed, but does not load with this TensorFlow ({error}). "
                "Build it again with `python utils/install_horovod.py`."
            ) from None
        return HorovodStrategy(devices[0])
    if layout.strategy == "multi_worker_mirrored":
        return MultiWorkerStrategy(layout.cluster, devices, all_reduce_alg)
    if layout.strategy == "mirrored":
        return tf.distribute.MirroredStrategy(
            devices, _cross_device_ops(all_reduce_alg, num_packs, on_gpu)
        )
    if len(devices) > 1:
        raise UserError(f"{layout.strategy} runs on one device, not {len(devices)}. Use mirrored.")
    if layout.strategy == "off":
        return tf.distribute.get_strategy()
    return tf.distribute.OneDeviceStrategy(devices[0])


def _cross_device_ops(
    all_reduce_alg: str | None, num_packs: int, on_gpu: bool
) -> tf.distribute.CrossDeviceOps | None:
    if not on_gpu:
        return tf.distribute.ReductionToOneDevice()
    if all_reduce_alg == "hierarchical_copy":
        return tf.distribute.HierarchicalCopyAllReduce(num_packs)
    if all_reduce_alg == "nccl" or num_packs != 1:
        return tf.distribute.NcclAllReduce(num_packs)
    return None
