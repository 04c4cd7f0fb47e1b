"""A cluster from each worker's host:port."""

import re
from collections.abc import Sequence

from official.distribute.cluster import Cluster, is_loopback, split_address
from official.distribute.resolvers import values
from official.errors import UserError

MAX_HOST_LENGTH = 255


def resolve(origin: str, addresses: Sequence[str], index: int, field: str) -> Cluster:
    """This process is at `index`. Messages call the list `origin`, and the index `field`."""
    values.check_count(origin, len(addresses), "workers")
    seen = set()
    for address in addresses:
        if not _is_address(address):
            raise UserError(
                f"{origin} has the address {values.quoted(address)}.",
                advice="Write it as host:port.",
            )
        if address in seen:
            raise UserError(
                f"{origin} has the address {address} twice.", advice="Give each worker its own."
            )
        seen.add(address)
    if not 0 <= index < len(addresses):
        raise UserError(f"{field} is {index}, but {origin} has tasks 0 to {len(addresses) - 1}.")
    hosts = [split_address(address)[0] for address in addresses]
    loopbacks = set(filter(is_loopback, set(hosts)))
    hosts = ["localhost" if host in loopbacks else host for host in hosts]
    local_index, local_size = hosts[:index].count(hosts[index]), hosts.count(hosts[index])
    return Cluster(origin, index, len(addresses), local_index, local_size, tuple(addresses))


def _is_address(address: object) -> bool:
    if not isinstance(address, str) or not re.fullmatch(r"[^\s/]+:[0-9]{1,9}", address):
        return False
    host, port = split_address(address)
    if not (0 < len(host) <= MAX_HOST_LENGTH and host.isprintable()):
        return False
    try:
        host.encode("idna")  # As sockets do. It refuses "a..b".
    except UnicodeError:
        return False
    return 0 < port < 65536
