"""Listens where peers will look, be their addresses IPv4 or IPv6, and nowhere else."""

import contextlib
import os
import resource
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil

from official.distribute.cluster import MAX_WORKERS, is_loopback


def listen_as(host: str, port: int) -> socket.socket:
    """Listens for peers that know this machine as `host`: on loopback alone, if that will do."""
    allow_many_files()
    if not is_loopback(host):
        return listen_everywhere(port)
    families = {family for family, *_ in socket.getaddrinfo(host, port)}
    family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
    return socket.create_server((host, port), family=family, backlog=MAX_WORKERS)


def allow_many_files() -> None:
    """The chief has a connection to each worker, and the usual limit of open files is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def listen_everywhere(port: int) -> socket.socket:
    """Takes both families, since a name may resolve to either, and not alike on every host."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=MAX_WORKERS, dualstack_ipv6=True
        )
    return socket.create_server(("", port), backlog=MAX_WORKERS)


@contextlib.contextmanager
def closing_to_other_machines(port: int) -> Iterator[Future[bool]]:
    """Ties to the loopback device the socket that the block opens at `port`, as soon as it does.

    This is for TensorFlow's server, which always listens on all interfaces. Once the block has
    ended, the result says whether that worked.
    """
    has_ended = threading.Event()

    def watch() -> bool:
        while True:
            is_last_try = has_ended.wait(0.001)
            try:
                if _tie_to_loopback(port):
                    return True
            except (AttributeError, OSError, psutil.Error):  # It takes Linux 5.7, or root.
                return False
            if is_last_try:
                return False

    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(watch)
        finally:
            has_ended.set()


def _tie_to_loopback(port: int) -> bool:
    """Returns whether anything listens there yet."""
    listeners = [each for each in _sockets_at(port) if each.status == psutil.CONN_LISTEN]
    for listener in listeners:
        with socket.socket(fileno=os.dup(listener.fd)) as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    for early in _sockets_at(port) if listeners else []:
        if early.raddr and not is_loopback(early.raddr.ip.removeprefix("::ffff:")):
            with socket.socket(fileno=os.dup(early.fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)
    return bool(listeners)


def _sockets_at(port: int) -> list[Any]:
    return [each for each in psutil.Process().net_connections("tcp") if each.laddr.port == port]
