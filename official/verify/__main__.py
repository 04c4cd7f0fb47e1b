"""Shows that a model computes the same in every layout that this machine allows.

It exits with 0 if so, with 1 after naming the first step and variable that differ, and with 2 if
the command is wrong.
"""

import argparse
from pathlib import Path

from official import files
from official.distribute import exits
from official.errors import UserError
from official.version import version

from . import reference, trials
from .verifier import Verifier


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m official.verify", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--version", action="version", version=f"Samestep {version()}")
    add("--steps", type=int, default=6, help="how many steps to compare (default: 6)")
    trials.add_flags(parser, default_replicas="2")
    add(
        "--reference",
        action="store_true",
        help="instead, checks the reference hashes of our models, or of one, on this machine",
    )
    add(
        "module",
        nargs="?",
        help="what follows `python -m`, such as official.mnist; or a script.py that calls api.fit",
    )
    add("flags", nargs=argparse.REMAINDER, help="the model's own flags")
    arguments = parser.parse_args()
    if arguments.reference:
        if arguments.flags:
            raise UserError("A reference run has its own flags.", advice="Leave yours out.")
        return arguments
    if not arguments.module:
        parser.error("name a module, or give --reference")
    if arguments.steps < 2:
        raise UserError("--steps must be a whole number, 2 or more.")
    return arguments


def main() -> int:
    arguments = parse()
    if arguments.reference:
        return int(not reference.check(arguments.module))
    command = [arguments.module, *arguments.flags]
    planned = trials.plan(command, arguments.strategies, arguments.replicas, who="The verifier")
    with files.temporary_folder() as scratch:
        verifier = Verifier(planned.module, planned.flags, arguments.steps, Path(scratch))
        verifier.verify(planned.layouts)
        verifier.verify_threads()
        verifier.verify_ops()
    print("", *verifier.findings or ["Every layout computes the same."], sep="\n")
    return int(bool(verifier.findings))


if __name__ == "__main__":
    exits.interrupt_on_stop_signals()
    exits.run_main(main)
