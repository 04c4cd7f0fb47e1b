"""Compiles the mock GPU for the installed TensorFlow, once.

`python -m tests.gpu.mock.compiler 2` prints the variables for two of them, to give to `env`.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys

import filelock
import tensorflow as tf

from tests.gpu import mock

CACHE = mock.FOLDER.parents[2] / "build/mock_gpu"
_SECONDS = 900
_TRIAL = """
import tensorflow as tf
with tf.device("GPU:0"):
    square = tf.square([3.0])
with tf.device("GPU:1"):
    total = square + 1
assert total.device.endswith("GPU:1") and total.numpy() == 10
"""


class DoesNotFit(Exception):
    """The mock cannot be had with this machine, compiler or TensorFlow. The message says why."""


def library():
    """Returns the path of a library that has been seen to work."""
    compiler = os.environ.get("CXX", "g++")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise DoesNotFit("The mock GPU needs Linux on x86-64.")
    if not tf.test.is_built_with_cuda():
        raise DoesNotFit(
            "The mock GPU needs a TensorFlow that has GPU kernels, not tensorflow-cpu."
        )
    if not shutil.which(compiler):
        raise DoesNotFit(f"The mock GPU needs a C++ compiler, and {compiler} was not found.")

    command = [
        *(compiler, "-std=c++17", "-shared", "-fPIC", "-w", "-DNDEBUG"),
        *tf.sysconfig.get_compile_flags(),
        str(mock.FOLDER / "devices.cc"),
        *tf.sysconfig.get_link_flags(),
    ]
    sources = [path.read_text() for path in sorted(mock.FOLDER.glob("*.[ch]*"))]
    key = hashlib.sha256(repr([tf.__version__, command, sources]).encode()).hexdigest()
    path = CACHE / f"{key[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / "lock"):
        if not path.exists():
            untried = path.with_suffix(".untried")
            _run("compile", [*command, "-o", untried])
            _run("run", [sys.executable, "-c", _TRIAL], mock.environment(untried, gpus=2))
            untried.rename(path)
    return path


def _run(verb, command, environment=None):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (environment or {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode:
        raise DoesNotFit(
            f"The mock GPU does not {verb} with TensorFlow {tf.__version__} "
            f"(status {done.returncode}):\n{done.stderr[-2000:]}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Builds the mock, and prints its variables.")
    parser.add_argument("gpus", type=int, help="how many mock GPUs they give")
    gpus = parser.parse_args().gpus
    for name, value in mock.environment(library(), gpus=gpus).items():
        print(f"{name}={value}")
