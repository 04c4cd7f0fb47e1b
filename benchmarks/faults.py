"""Puts a deterministic run through signals and changes of layout: `python -m benchmarks.faults`.

It must end with the hash of the undisturbed run, and never hang, lose a checkpoint or leave a
process. The seed chooses the layouts, victims, signals and delays.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from official import files
from official.outputs.checkpoints import Checkpoints, decode

PEER_TIMEOUT = 10
RECIPE = "-m official.mnist --deterministic -bs 24 --micro_batch_size 8 -te 50"
LAYOUTS = [
    f"-ds {s} --num_workers {n}" for s in ("multi_worker_mirrored", "horovod") for n in (2, 2, 3)
]
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)


def command(folder: Path, flags: str) -> list[str]:
    return [sys.executable, *RECIPE.split(), "--model_dir", str(folder), *flags.split()]


def saved_step(folder: Path) -> int:
    """The newest checkpoint's step. It must be whole: this falls back on no other."""
    checkpoints = Checkpoints(folder)
    steps = checkpoints.steps()
    return int(decode(checkpoints.path(steps[-1]).read_bytes())[1]["step"]) if steps else 0


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"Failed: {fault}")


def wait_until(condition: Callable[[], object], seconds: float, fault: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, fault)
        time.sleep(0.002)


def disturb(folder: Path, layout: str, number: signal.Signals, chance: random.Random) -> str:
    """Starts the run, hits one worker once it has saved, and checks how it ends."""
    checkpoints, before = Checkpoints(folder), saved_step(folder)
    flags = f"{layout} --checkpoint_every_steps 2 --peer_timeout {PEER_TIMEOUT}"
    job = psutil.Popen(
        command(folder, flags), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    workers = []
    try:
        wait_until(lambda: max(checkpoints.steps(), default=0) > before, 120, "no progress")
        workers, in_save = sorted(job.children(), key=lambda p: p.pid), chance.random() < 0.4
        victim = chance.randrange(len(workers))
        time.sleep(chance.uniform(0, 0.5))
        if in_save:
            wait_until(lambda: any(checkpoints.folder.glob(f"{files.PARTIAL}*")), 30, "no save")
        finished = max(checkpoints.steps())
        workers[victim].send_signal(number)
        hit = time.monotonic()
        wait_until(lambda: job.poll() is not None, PEER_TIMEOUT + 15, "it hangs")
        seconds = time.monotonic() - hit
        require(not any(worker.is_running() for worker in workers), "a process is left")
    finally:
        for process in (job, *workers):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    message = job.stderr.read()
    expected = (75, "saved at step") if number == signal.SIGTERM else (1, f"Worker {victim} ")
    require(
        job.returncode == expected[0] and expected[1] in message,
        f"status {job.returncode}: {message}",
    )
    require(saved_step(folder) >= finished, "a checkpoint is lost")
    moment = "in a save" if in_save else "at random"
    return f"{number.name} to worker {victim} {moment}, {layout}: ended in {seconds:.1f} s"


def finish(folder: Path, step: int) -> str:
    subprocess.run(
        command(folder, f"--max_train_steps {step}"), check=True, stdout=subprocess.DEVNULL
    )
    return str(json.loads((folder / "results.json").read_text())["weights_sha256"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as name:
        disturbed, calm = Path(name, "disturbed"), Path(name, "calm")
        for count in range(arguments.faults):
            report = disturb(disturbed, chance.choice(LAYOUTS), SIGNALS[count % 3], chance)
            print(f"{count + 1:>3}. {report}", flush=True)
        step = saved_step(disturbed) + 5
        hashes = finish(disturbed, step), finish(calm, step)
    require(hashes[0] == hashes[1], f"the hashes differ: {hashes}")
    print(f"After {arguments.faults} faults and {step} steps, both runs have {hashes[0][:16]}.")


if __name__ == "__main__":
    main()
