"""Feeds mutated inputs to the parsers, which must give a result or a `UserError` for each.

python -m tests.fuzz --inputs 100000                               All parsers.
python -m tests.fuzz --parser coco --first 4711 --inputs 1         One input again.
"""

import argparse
import faulthandler
import gc
import os
import sys
import time
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from tests.fuzz import harness
from tests.fuzz.parsers import PARSERS


def main():
    flags = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__.splitlines()[0])
    flags.add_argument("--inputs", type=int, default=100_000, help="For each parser.")
    flags.add_argument("--first", type=int, default=0, help="The number of the first input.")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--parser", choices=PARSERS, action="append", help="By default, all.")
    given = flags.parse_args()

    faulthandler.enable()  # A crash leaves its input behind, in a folder named fuzz-*.
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # As the command line does.
    numbers = range(given.first, given.first + given.inputs)
    has_faults = False
    for name in given.parser or PARSERS:
        started = time.monotonic()
        report = harness.run(name, PARSERS[name](), numbers, given.seed)
        show(name, report, time.monotonic() - started)
        has_faults |= bool(report.faults)
    return int(has_faults)


def show(name, report, seconds):
    slowest_seconds, slowest_number = report.slowest
    print(
        f"{name}: {report.results:,} results, {report.user_errors:,} UserErrors, "
        f"{len(report.faults):,} faults in {seconds:.0f} s ({report.seconds:.0f} s of CPU). "
        f"The slowest, input {slowest_number}, took {slowest_seconds:.2f} s."
    )
    for fault in {fault.error: fault for fault in report.faults}.values():
        print(f"Input {fault.number}: {fault.error}\n{fault.details}\n")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
