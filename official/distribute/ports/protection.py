"""Chooses the way to protect the workers' ports, among those that this machine allows."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from official.distribute.ports import proxy
from official.distribute.ports.gate import Gate
from official.distribute.ports.namespace import Namespace
from official.distribute.ports.worker_network import WorkerNetwork
from official.errors import UserError

_WAYS = {"namespace": Namespace, "gate": Gate}


def ways_to_try(port_protection: str, needs_whole_network: bool = False) -> Sequence[str]:
    """Resolves --port_protection. From a namespace, only clients that obey `http_proxy` get out."""
    if port_protection != "auto":
        return [port_protection]
    if needs_whole_network or not proxy.can_pass_on_to_users_proxies():
        return ["gate", "namespace"]
    return ["namespace", "gate"]


@contextlib.contextmanager
def network_for_workers(ways: Sequence[str]) -> Iterator[WorkerNetwork]:
    """Yields the first of `ways` that works here. It must outlive the workers."""
    with contextlib.closing(_first_that_works(ways)) as network:
        yield network


def _first_that_works(ways: Sequence[str]) -> WorkerNetwork:
    if "off" in ways:
        return WorkerNetwork()
    if sys.platform != "linux":
        raise _refusal("only Linux can close them")
    obstacles = []
    for way in ways:
        try:
            return _WAYS[way]()
        except OSError as error:
            obstacles.append(f"there can be no {way} ({error})")
    raise _refusal(", and ".join(obstacles))


def _refusal(reason: str) -> UserError:
    return UserError(
        f"Any user of this machine could run code through the workers' ports: {reason}.",
        advice="Use --distribution_strategy mirrored, which needs no workers. On a machine that "
        "you alone use, --port_protection off will do.",
    )
