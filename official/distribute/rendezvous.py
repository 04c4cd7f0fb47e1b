"""Tells the launcher's workers how to find each other."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator

from official.distribute.ports.worker_network import WorkerNetwork

Environments = list[dict[str, str]]  # The variables of each worker.


def for_workers(
    strategy: str, count: int, network: WorkerNetwork
) -> contextlib.AbstractContextManager[Environments]:
    if strategy == "horovod":
        return _horovod_ranks(count, network)
    is_cluster = strategy == "multi_worker_mirrored"
    return contextlib.nullcontext(_tf_configs(count) if is_cluster else [{}])


def _tf_configs(count: int) -> Environments:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]}
    return [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in range(count)
    ]


@contextlib.contextmanager
def _horovod_ranks(count: int, network: WorkerNetwork) -> Iterator[Environments]:
    """Does what `horovodrun --gloo` does, but serves the workers alone."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    class Server(RendezvousHTTPServer):
        def server_bind(self) -> None:
            self.socket.close()
            self.socket: socket.socket = network.listen()

        def verify_request(self, connection: socket.socket, _: object) -> bool:
            return network.admits(connection)

    slots = hosts.get_host_assignments(hosts.parse_hosts(f"localhost:{count}"), count)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with Server(("127.0.0.1", 0), RendezvousHandler, verbose=False) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        _, port = server.socket.getsockname()
        shared = gloo_run.create_run_env_vars("127.0.0.1", [loopback], str(port))
        try:
            yield [shared | gloo_run.create_slot_env_vars(slot) for slot in slots]
        finally:
            server.shutdown()
