"""Signals, deaths and delays, with real processes."""

import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import socket
import struct
import termios
from pathlib import Path

import pytest

from official import files
from official.run.checkpoints import Checkpoints
from tests.distribute.support import TOY, final_hash, reading
from tests.support import processes, records
from tests.support.processes import PYTHON, Process

pytestmark = pytest.mark.quiet


@contextlib.contextmanager
def two_hosts(*flags):
    """A chief task and a worker, each in a folder of its own, with a proxy that goes nowhere."""
    chief, worker, proxy = processes.free_addresses(3)
    with contextlib.ExitStack() as stack:
        started = []
        for job in ("chief", "worker"):
            Path(job).mkdir(exist_ok=True)
            config = {
                "cluster": {"chief": [chief], "worker": [worker]},
                "task": {"type": job, "index": 0},
            }
            env = {"TF_CONFIG": json.dumps(config), "http_proxy": f"http://{proxy}", "no_proxy": ""}
            started.append(stack.enter_context(Process(*TOY, *flags, env=env, cwd=job)))
        yield started


def test_sigterm_in_training_and_evaluation_then_slow_peers(undisturbed):
    chief, worker = Path("chief"), Path("worker")
    for use in ("train", "eval"):
        with two_hosts() as hosts:
            for folder in (chief, worker):
                (folder / f"hold-{use}").touch()
            os.kill(reading(use, 1, worker), signal.SIGTERM)
            assert [host.finish(60).status for host in hosts] == [75, 75], hosts[0].output
        [step] = {int(re.search(r"saved at step (\d+)", host.output)[1]) for host in hosts}
        assert Checkpoints(chief / "run").steps()[-1] == step
        assert (step == 34) == (use == "eval")
        assert records(chief / "run", "eval") == []
        for folder in (chief, worker):
            (folder / f"hold-{use}").unlink()
    # Worker 1 evaluates for seconds longer than the chief, and the chief's last save is late.
    (worker / "slow-eval").touch()
    (chief / "late-save").touch()
    with two_hosts("--peer_timeout 4 --epochs_between_evals 4") as hosts:
        assert [host.finish(120).status for host in hosts] == [0, 0], hosts[0].output
    assert final_hash(chief) == undisturbed
    assert [record["step"] for record in records(chief / "run", "train")] == list(range(1, 137))
    assert not (worker / "run").exists()


def test_a_peer_that_never_starts_is_named():
    addresses = processes.free_addresses(2)
    done = processes.finish(
        *TOY, "--peer_timeout 2 --task_index 0 --worker_hosts", ",".join(addresses), timeout=90
    )
    assert done.status == 2
    assert done.output.startswith(f"Error: Worker 1 ({addresses[1]}) did not join within 2 s.")


def test_the_launcher_restarts_after_a_death_a_freeze_and_a_stall(undisturbed):
    processes.require_horovod()
    Path("hold-train").touch()
    flags = (
        "-ds horovod --num_workers 2 --peer_timeout 6 --max_restarts 3 --checkpoint_every_steps 1"
    )
    with Process(*TOY, flags) as job:
        job.wait_for("step 2 ")
        listening = [
            c.laddr.ip for p in job.family() for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert (
            {"127.0.0.1"}
            <= set(listening)
            <= {"127.0.0.1", socket.gethostbyname(socket.gethostname())}
        )
        os.kill(reading("train", 0), signal.SIGKILL)
        job.wait_for("Restart 1 of 3")
        os.kill(reading("train", 1), signal.SIGSTOP)
        job.wait_for("Restart 2 of 3")
        assert processes.until(lambda: "\nstep " in job.output.partition("Restart 2")[2], 120)
        Path("stuck").touch()
        Path("hold-train").unlink()
        job.wait_for("Restart 3 of 3")
        Path("stuck").unlink()
        assert job.finish().status == 0, job.output
    for fault in ("0 .* has died", "1 .* has been silent for 6 s", "1 .* is stuck"):
        assert re.search(f"Worker {fault}", job.output), job.output
    assert final_hash() == undisturbed


def test_ctrl_c_saves_and_prints_how_to_go_on_under_one_progress_bar():
    Path("hold-train").touch()
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with Process(*TOY[:-1], "--num_workers 2 --log_every_steps 100", stderr=terminal) as job:
        os.close(terminal)
        shown = ""
        while "loss" not in shown:
            shown += os.read(screen, 1 << 16).decode(errors="replace")
        os.killpg(job.popen.pid, signal.SIGINT)
        assert job.finish(60).status == 75
    with contextlib.suppress(OSError):
        while True:
            shown += os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen)
    [run] = Path("runs").iterdir()
    [record] = records(run, "train")
    assert f"loss {record['loss']:.4f}" in shown  # The bar's last figure is the global one.
    assert shown.count("| 0/800 ") <= 1
    assert shown.count(f"--model_dir {run}") == 1
    assert Checkpoints(run).steps() == [record["step"]]


def test_a_closed_terminal_saves_and_so_does_the_clock_with_no_stream_open(undisturbed):
    Path("hold-train").touch()
    Path("mute").write_text('exec "$@" <&- >&- 2>&-')
    checkpoints = Checkpoints(Path("run"))
    with Process("sh mute", *TOY, "--num_workers 2 --checkpoint_every_seconds 1") as job:
        assert processes.until(lambda: len(checkpoints.steps()) == 2, 180)
        job.popen.send_signal(signal.SIGHUP)
        assert job.finish(60).status == 75
    assert checkpoints.steps()[-1] == records("run", "train")[-1]["step"]
    Path("hold-train").unlink()
    assert processes.finish(*TOY).status == 0
    assert final_hash() == undisturbed


def test_workers_end_with_a_launcher_that_is_killed():
    with Process(*TOY, "--num_workers 2") as job:
        assert processes.until(lambda: len(job.family()) == 3, 60)
        job.popen.kill()
        assert processes.until(lambda: not job.family(), 20)


def test_an_elastic_run_loses_its_chief_and_gains_a_worker(undisturbed):
    processes.require_horovod()
    Path("hold-train").touch()
    hosts, discover = Path("hosts"), Path("discover").absolute()
    hosts.write_text("127.0.0.1:1\nlocalhost:2\n")
    # The host that is found first gets the chief.
    discover.write_text(
        "#!/bin/sh\nif [ -e seen ]; then cat hosts; else touch seen; head -n 1 hosts; fi\n"
    )
    discover.chmod(0o755)
    horovodrun = (
        PYTHON,
        "-m horovod.runner.launch -np 3 --min-np 2 --max-np 3 --host-discovery-script",
    )
    with Process(*horovodrun, discover, *TOY, "--peer_timeout 20") as job:
        job.wait_for("step 2 ")
        # A death costs Horovod the whole host, so the worker that is alone on one is killed.
        # The discovery's processes come and go, so only those of that host are asked anything.
        on_host = [
            p for p in job.family() if p.info["environ"].get("HOROVOD_HOSTNAME") == "127.0.0.1"
        ]
        [alone] = [p for p in on_host if p.cmdline()[:1] == [str(PYTHON)]]
        assert alone.environ()["HOROVOD_RANK"] == "0"
        alone.kill()
        job.wait_for("horovod, 2 x 1")
        files.write_bytes(hosts, b"localhost:3\n")  # Horovod must not find it empty meanwhile.
        assert processes.until(lambda: job.output.count("horovod, 3 x 1") == 2, 120), job.output
        Path("hold-train").unlink()
        job.finish()
    assert (job.status, final_hash()) == (0, undisturbed), job.output
    assert [record["step"] for record in records("run", "eval")] == [34, 68, 102, 136]
