import ctypes
import os
import subprocess
import types

import pytest

from official.distribute import cards, pinning
from tests.support import ROOT


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["dev/nvidia3"], True),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], True),
        (["dev/dxg", "usr/lib/x86_64-linux-gnu/libcuda.so.1"], True),
        (["dev/dxg", "usr/lib/wsl/lib/libd3d12.so"], False),
        (["dev/nvidiactl", "usr/lib/x86_64-linux-gnu/libcuda.so.1"], False),
    ],
)
def test_a_card_is_found_on_linux_and_under_wsl(tmp_path, files, expected):
    write(tmp_path, dict.fromkeys(files, ""))
    assert cards.has_nvidia_card(tmp_path) is expected


def install_driver(monkeypatch, addresses, status=0):
    """NVIDIA's driver, as far as it is asked, on a machine with no other library."""

    def put(reference, value):
        reference._obj.value = value

    def bus_id(text, length, device):
        text.value = addresses[device.value].encode()

    driver = types.SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGetCount=lambda count: put(count, len(addresses)),
        cuDeviceGet=put,
        cuDeviceGetPCIBusId=bus_id,
    )

    def load(name):
        if name != "libcuda.so.1":
            raise OSError(name)
        return driver

    monkeypatch.setattr(ctypes, "CDLL", load)


def test_a_card_has_one_identity_whatever_its_number(monkeypatch):
    install_driver(monkeypatch, ["0000:1A:00.0", "0000:3B:00.0"])
    first, second = cards.identity(0), cards.identity(1)
    install_driver(monkeypatch, ["0000:3B:00.0"])  # As Slurm shows it to another task.
    assert first != cards.identity(0) == second
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert cards.identity(0) != second


def test_without_the_driver_the_visible_devices_tell_cards_apart(monkeypatch):
    install_driver(monkeypatch, ["0000:1A:00.0"], status=100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    first, second = cards.identity(0), cards.identity(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert first != cards.identity(0) == second


def test_nccl_is_looked_for_where_pip_puts_it(monkeypatch, tmp_path):
    install_driver(monkeypatch, ["0000:1A:00.0"])
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        before = cards.lacks_nccl()
        write(tmp_path, {"nvidia/nccl/lib/libnccl.so.2": ""})
        assert (before, cards.lacks_nccl()) == (True, False)


@pytest.fixture
def sysfs(tmp_path):
    """Two sockets of two cores, each with the threads n and n + 4. Cards a and b are on each."""
    sockets = ["0-1,4-5", "2-3,6-7"]
    for cpu in range(8):
        topology = {
            "core_siblings_list": sockets[cpu % 4 // 2],
            "thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}\n",
        }
        write(tmp_path / f"devices/system/cpu/cpu{cpu}/topology", topology)
    for card, cpus in zip("ab", sockets, strict=True):
        write(tmp_path, {f"bus/pci/devices/{card}/local_cpulist": cpus})
    return tmp_path


@pytest.mark.parametrize(
    ("workers", "bus_ids", "expected"),
    [
        (2, "", [[0, 4, 1, 5], [2, 6, 3, 7]]),
        (4, "", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (2, "ba", [[2, 6, 3, 7], [0, 4, 1, 5]]),
        (4, "bbba", [[2, 6], [3, 7], [1, 5], [0, 4]]),
        (2, "xa", [[2, 6, 3, 7], [0, 4, 1, 5]]),
        (3, "", []),
    ],
)
def test_workers_get_whole_cores_near_their_cards(sysfs, workers, bus_ids, expected):
    assert pinning.divide(range(8), workers, list(bus_ids), sysfs) == expected


def test_cpus_are_divided_by_number_where_the_topology_is_hidden(tmp_path):
    assert pinning.divide({9, 8, 3, 2}, 2, sysfs=tmp_path) == [[2, 3], [8, 9]]


@pytest.mark.parametrize(("num_gpus", "near"), [(None, "ab"), (2, "ac"), (-1, "ad"), (0, "")])
def test_each_worker_is_placed_by_its_first_card(monkeypatch, num_gpus, near):
    monkeypatch.setattr(cards, "bus_ids", lambda: list("abcdef"))
    monkeypatch.setattr(pinning, "divide", lambda cpus, workers, bus_ids: bus_ids)
    assert pinning.plan(2, num_gpus) == list(near)


@pytest.mark.parametrize(("gpus", "replicas"), [(0, 2), (1, 1), (2, 2), (8, 2)])
def test_make_mnist_asks_for_no_more_gpus_than_there_are(tmp_path, gpus, replicas):
    write(tmp_path, {"bin/python": f"#!/bin/sh\necho {gpus}\n", ".installed": ""})
    (tmp_path / "bin/python").chmod(0o755)
    command = ["make", "--dry-run", "mnist", f"VENV={tmp_path}", f"GPU={'gpu' if gpus else ''}"]
    env = {"PATH": os.environ["PATH"]}  # Without the flags of a `make` that runs the tests.
    output = subprocess.check_output(command, cwd=ROOT, env=env, text=True, timeout=60)
    assert f"-m official.mnist --num_gpus {replicas}" in output
