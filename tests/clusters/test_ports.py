"""Local workers' ports are closed to other users, and the workers can still reach out."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from official.command import cli
from official.distribute import launcher
from official.distribute.cluster import split_address
from official.distribute.layout import Layout
from official.errors import UserError
from official.mnist.settings import MnistSettings
from official.settings.flags import parse
from tests.distribute.support import TOY, final_hash
from tests.support import ROOT, processes, require
from tests.support.processes import PYTHON, Process

AS_IN_DOCKER = (PYTHON, ROOT / "tests/support/as_in_docker.py")
# It may make a network namespace only inside a user namespace, as an ordinary user may.
WITHOUT_THE_RIGHT = ("setpriv --bounding-set=-sys_admin,-net_admin --inh-caps=-all",)
FIT = """
import keras, numpy as np
from official import api
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
api.fit(model, np.ones([8, 2]), np.ones(8), num_workers=2, verbose=0)
"""


@pytest.fixture(autouse=True)
def as_root_on_linux():
    require(sys.platform == "linux" and os.geteuid() == 0, "only root can act as another user")


@pytest.fixture
def machine():
    """The start of a command that runs in a network of the test's own."""
    require(shutil.which("ip"), "a network for the test needs iproute2")
    name = f"samestep{os.getpid()}ports"
    subprocess.run(["ip", "netns", "add", name], check=True, timeout=30)
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True, timeout=30)
        yield "ip netns exec", name
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True, timeout=30)


def run_beside_a_stranger(machine, *command):
    """Returns the workers' protection, the ports that were tried, and those that answered."""
    with Process(*machine, PYTHON, ROOT / "tests/clusters/stranger.py") as stranger:
        stranger.wait_for("Ready")
        with Process(*machine, *command) as job:
            found = []

            def find_a_worker():
                environments = (process.info["environ"] for process in job.family())
                found.extend(each for each in environments if "SAMESTEP_LAUNCHER" in each)
                return found

            assert processes.until(find_a_worker, 120), job.output
            worker = found[0]
            cluster = json.loads(worker.get("TF_CONFIG", "{}")).get("cluster", {})
            ports = [split_address(address)[1] for address in cluster.get("worker", ())]
            ports = ports or [worker["HOROVOD_GLOO_RENDEZVOUS_PORT"]]
            Path("ports").write_text(" ".join(map(str, ports)))
            assert job.finish(120).status == 0, job.output
        Path("end").touch()
        report = json.loads(stranger.finish().output.splitlines()[-1])
    return worker.get("SAMESTEP_PORT_PROTECTION"), report["tried"], report["answered"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["multi_worker_mirrored", "horovod"])
@pytest.mark.parametrize(
    ("user", "expected"), [(WITHOUT_THE_RIGHT, "namespace"), (AS_IN_DOCKER, "gate")]
)
def test_no_port_answers_another_user(machine, undisturbed, strategy, user, expected):
    if strategy == "horovod":
        processes.require_horovod()
    flags = f"--num_workers 2 -ds {strategy}"
    flags += " --port_protection namespace" * (expected == "namespace")
    way, tried, answered = run_beside_a_stranger(machine, *user, *TOY, flags)
    assert (way, answered, final_hash()) == (expected, [], undisturbed)
    assert len(tried) >= (3 if way == "gate" else 1)


@pytest.mark.slow
@pytest.mark.parametrize(("user", "expected"), [((), "namespace"), (AS_IN_DOCKER, "gate")])
def test_nor_does_one_of_a_fit(machine, user, expected):
    Path("fit.py").write_text(FIT)
    way, tried, answered = run_beside_a_stranger(machine, *user, PYTHON, "fit.py")
    assert (way, answered) == (expected, [])
    assert len(tried) >= 2


@pytest.mark.slow
def test_without_protection_both_of_tensorflows_ports_answer(machine):
    way, _, answered = run_beside_a_stranger(machine, *TOY, "--num_workers 2 --port_protection off")
    assert (way, len(answered)) == (None, 2)


@pytest.mark.parametrize(
    ("module", "flags", "proxy", "first"),
    [
        ("official.mnist", "", "http://127.0.0.1:1", "namespace"),
        ("official.mnist", "", "socks5://127.0.0.1:1", "gate"),
        ("official.mnist", "--tracker mlflow", "", "gate"),
        ("my.model", "", "", "gate"),
    ],
)
def test_the_gate_comes_first_where_a_namespace_might_cut_something_off(
    module, flags, proxy, first, no_proxies, monkeypatch
):
    monkeypatch.setenv("all_proxy", proxy)
    launched = []
    monkeypatch.setattr(launcher, "launch", lambda *arguments: launched.append(arguments[-1]))
    given = parse(MnistSettings, f"--num_workers 2 {flags}".split())
    cli.run(MnistSettings, None, given, ["python", "-m", module])
    assert [ways[0] for ways in launched] == [first]


def launch(way, program, **env):
    layout = Layout("multi_worker_mirrored", 0, workers_to_start=1)
    program = f"import signal; signal.alarm(60)\n{program}"
    launcher.launch([sys.executable, "-c", program], layout, 60, env=env, protections=[way])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("way", ["namespace", "gate"])
