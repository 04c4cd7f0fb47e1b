"""Builds Horovod for the TensorFlow of this Python, installs it, and checks it on two ranks.

    python utils/install_horovod.py

`pip install horovod` fails from TensorFlow 2.20 on. This script patches Horovod's source archive
and builds it: with Gloo, with MPI where the machine has it, and with NCCL where it has GPUs and the
CUDA toolkit. The wheel is cached, so it is built once.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import platform
import re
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
DEFAULT_TOOLKIT = Path("/usr/local/cuda")
NO_COMPILER = 3  # The exit status that lets `make test` go on without Horovod.

# Opt-in XLA ops, which no longer compile and which nothing here uses.
EMPTIED_FILE = "horovod/tensorflow/xla_mpi_ops.cc"
# The file, a text in it, and what replaces that.
Patch = tuple[str, str, str]
FOR_A_SHORTER_BUILD: list[Patch] = [
    # TensorFlow links a copy of Gloo for C++17, so the original need not be built.
    (
        "CMakeLists.txt",
        "add_subdirectory(third_party/gloo)",
        "add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)",
    ),
    # The same optimization, without debugging symbols.
    ("CMakeLists.txt", 'REPLACE "-O2" "-O3"', 'REPLACE "-O2 -g" "-O3"'),
]
FOR_NCCL: list[Patch] = [
    # TensorFlow no longer has this function, so Horovod defines it.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    # That definition needs the class first.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "// Forward declaration of AsGpuStreamValue",
        '#include "xla/stream_executor/stream.h"',
    ),
    # pip's NCCL has the library under its versioned name alone.
    (
        "cmake/Modules/FindNCCL.cmake",
        'set(NCCL_LIBNAME "nccl")',
        'set(NCCL_LIBNAME "nccl" "libnccl.so.2")',
    ),
]

DESCRIBE_TENSORFLOW = """
import json, tensorflow as tf
print(json.dumps([tf.__version__, len(tf.config.list_physical_devices("GPU"))]))
"""
ALL_REDUCE = """
import sys, horovod.tensorflow as hvd, tensorflow as tf
hvd.init()
device = sys.argv[1]
if device == "GPU":
    gpu = tf.config.list_physical_devices("GPU")[hvd.local_rank()]
    tf.config.set_visible_devices(gpu, "GPU")
    tf.config.experimental.set_memory_growth(gpu, True)
with tf.device(device):
    total = float(hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum))
assert total == sum(range(hvd.size() + 1)), f"The sum over {hvd.size()} ranks gave {total}."
"""


class InstallError(Exception):
    """Something that the user can fix."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Nccl:
    """What the NCCL build is made with."""

    nvcc: Path
    headers: Path
    libraries: Path

    def environment(self) -> dict[str, str]:
        return {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_CUDA_HOME": str(self.nvcc.parent.parent),
            "HOROVOD_NCCL_INCLUDE": str(self.headers),
            "HOROVOD_NCCL_LIB": str(self.libraries),
            # TensorFlow loads NCCL too, and one process should have one copy.
            "HOROVOD_NCCL_LINK": "SHARED",
            # Horovod asks the first nvcc on the path which architectures to compile for.
            "PATH": os.pathsep.join([str(self.nvcc.parent), os.environ.get("PATH", os.defpath)]),
        }


@dataclasses.dataclass(frozen=True)
class Build:
    """All that makes one wheel differ from another."""

    tensorflow: str
    mpi: bool
    nccl: Nccl | None = None

    def __str__(self) -> str:
        libraries = ["Gloo"] + ["MPI"] * self.mpi + ["NCCL"] * bool(self.nccl)
        return f"TensorFlow {self.tensorflow}, with {', '.join(libraries)}"

    def cache_folder(self) -> Path:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        parts = [f"tf{self.tensorflow}", sys.implementation.cache_tag, platform.machine()]
        if self.mpi:
            parts.append("mpi")
        if self.nccl:  # The wheel remembers where its NCCL is.
            parts += ["nccl", hashlib.sha256(repr(self.nccl).encode()).hexdigest()[:8]]
        return root / "samestep" / f"horovod-{VERSION}" / "-".join(parts)

    def environment(self) -> dict[str, str]:
        forced = " ".join(f"-include {header}" for header in FORCED_HEADERS)
        return {
            "HOROVOD_WITH_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_PYTORCH": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if self.mpi else "HOROVOD_WITHOUT_MPI": "1",
            **(self.nccl.environment() if self.nccl else {}),
            "MAKEFLAGS": job_flag(),
            "CXXFLAGS": f"{os.environ.get('CXXFLAGS', '')} {forced}",
        }


