"""What small runs cost: the verifier on a tiny U-Net, and a ResNet on small images."""

import argparse
import contextlib
import resource
import statistics
import subprocess
import sys

from benchmarks.speed.cases import OURS, Case
from benchmarks.speed.trial import Trial

_TINY_UNET = "official.unet --depth 2 --base_filters 4 --crop_size 32"  # About 7,500 weights.
_RESNET_18 = "--resnet_size 18 --bn_group_size 8"


def verifier_seconds(pairs: str, strategies: str) -> float:
    """The processor time of all its processes."""
    flags = f"--steps 3 --strategies {strategies} {_TINY_UNET}".split()
    command = [sys.executable, "-m", "official.verify", *flags, "--data_dir", pairs]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speeds_at_64_over_96(rounds: int) -> list[float]:
    with contextlib.ExitStack() as stack:
        trials = []
        for side in (64, 96):
            case = Case(
                "resnet50", OURS, "one_device", 1, flags=f"{_RESNET_18} --image_size {side}"
            )
            trials.append(stack.enter_context(Trial(case)))
            trials[-1].warm_up()
        turns = [[t.turn(0.5)["examples_per_second"] for t in trials] for _ in range(rounds)]
    return [small / large for small, large in turns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="A small folder of images with masks.")
    parser.add_argument("--strategies", default="one_device,mirrored")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    low, median, high = statistics.quantiles(speeds_at_64_over_96(arguments.rounds))
    print(f"At 64 pixels it is {median:.2f} ({low:.2f} to {high:.2f}) times as fast as at 96")
    seconds = verifier_seconds(arguments.pairs, arguments.strategies)
    print(f"The verifier takes {seconds:.0f} s of processor time")


if __name__ == "__main__":
    main()
