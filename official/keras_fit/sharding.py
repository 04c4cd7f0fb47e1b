"""Chooses the shards of a batch, and how a split step is to run on them."""

from official.arithmetic import ceil_div
from official.keras_fit.settings import FitSettings
from official.splitting.execution import Sharding
from official.splitting.stages import Tuning

_REPLICAS_TO_SERVE = 8  # The most GPUs that a usual machine has.
_LARGEST_FIXED_SHARD = 32


def fixed_shard_size(settings: FitSettings, batch_size: int) -> int:
    """Under `deterministic` it must be the same in every layout, so it follows from the batch."""
    by_default = min(max(batch_size // _REPLICAS_TO_SERVE, 1), _LARGEST_FIXED_SHARD)
    return settings.micro_batch_size or by_default


def choose(
    settings: FitSettings, batch_size: int, num_replicas: int, has_groups: bool
) -> tuple[Sharding, Tuning]:
    """`has_groups` is whether batch norm takes each micro-batch alone, which fixes their size."""
    if settings.deterministic or has_groups:
        bounds = [*range(0, max(batch_size, 1), fixed_shard_size(settings, batch_size)), batch_size]
    else:
        passes = ceil_div(batch_size, num_replicas * (settings.micro_batch_size or batch_size or 1))
        count = max(min(passes * num_replicas, batch_size), 1)
        bounds = [ceil_div(shard * batch_size, count) for shard in range(count + 1)]

    # What might change the rounding must not follow the layout under `deterministic`.
    has_several = settings.deterministic or len(bounds) - 1 > num_replicas
    bounds_memory = has_several and settings.micro_batch_size is not None
    sharding = Sharding(bounds, num_replicas, settings.deterministic, is_serial=bounds_memory)
    tuning = Tuning(
        recomputes=bounds_memory,
        inlines=not has_several,
        compiles=settings.enable_xla,
        compresses=settings.fp16_compression,
    )
    return sharding, tuning
