"""Puts deterministic runs through faults and changes of layout: `python -m benchmarks.faults`.

Each must end with the hash of its undisturbed run, and never hang, lose a checkpoint or leave a
process. The seed chooses the layouts, victims and delays.
"""

import argparse
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from . import disk
from .jobs import RECIPES, Run, require, wait_until

PEER_TIMEOUT = 15
CLUSTERS = [
    f"--distribution_strategy {strategy} --num_workers {count}"
    for strategy in ("multi_worker_mirrored", "horovod")
    for count in (2, 2, 3)
]
ONE_PROCESS = ["--num_gpus 1", "--num_gpus 2"]
FAULTS = ("kill in a save", "full disk", "SIGTERM", "kill in a save", "SIGSTOP", "SIGKILL")


def disturb(run: Run, fault: str, chance: random.Random) -> str:
    """Starts the run, hits it once it has saved, and checks how it ends."""
    # Only a peer can notice that a worker is frozen.
    layout = chance.choice(CLUSTERS if fault == "SIGSTOP" else CLUSTERS + 3 * ONE_PROCESS)
    before = run.newest_step()
    flags = f"{layout} --checkpoint_every_steps 2 --peer_timeout {PEER_TIMEOUT}"
    with run.started(flags) as job:
        wait_until(lambda: run.newest_step() > before or job.poll(), 600, "no progress")
        require(job.poll() is None, f"it ended by itself: {job.poll() and job.stderr.read()}")
        workers = sorted(job.children(), key=lambda process: process.pid)
        time.sleep(chance.uniform(0, 0.5))
        finished = run.newest_step()
        hit = time.monotonic()
        if fault == "full disk":
            status, words = fill_disk(run, job)
        elif fault == "kill in a save":
            status, words = kill_in_a_save(run, job, workers)
        else:
            victim = chance.randrange(len(workers) or 1)
            status, words = send(signal.Signals[fault], job, workers, victim)
        wait_until(lambda: job.poll() is not None, PEER_TIMEOUT + 30, "it hangs")
        seconds = time.monotonic() - hit
        wait_until(lambda: not any(map(is_alive, workers)), 5, "a process is left")
        message = job.stderr.read()
    require(job.returncode == status and words in message, f"status {job.returncode}: {message}")
    require("Traceback" not in message, message)
    run.check_checkpoints()
    require(run.newest_step() >= finished, "a checkpoint is lost")
    return f"{fault}, {layout}: ended in {seconds:.1f} s"


def fill_disk(run: Run, job: psutil.Popen) -> tuple[int, str]:
    """Like the next two, it returns the status and the words that the job must end with."""
    with tempfile.TemporaryFile(dir=run.folder.parent) as filler:

        def has_ended() -> bool:
            disk.fill(run.folder.parent, filler)  # Pruning may have made room.
            return job.poll() is not None

        wait_until(has_ended, PEER_TIMEOUT + 30, "it hangs")
    return 2, "No space left on device"


def kill_in_a_save(run: Run, job: psutil.Popen, workers: list[psutil.Process]) -> tuple[int, str]:
    """Kills the process that writes. It is frozen first, to be sure that it is in the middle."""
    writer = job if run.name == "fit" or not workers else workers[0]
    while True:
        wait_until(run.saves_under_way, 60, "no save")
        writer.suspend()
        wait_until(lambda: writer.status() == psutil.STATUS_STOPPED, 5, "it does not freeze")
        if run.saves_under_way():
            return send(signal.SIGKILL, job, [] if writer is job else workers, 0)
        writer.resume()


def send(
    number: signal.Signals, job: psutil.Popen, workers: list[psutil.Process], victim: int
) -> tuple[int, str]:
    (workers[victim] if workers else job).send_signal(number)
    if number == signal.SIGTERM:
        return 75, "saved at step"
    return (1, f"Worker {victim} ") if workers else (-number, "")


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def put_through(name: str, faults: int, folder: Path, chance: random.Random) -> None:
    disturbed, calm = Run(name, folder / "disturbed"), Run(name, folder / "calm")
    for count in range(faults):
        report = disturb(disturbed, FAULTS[count % len(FAULTS)], chance)
        print(f"{name} {count + 1:>2}. {report}", flush=True)
    step = disturbed.newest_step() + 5
    hashes = disturbed.hash_at(step), calm.hash_at(step)
    require(hashes[0] == hashes[1], f"the hashes of {name} differ: {hashes}")
    print(f"After {faults} faults and {step} steps, both runs have {hashes[0][:16]}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--faults", type=int, default=12, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    disk.restart_with_own_mounts()
    for name in arguments.models:
        with disk.mounted() as folder:
            put_through(name, arguments.faults, folder, random.Random(f"{arguments.seed} {name}"))


if __name__ == "__main__":
    main()
