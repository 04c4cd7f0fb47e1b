"""Builds Horovod for the TensorFlow of this Python, installs it, and checks it on two ranks.

    python utils/install_horovod.py

`pip install horovod` fails from TensorFlow 2.20 on, in one file of opt-in XLA ops that nothing here
uses. This script empties that file in Horovod's source archive and builds the rest: with Gloo, and
with MPI and NCCL where the machine has them. The wheel is cached, so it is built once a machine.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Installed into a scratch folder, so that the user's own setuptools and CMake stay as they are.
BUILD_TOOLS = ["setuptools<80", "wheel", "cmake<4", "packaging", "cloudpickle", "psutil", "pyyaml"]
# From GCC 13 on, Horovod's sources no longer get these headers through other ones.
FORCED_HEADERS = ["cstdint", "stdexcept", "string", "array", "limits"]
NO_COMPILER = 3  # The exit status that lets `make test` go on without Horovod.

DESCRIBE_TENSORFLOW = """
import json, tensorflow as tf
print(json.dumps([tf.__version__, bool(tf.config.list_physical_devices("GPU"))]))
"""
ALL_REDUCE = """
import horovod.tensorflow as hvd, tensorflow as tf
hvd.init()
with tf.device("CPU"):
    total = int(hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum))
assert total == 3, f"1 + 2 gave {total}"
"""


class InstallError(Exception):
    """Something that the user can fix."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Build:
    """All that makes one wheel differ from another."""

    tensorflow: str
    mpi: bool
    nccl: bool

    def check(self) -> None:
        major, minor = (int(part) for part in self.tensorflow.split(".")[:2])
        if self.nccl and (major, minor) >= (2, 21):
            raise InstallError(
                f"Horovod's GPU build is known to fail on TensorFlow {self.tensorflow} (it misses "
                "the symbol AsGpuStreamValue). Use TensorFlow 2.20: pip install "
                "'tensorflow[and-cuda]==2.20.*'. Or pass --no-nccl to reduce through the CPU."
            )

    def cache_folder(self) -> Path:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        parts = [f"tf{self.tensorflow}", sys.implementation.cache_tag, platform.machine()]
        parts += ["mpi"] * self.mpi + ["nccl"] * self.nccl
        return root / "samestep" / f"horovod-{VERSION}" / "-".join(parts)

    def environment(self) -> dict[str, str]:
        forced = " ".join(f"-include {header}" for header in FORCED_HEADERS)
        return {
            "HOROVOD_WITH_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_PYTORCH": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if self.mpi else "HOROVOD_WITHOUT_MPI": "1",
            **({"HOROVOD_GPU_OPERATIONS": "NCCL"} if self.nccl else {}),
            "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
            "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} {forced}",
        }


def run(what: str, *command: str | Path, timeout: int = 3600, **env: str) -> str:
    """Runs a command quietly and returns its output. A failure shows the end of that output."""
    try:
        done = subprocess.run(
            command, env=os.environ | env, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise InstallError(f"Could not {what} within {timeout} seconds.") from None
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-40:])
        raise InstallError(f"{tail}\n\nCould not {what}; the end of the output is above.")
    return done.stdout


def pip(what: str, *arguments: str | Path, **env: str) -> None:
    run(what, sys.executable, "-m", "pip", *arguments, timeout=3600, **env)


def has_nccl() -> bool:
    homes = [os.environ.get("HOROVOD_NCCL_HOME"), "/usr", "/usr/local", "/usr/local/cuda"]
    found = any(home and Path(home, "include", "nccl.h").exists() for home in homes)
    return found and shutil.which("nvcc") is not None


def choose_build(allow_mpi: bool, allow_nccl: bool) -> Build:
    output = run("import TensorFlow; install it first", sys.executable, "-c", DESCRIBE_TENSORFLOW)
    version, has_gpu = json.loads(output.splitlines()[-1])
    mpi = allow_mpi and all(shutil.which(program) for program in ("mpicxx", "mpirun"))
    return Build(version, mpi=mpi, nccl=allow_nccl and has_gpu and has_nccl())


def unpack(archive: Path, folder: Path) -> Path:
    """Checks the source archive, unpacks it, and takes out the file that does not compile."""
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise InstallError(f"{archive.name} does not have the checksum of Horovod {VERSION}.")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    source = folder / f"horovod-{VERSION}"
    (source / "horovod/tensorflow/xla_mpi_ops.cc").write_text("")
    return source


def build_wheel(build: Build) -> None:
    if not (shutil.which(os.environ.get("CXX", "c++")) and shutil.which("make")):
        raise InstallError(
            "Horovod needs a C++ compiler and make. On Debian: apt-get install g++ make.",
            NO_COMPILER,
        )
    print(f"Building Horovod {VERSION} for {build}. This takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tools = scratch / "tools"
        pip("install the build tools", "install", "--target", tools, *BUILD_TOOLS)
        env = build.environment()
        env |= {"PYTHONPATH": str(tools), "HOROVOD_CMAKE": str(tools / "cmake/data/bin/cmake")}
        # With the hash in a requirement, pip checks the archive before it runs any of its code.
        requirement = scratch / "requirement.txt"
        requirement.write_text(f"--no-binary horovod\nhorovod=={VERSION} --hash=sha256:{SHA256}\n")
        alone = ["--no-deps", "--no-build-isolation"]
        pip("download Horovod", "download", *alone, "-d", scratch, "-r", requirement, **env)
        source = unpack(scratch / f"horovod-{VERSION}.tar.gz", scratch)
        pip("build Horovod", "wheel", *alone, "-w", scratch, source, **env)
        wheel = next(scratch.glob("horovod-*.whl"))
        build.cache_folder().mkdir(parents=True, exist_ok=True)
        partial = shutil.copy(wheel, build.cache_folder() / "partial")
        os.replace(partial, build.cache_folder() / wheel.name)


def install(build: Build) -> None:
    if not any(build.cache_folder().glob("*.whl")):
        build_wheel(build)
    wheel = next(build.cache_folder().glob("*.whl"))
    pip("install Horovod", "install", "--force-reinstall", "--no-deps", wheel)
    # Horovod imports distutils, which only setuptools provides from Python 3.12 on.
    pip("install what Horovod needs", "install", wheel, "setuptools")


def check_two_ranks() -> None:
    horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2"]
    run("all-reduce on two ranks", *horovodrun, sys.executable, "-c", ALL_REDUCE, timeout=300)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-mpi", action="store_true", help="leave MPI out where it is present")
    parser.add_argument("--no-nccl", action="store_true", help="leave NCCL out where it is present")
    arguments = parser.parse_args()
    try:
        build = choose_build(not arguments.no_mpi, not arguments.no_nccl)
        build.check()
        install(build)
        check_two_ranks()
    except InstallError as error:
        print(error, file=sys.stderr)
        return error.status
    print(f"Horovod {VERSION} is installed for {build}; two ranks agree that 1 + 2 = 3.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
