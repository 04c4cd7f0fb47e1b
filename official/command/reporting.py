"""What a run says as it starts, whether it trains a task or comes from `api.fit`."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from official.command import agreement, hardware, resuming
from official.distribute import all_reduce, devices
from official.distribute.process_group import ProcessGroup
from official.outputs.config import RunConfig
from official.training.settings import Settings

log = logging.getLogger(__name__)


class Hardware(NamedTuple):
    """What computes the steps."""

    workers: int
    replicas: int  # Of each worker.
    device_type: str
    description: str  # The names of the devices and of the all-reduce.
    decides_bits: dict[str, str]  # From `hardware.describe`.

    @classmethod
    def of(cls, process_group: ProcessGroup, settings: Settings) -> "Hardware":
        """Every worker must call this."""
        device_type = process_group.device_type
        names_by_worker = process_group.gather(devices.product_names(device_type))
        names = sorted({name for names in names_by_worker for name in names})
        algorithm = all_reduce.name_of(process_group.strategy)
        return cls(
            workers=process_group.size,
            replicas=len(process_group.replica_ids),
            device_type=device_type,
            description=f"on {', '.join(names)}; all-reduce: {algorithm}",
            decides_bits=hardware.describe(settings, device_type),
        )


def log_layout(strategy: str, used: Hardware, batch: str) -> None:
    """`batch` gives the size of the batch, in words."""
    log.info(
        f"Layout: {strategy}, {used.workers} x {used.replicas} {used.device_type} "
        f"(workers x replicas); batch {batch}; {used.description}"
    )


def log_changes(
    settings: Settings, stored: RunConfig, decides_bits: Mapping[str, str], dashes: str = "--"
) -> None:
    """Says what differs from the time when the run was `stored`. `dashes` precede a flag's name."""
    for name, before, after in resuming.changes(settings, stored):
        log.info(f"{dashes}{name} changes from {before or 'none'} to {after or 'none'}.")
    if not settings.deterministic:
        return
    if changed := agreement.changed_versions(stored.versions):
        log.warning(f"The bits may change with the versions: {', '.join(changed)}.")
    if warning := hardware.warning_of_changes(stored.hardware, decides_bits):
        log.warning(warning)
