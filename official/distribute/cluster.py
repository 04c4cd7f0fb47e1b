"""The workers of a job, their addresses, and this process's place among them."""

import dataclasses
import ipaddress
import os
from collections.abc import Sequence

# Set by the local launcher for its workers: the folder in which they leave their last words.
LAUNCHER_VARIABLE = "SAMESTEP_LAUNCHER"
MAX_WORKERS = 2**16


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The workers of a job, as one of them sees them. Worker 0 is the chief."""

    origin: str = "this process"
    index: int = 0
    size: int = 1
    local_index: int = 0  # Among the workers on this host.
    local_size: int = 1
    addresses: tuple[str, ...] = ()  # Empty for Horovod, whose ranks find each other.
    has_chief_task: bool = False  # TF_CONFIG names the first address "chief" or "master".
    is_elastic: bool = False  # Horovod ranks come and go; the numbers above are the first ones.

    @property
    def hosts(self) -> list[str]:
        """The host of each address."""
        return [split_address(address)[0] for address in self.addresses]

    @property
    def is_horovod(self) -> bool:
        return self.origin == "horovodrun or mpirun"

    @property
    def joins_only_once(self) -> bool:
        """Whether a worker that starts anew can no longer join the others, as under MPI."""
        return self.is_horovod and "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def bypass_proxies(variable: str, hosts: Sequence[str]) -> None:
    """gRPC and Horovod send even cluster traffic to a proxy, unless `variable` lists the host."""
    listed = os.environ.get(variable) or os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ[variable] = ",".join(filter(None, [listed, *dict.fromkeys(hosts)]))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
