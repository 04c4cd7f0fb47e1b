"""The chief's side of the heartbeats, with plain sockets in place of workers."""

import contextlib
import json
import socket
import threading

import pytest

from official.distribute import heartbeats, network
from official.distribute.watchdog import Watchdog
from tests.support.processes import until


@pytest.fixture
def server():
    with network.listen_as("127.0.0.1", 0) as server:
        yield server


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:

        def connect(*messages):
            stream = stack.enter_context(socket.create_connection(server.getsockname(), 20))
            stream.sendall(b"".join(json.dumps(message).encode() + b"\n" for message in messages))
            return stream

        yield connect


def test_the_chief_hears_1024_workers_on_one_thread(server, connect):
    server.listen(128)  # As short a queue as kernels before 5.4 allow.
    before = set(threading.enumerate())
    peers = heartbeats.Peers("t", timeout=300)
    beat = {"done": True, "stop": True}
    with peers.accepting(server):
        workers = [connect({"token": "t", "index": index}, beat) for index in range(1, 1024)]
    watchdog = Watchdog(timeout=300)
    watchdog.serve(peers, [f"Worker {index}" for index in range(1024)])
    assert until(lambda: watchdog.stop_requested, 20)
    started = set(threading.enumerate()) - before
    watchdog.finish()

    assert len(started) == 1
    for worker in workers:
        with worker.makefile() as lines:
            assert any(json.loads(line)["all_done"] for line in lines)


def test_strangers_are_dropped_and_lost_peers_are_told_apart(server, connect):
    peers = heartbeats.Peers("t", timeout=0.5)
    with peers.accepting(server):
        pass
    strangers = [connect({"token": "other", "index": 1}, {"stop": True}), connect([1]), connect()]
    connect({"token": "t", "index": 1}, {"ticks": 3})
    connect({"token": "t", "index": 2}).close()

    heard = []
    assert until(lambda: heard.extend(peers.listen(0.2)) or len(heard) >= 3, 20)
    heard += peers.listen(0.2)
    found = [(peer, type(each) if isinstance(each, OSError) else each) for peer, each in heard]
    by_peer = sorted(found, key=lambda pair: pair[0])
    assert by_peer == [(1, {"ticks": 3}), (1, TimeoutError), (2, ConnectionError)]
    assert [stranger.recv(1) for stranger in strangers] == [b""] * 3