def test_a_workers_own_sockets_behave_as_ever(way, host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("there is no IPv6")
    program = f"""
import os, socket, threading, time
family = socket.AF_INET6 if ":" in {host!r} else socket.AF_INET
server = socket.create_server(({host!r}, 0), family=family)
address = server.getsockname()[:2]

# As NCCL does: send, and close before the other side has accepted.
with socket.create_connection(address) as client:
    client.sendall(b"early")
    sender = client.getsockname()
time.sleep(0.3)
connection, peer = server.accept()
assert (connection.makefile("rb").read(), peer) == (b"early", sender)
assert os.get_blocking(connection.fileno()) and not connection.get_inheritable()

threading.Timer(0.2, socket.create_connection, [address]).start()
assert server.accept()[0].recv(1) == b""  # It waits, and then sees the close.
server.setblocking(False)
try:
    server.accept()
    raise AssertionError
except BlockingIOError:
    server.close()
socket.create_server(address, family=family).close()  # The port is free again at once.

local = socket.create_server("socket", family=socket.AF_UNIX)
socket.socket(socket.AF_UNIX).connect("socket")
local.accept()
open("done", "w").close()
"""
    launch(way, program)
    assert Path("done").exists()


def test_a_stranger_at_the_gate_does_not_even_wake_a_worker():
    program = """
import os, select, socket, time
server = socket.create_server(("127.0.0.1", 0))
os.symlink(str(server.getsockname()[1]), "port")
while not os.path.exists("knocked"):
    time.sleep(0.01)
assert not select.select([server], [], [], 0.1)[0]
"""
    with ThreadPoolExecutor(1) as thread:
        launched = thread.submit(launch, "gate", program)
        assert processes.until(Path("port").is_symlink, 60)
        with socket.create_connection(("127.0.0.1", int(os.readlink("port"))), 60) as stranger:
            assert stranger.recv(1) == b""
        Path("knocked").touch()
        launched.result()


@contextlib.contextmanager
def web_server():
    """It answers with what it was asked, and opens no tunnel. Yields its address."""

    class Echo(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            asked = [self.server.server_port, self.path, self.headers["Proxy-Authorization"]]
            answer = json.dumps([*asked, len(body)]).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(answer))
            if self.close_connection:
                self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


ASK = """
import json, sys, requests
with requests.Session() as session:
    answers = [session.post(url, bytes({size})) for url in {urls}]
json.dump([a.json() if a.ok else a.status_code for a in answers], open("answers", "w"))
"""


def ask(way, urls, size=3_000_000):
    launch(way, ASK.format(urls=urls, size=size))
    return json.loads(Path("answers").read_text())


@pytest.mark.parametrize("way", ["namespace", "gate"])
def test_workers_reach_servers_outside(way, no_proxies):
    with web_server() as first, web_server() as second:
        answers = ask(way, [f"http://localhost:{first}/a?b=c", f"http://127.0.0.1:{second}"])
    assert answers == [[first, "/a?b=c", None, 3_000_000], [second, "/", None, 3_000_000]]


def test_a_namespace_has_tunnels_as_https_needs_them(no_proxies):
    with web_server() as port:
        program = f"""
import http.client, os
connection = http.client.HTTPConnection(os.environ["https_proxy"].removeprefix("http://"))
connection.set_tunnel("127.0.0.1", {port})
connection.request("POST", "/inside", b"abc")
open("answer", "wb").write(connection.getresponse().read())
"""
        launch("namespace", program)
    assert json.loads(Path("answer").read_text()) == [port, "/inside", None, 3]


def test_the_users_own_proxy_and_its_exceptions_hold(no_proxies, monkeypatch):
    [nobody] = processes.free_addresses(1)
    with web_server() as proxy, web_server() as direct:
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@127.0.0.1:{proxy}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        urls = ["http://localhost:1/far", f"http://127.0.0.1:{direct}/near", f"http://{nobody}"]
        answers = ask("namespace", urls, size=3)
    assert answers == [
        [proxy, "http://localhost:1/far", "Basic bWU6cEBzcw==", 3],
        [direct, "/near", None, 3],
        502,
    ]


def test_where_neither_way_works_no_worker_starts(monkeypatch):
    Path("launch.py").write_text(
        "import os; from official.distribute.ports import protection, seccomp\n"
        "seccomp.__file__ = os.path.abspath('old_kernel.py')\n"
        "protection.network_for_workers(['namespace', 'gate']).__enter__()"
    )
    Path("old_kernel.py").write_text(
        "import os, sys; os.write(int(sys.argv[1]), b'Invalid argument'); sys.exit(1)"
    )
    output = processes.finish(*AS_IN_DOCKER, PYTHON, "launch.py").output
    assert "no namespace (Operation not permitted), and there can be no gate (Invalid" in output

    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(UserError, match=r"only Linux .* --port_protection off"):
        launch("gate", "open('started', 'w')")
    assert not Path("started").exists()
