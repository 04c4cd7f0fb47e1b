"""Listens where peers will look, be their addresses IPv4 or IPv6."""

import socket

from official.distribute.cluster import is_loopback


def listen_as(host: str, port: int) -> socket.socket:
    """Listens for peers that know this machine as `host`: on loopback alone, if that will do."""
    if not is_loopback(host):
        return listen_everywhere(port)
    families = {family for family, *_ in socket.getaddrinfo(host, port)}
    family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
    return socket.create_server((host, port), family=family)


def listen_everywhere(port: int) -> socket.socket:
    """Takes both families, since a name may resolve to either, and not alike on every host."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
