"""Two hosts, as network namespaces of their own, with IPv6 alone or a link that is cut."""

import contextlib
import errno
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from official.distribute.cluster import split_address
from tests.distribute.support import TOY, final_hash, reading
from tests.support import processes
from tests.support.processes import PYTHON, Process

pytestmark = pytest.mark.quiet

ADDRESSES = ("10.99.0.1", "10.99.0.2")
PEER_TIMEOUT = 8
RENDEZVOUS = """
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
server = RendezvousHTTPServer(("10.99.0.1", 7000), RendezvousHandler, False)
print("Listening", flush=True)
server.serve_forever()
"""
KNOCK = """
import socket, sys
sys.exit(socket.socket().connect_ex(("10.99.0.1", int(sys.argv[1]))))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, timeout=30)


@pytest.fixture
def hosts():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"samestep{os.getpid()}{letter}" for letter in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def started(hosts, strategy, more):
    # Gloo also listens at the address of the host's name, whatever interface it is given.
    Path("named").write_text('hostname "$1"; shift; exec "$@"')
    with contextlib.ExitStack() as stack:
        if strategy == "horovod":  # What horovodrun would do over ssh.
            Path("rendezvous.py").write_text(RENDEZVOUS)
            server = Process("ip netns exec", hosts[0], PYTHON, "rendezvous.py")
            stack.enter_context(server).wait_for("Listening")
        workers = []
        for index, host in enumerate(hosts):
            flags = f"--task_index {index} --worker_hosts " + ",".join(
                f"{a}:7001" for a in ADDRESSES
            )
            ranks = {
                "RANK": index,
                "SIZE": 2,
                "LOCAL_RANK": 0,
                "LOCAL_SIZE": 1,
                "CROSS_RANK": index,
                "CROSS_SIZE": 2,
            }
            ranks |= {"HOSTNAME": ADDRESSES[index], "CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo"}
            ranks |= {
                "GLOO_IFACE": "wire",
                "GLOO_RENDEZVOUS_ADDR": ADDRESSES[0],
                "GLOO_RENDEZVOUS_PORT": 7000,
            }
            env = (
                {f"HOROVOD_{k}": str(v) for k, v in ranks.items()} if strategy == "horovod" else {}
            )
            named = ("unshare --uts sh", Path("named").absolute(), ADDRESSES[index])
            command = (
                "ip netns exec",
                host,
                *named,
                *TOY,
                more,
            )
            workers.append(
                stack.enter_context(
                    Process(*command, "" if env else flags, env=env, cwd=str(index))
                )
            )
        yield workers


@pytest.mark.parametrize("strategy", ["multi_worker_mirrored", "horovod"])
def test_a_cut_link_ends_both_workers_and_the_job_resumes(hosts, strategy, undisturbed):
    if strategy == "horovod":
        processes.require_horovod()
    for folder in "01":
        Path(folder).mkdir()
    Path("1/hold-train").touch()
    with started(
        hosts, strategy, f"--checkpoint_every_steps 1 --peer_timeout {PEER_TIMEOUT}"
    ) as workers:
        workers[0].wait_for("step 3 ")
        reading("train", 1, Path("1"))
        ip(f"-n {hosts[1]} link set wire down")
        assert [worker.finish(PEER_TIMEOUT + 15).status for worker in workers] == [1, 1]
    assert ("Error: Worker 1" in workers[0].output, "Error: Worker 0" in workers[1].output) == (
        True,
        True,
    )
    ip(f"-n {hosts[1]} link set wire up")
    Path("1/hold-train").unlink()
    with started(hosts, strategy, "--checkpoint_every_steps 99 --log_every_steps 99") as workers:
        for worker in reversed(workers):
            assert worker.finish(90).status == 0, [each.output for each in workers]
    assert "Resuming at step" in workers[0].output
    assert final_hash(Path("0")) == undisturbed


def test_local_workers_cannot_be_reached_from_another_host(hosts, undisturbed):
    """Not even without protection. Python's own server, which listens everywhere, can be."""
    here, there = (("ip netns exec", host) for host in hosts)
    Path("knock.py").write_text(KNOCK)
    Path("hold-train").touch()
    with (
        Process(*here, PYTHON, "-m http.server 7000"),
        Process(*here, *TOY, "--num_workers 2 --port_protection off") as job,
    ):
        job.wait_for("step 1 ")
        addresses = json.loads(job.family()[-1].environ()["TF_CONFIG"])["cluster"]["worker"]
        ports = [7000, *(split_address(address)[1] for address in addresses)]
        answers = [processes.finish(*there, PYTHON, "knock.py", port).status for port in ports]
        assert answers == [0, errno.ECONNREFUSED, errno.ECONNREFUSED]
        Path("hold-train").unlink()
        assert job.finish().status == 0, job.output
    assert "Warning" not in job.output
    assert final_hash() == undisturbed


@pytest.mark.slow
def test_hosts_whose_names_have_only_ipv6_addresses(hosts, undisturbed):
    Path("hosts").write_text("::1 localhost\nfd00:99::1 first\nfd00:99::2 second\n")
    Path("resolving").write_text('mount --bind "$1" /etc/hosts && shift && exec "$@"')
    resolving = ("unshare --mount sh", Path("resolving").absolute(), Path("hosts").absolute())
    with contextlib.ExitStack() as stack:
        workers = []
        for index, host in enumerate(hosts):
            ip(f"-n {host} address flush dev wire")
            ip(f"-n {host} address add fd00:99::{index + 1}/64 dev wire nodad")
            Path(str(index)).mkdir()
            flags = f"--worker_hosts first:7001,second:7001 --task_index {index}"
            worker = Process("ip netns exec", host, *resolving, *TOY, flags, cwd=str(index))
            workers.append(stack.enter_context(worker))
        assert [worker.finish().status for worker in workers] == [0, 0], workers[0].output
    assert final_hash(Path("0")) == undisturbed
    layout = r"Layout: multi_worker_mirrored, 2 x 1 CPU \(workers x replicas\); batch 6 in "
    layout += r"micro-batches of 1; on \w.*; all-reduce: ring over gRPC\n"
    assert re.search(layout, workers[0].output)
