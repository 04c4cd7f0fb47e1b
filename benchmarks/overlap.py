"""How much of the time that gradients need on a slow link is hidden behind the backward pass.

Two workers run in a network namespace of their own, whose loopback is slowed by `tc`. It needs
iproute2, and a kernel that lets this user make namespaces.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator

import psutil

from benchmarks.speed.cases import OURS, WORKLOADS, Case
from benchmarks.speed.trial import Trial

_BACKWARD_SHARE = 2 / 3  # Of a step: it has two products for each one of the forward pass.
_TRAINERS = (OURS, "pytorch")
_INSIDE = "--inside_namespace"


@contextlib.contextmanager
def slowed_link(bytes_a_second: float) -> Iterator[None]:
    """Both directions share that rate."""
    rate = f"rate {round(bytes_a_second)}bps burst 256kb latency 1s"
    subprocess.run(f"tc qdisc add dev lo root tbf {rate}".split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def bytes_sent() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def measure(case: Case, rounds: int, seconds: float) -> str:
    with Trial(case) as trial:
        trial.warm_up()
        steps_before, bytes_before = trial.turn(0)["steps"], bytes_sent()
        first = trial.turn(2 * seconds)
        bytes_a_step = (bytes_sent() - bytes_before) / (first["steps"] - steps_before)
        sending = _BACKWARD_SHARE * first["step_seconds"]
        hidden = []
        for _ in range(rounds):
            fast = trial.turn(seconds)["step_seconds"]
            with slowed_link(bytes_a_step / sending):
                slow = trial.turn(seconds)["step_seconds"]
            hidden.append(1 - (slow - fast) / sending)
    low, median, high = statistics.quantiles(hidden)
    return (
        f"{case}: a step takes {first['step_seconds']:.2f} s. Its {bytes_a_step / 1e6:.0f} MB "
        f"take {sending:.2f} s, of which {median:.0%} ({low:.0%} to {high:.0%}) are hidden."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, default="resnet50")
    parser.add_argument("--trainers", nargs="+", choices=_TRAINERS, default=_TRAINERS)
    parser.add_argument("--flags", default="", help="More flags of ours.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="The least length of a turn.")
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside_namespace:
        command = [sys.executable, *sys.orig_argv[1:], _INSIDE]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *command])

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    layout = "multi_worker_mirrored", 2
    ours = Case(arguments.model, OURS, *layout, flags=f"--all_reduce_alg ring {arguments.flags}")
    cases = {OURS: ours, "pytorch": Case(arguments.model, "pytorch", *layout, variant="pinned")}
    for trainer in arguments.trainers:
        print(measure(cases[trainer], arguments.rounds, arguments.seconds), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no trainer stays frozen.
    main()
