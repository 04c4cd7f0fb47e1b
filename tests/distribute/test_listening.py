import contextlib
import socket
import types

import pytest

from official.distribute import assembly, multi_worker, network
from official.distribute.cluster import Cluster, split_address
from tests.support.processes import free_addresses

pytestmark = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")


def answers(server, host):
    try:
        socket.create_connection((host, server.getsockname()[1]), timeout=5).close()
    except ConnectionRefusedError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "on_ipv4", "on_ipv6"),
    [("chief.invalid", True, True), ("127.0.0.1", True, False), ("::1", False, True)],
)
def test_a_name_is_served_in_both_families_and_loopback_in_its_own(host, on_ipv4, on_ipv6):
    with network.listen_as(host, 0) as server:
        assert (answers(server, "127.0.0.1"), answers(server, "::1")) == (on_ipv4, on_ipv6)


def test_a_port_that_is_held_on_ipv6_alone_is_not_free():
    holder = socket.create_server(("::1", 0), family=socket.AF_INET6)
    with holder, pytest.raises(OSError, match="in use"):
        network.listen_everywhere(holder.getsockname()[1])


def test_a_port_that_cannot_be_closed_gets_a_warning(monkeypatch, caplog):
    monkeypatch.delattr(socket, "SO_BINDTODEVICE")  # As on macOS.
    [address] = free_addresses(1)
    with (
        contextlib.ExitStack() as stack,
        multi_worker._private_if_local(Cluster(addresses=(address,))),
    ):
        stack.enter_context(socket.create_server(split_address(address)))
    assert "cannot close TensorFlow's port" in caplog.text
    assert "--distribution_strategy mirrored" in caplog.text


def test_gloos_interface_may_have_only_ipv6(monkeypatch):
    addresses = [
        types.SimpleNamespace(family=socket.AF_INET6, address=address)
        for address in ("fe80::1%wire", "fd00:99::1")
    ]
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"wire": addresses})
    monkeypatch.setenv("HOROVOD_GLOO_IFACE", "wire")
    assert assembly.own_host(Cluster(size=2)) == "fd00:99::1"
