"""Compares runs: their settings, results, speed and curves. Or times a model in each layout."""

import argparse
import sys
from pathlib import Path

from official import files
from official.distribute import exits
from official.errors import printable
from official.run import model_dir
from official.verify import trials
from official.version import version

from . import curves, layouts, report
from .runs import Run

_USAGE = """%(prog)s [--metric NAME] [--output_dir FOLDER] RUN [RUN ...]
       %(prog)s [--seconds S] [--replicas N,N] [--strategies A,B] --layouts MODULE [its flags]"""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m official.compare", _USAGE, __doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--version", action="version", version=f"Samestep {version()}")
    add("runs", nargs="*", type=Path, metavar="RUN", help="the --model_dir of each run")
    add("--metric", help="what counts as quality (default: the model's main metric)")
    add("--output_dir", type=Path, help="where curves.png goes (default: a new one under runs/)")
    add(
        "--layouts",
        nargs=argparse.REMAINDER,
        help="what follows `python -m`, or a script.py that calls api.fit; then its own flags",
    )
    add("--seconds", type=float, default=10, help="how long to time a layout (default: 10)")
    trials.add_flags(parser, default_replicas=None)
    arguments = parser.parse_args()
    if bool(arguments.runs) == bool(arguments.layouts):
        parser.error("name runs, or give --layouts a module")
    if arguments.layouts and arguments.layouts[0].startswith("-"):
        parser.error("--layouts comes last, right before the module")
    if not 0 <= arguments.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    return arguments


def compare_runs(arguments: argparse.Namespace) -> int:
    runs = [Run.read(folder) for folder in arguments.runs]
    metric = report.choose_metric(runs, arguments.metric)
    _print(report.describe(runs, metric))
    if any(run.records for run in runs):
        folder = arguments.output_dir or model_dir.new_name("compare")
        with files.publishing(folder) as staged, files.writing(folder):
            curves.draw(runs, metric, staged / "curves.png")
        _print(f"\nThe curves are in {folder / 'curves.png'}")
    return 0


def compare_layouts(arguments: argparse.Namespace) -> int:
    replicas = arguments.replicas or layouts.default_replicas()
    planned = trials.plan(arguments.layouts, arguments.strategies, replicas, who="--layouts")
    all_ran = layouts.compare(planned.module, planned.flags, planned.layouts, arguments.seconds)
    return int(not all_ran)


def _print(text: str) -> None:
    print(printable(text, sys.stdout.encoding))


def main() -> int:
    arguments = parse()
    return compare_layouts(arguments) if arguments.layouts else compare_runs(arguments)


if __name__ == "__main__":
    exits.interrupt_on_stop_signals()
    exits.run_main(main)
