"""Runs a program that imports TensorFlow at its top, without TensorFlow's banners.

It is started by its path, as `python quiet_start.py SCRIPT ...` or with `-m MODULE ...`.
"""

import os
import runpy
import sys


def run(program: list[str]) -> None:
    """`program` is what would follow `python`."""
    is_module = program[0] == "-m"
    sys.orig_argv = [sys.executable, *program]
    sys.argv = program[1:] if is_module else program
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program[0]))
    from official.command import process

    process.load_tensorflow_quietly()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run(sys.argv[1:])