def job_flag() -> str:
    """The user's own `-j` in MAKEFLAGS wins."""
    given = re.search(r"-j\d+", os.environ.get("MAKEFLAGS", ""))
    return given[0] if given else f"-j{min(os.cpu_count() or 1, 8)}"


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


def describe_tensorflow() -> tuple[str, int]:
    """Returns its version, and how many GPUs it sees."""
    output = run("import TensorFlow; install it first", sys.executable, "-c", DESCRIBE_TENSORFLOW)
    version, gpus = json.loads(output.splitlines()[-1])
    return version, gpus


def has_mpi() -> bool:
    return all(shutil.which(program) for program in ("mpicxx", "mpirun"))


def find_nvcc() -> Path:
    """Returns the first nvcc that lies in a toolkit, and so is no mere wrapper of another."""
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")]
    folders = [f"{home}/bin" for home in homes if home]
    for folder in [*folders, *os.get_exec_path(), str(DEFAULT_TOOLKIT / "bin")]:
        nvcc = Path(folder, "nvcc").resolve()
        toolkit = nvcc.parent.parent
        headers = [toolkit / "include", *toolkit.glob("targets/*/include")]
        if nvcc.is_file() and any((place / "cuda_runtime.h").exists() for place in headers):
            return nvcc
    raise InstallError(
        "The NCCL build needs nvcc, which tensorflow[and-cuda] does not bring. Install the "
        "CUDA toolkit, or name its folder in HOROVOD_CUDA_HOME."
    )


def find_nccl() -> Nccl:
    """Takes the NCCL that the user names, or else pip's, which is TensorFlow's, or the system's."""
    nvcc = find_nvcc()
    if named := os.environ.get("HOROVOD_NCCL_HOME"):
        homes = [Path(named).absolute()]
    else:
        homes = [Path(folder, "nvidia/nccl").absolute() for folder in sys.path]
        homes += [nvcc.parent.parent, Path("/usr/local"), Path("/usr")]
    for home in homes:
        for name in ("lib", "lib64", f"lib/{platform.machine()}-linux-gnu"):
            if (home / "include/nccl.h").exists() and (home / name / "libnccl.so.2").exists():
                return Nccl(nvcc, home / "include", home / name)
    if named:
        raise InstallError(f"HOROVOD_NCCL_HOME is {named}, which lacks nccl.h or libnccl.so.2.")
    raise InstallError(
        "NCCL was not found. Install it with `pip install 'tensorflow[and-cuda]'`, or name its "
        "folder in HOROVOD_NCCL_HOME."
    )


def unpack(archive: Path, folder: Path) -> Path:
    """Checks the source archive, unpacks it, and patches it."""
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise InstallError(f"{archive.name} does not have the checksum of Horovod {VERSION}.")
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    source = folder / f"horovod-{VERSION}"
    (source / EMPTIED_FILE).write_text("")
    for name, old, new in FOR_A_SHORTER_BUILD + FOR_NCCL:
        file = source / name
        file.write_text(file.read_text().replace(old, new))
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


def check_all_reduce(ranks: int, device: str) -> None:
    horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks)]
    program = [sys.executable, "-c", ALL_REDUCE, device]
    run(f"all-reduce on the {device}", *horovodrun, *program, timeout=300)


def install_and_check(build: Build, gpus: int) -> None:
    install(build)
    check_all_reduce(2, "CPU")
    if build.nccl and gpus:
        check_all_reduce(min(gpus, 2), "GPU")
    print(f"Horovod {VERSION} is installed for {build}; two ranks agree that 1 + 2 = 3.")
    if build.nccl and not gpus:
        print("There is no GPU here, so NCCL itself has not been tried.")


def install_best(mpi: bool, nccl: bool | None) -> None:
    """With `nccl` as None, NCCL is tried where there are GPUs, and left out if it fails."""
    version, gpus = describe_tensorflow()
    plain = Build(version, mpi=mpi and has_mpi())
    if nccl or (nccl is None and gpus):
        try:
            return install_and_check(dataclasses.replace(plain, nccl=find_nccl()), gpus)
        except InstallError as error:
            if nccl or error.status == NO_COMPILER:
                raise
            print(error, file=sys.stderr)
            print("Leaving NCCL out, so gradients will go through the host.", file=sys.stderr)
    return install_and_check(plain, gpus)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-mpi", action="store_true", help="leave MPI out where it is present")
    parser.add_argument(
        "--nccl",
        action=argparse.BooleanOptionalAction,
        help="insist on NCCL, even with no GPU in sight, or leave it out (default: try it on GPUs)",
    )
    arguments = parser.parse_args()
    try:
        install_best(not arguments.no_mpi, arguments.nccl)
    except InstallError as error:
        print(error, file=sys.stderr)
        return error.status
    return 0


if __name__ == "__main__":
    sys.exit(main())
