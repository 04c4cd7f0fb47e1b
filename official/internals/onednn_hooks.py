"""The private parts of the oneDNN inside TensorFlow, which only `--portable` needs.

oneDNN cuts long sums into blocks that fit the processor's caches, and has no setting for their
sizes. It keeps what it has learned of the processor in one object. If that knows of no caches,
oneDNN takes fixed sizes, as it does on processors that do not report theirs.
"""

import ctypes
import os

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from official.errors import UserError

_AVX2 = 0x7  # dnnl_cpu_isa_avx2
_FIXED_CACHES = [32 << 10, 512 << 10, 1024 << 10]
_MOST_CACHE_LEVELS = 10

# The C++ names of dnnl::impl::cpu::x64::cpu, platform::get_per_core_cache_size and get_num_cores.
_PROCESSOR = "_ZN4dnnl4impl3cpu3x643cpuEv"
_CACHE_SIZE = "_ZN4dnnl4impl3cpu8platform23get_per_core_cache_sizeEi"
_NUM_CORES = "_ZN4dnnl4impl3cpu8platform13get_num_coresEv"


class _Processor(ctypes.Structure):
    """The start of `Xbyak::util::Cpu`, as in the xbyak_util.h among TensorFlow's headers."""

    _fields_ = (
        ("features", ctypes.c_uint64 * 2),
        ("threads_per_core", ctypes.c_uint32),
        ("threads", ctypes.c_uint32),
        ("cache_sizes", ctypes.c_uint32 * _MOST_CACHE_LEVELS),
        ("cores_sharing_caches", ctypes.c_uint32 * _MOST_CACHE_LEVELS),
        ("cache_levels", ctypes.c_uint32),
    )


def is_enabled() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def runs_on_avx2() -> bool:
    """Whether oneDNN is switched on, and uses AVX2 and nothing newer."""
    return is_enabled() and _function("dnnl_get_effective_cpu_isa")() == _AVX2


def forget_caches_and_cores() -> None:
    """From now on oneDNN plans alike on every processor. Call it before oneDNN's first op."""
    get_processor = _function(_PROCESSOR)
    get_processor.restype = ctypes.POINTER(_Processor)
    processor = get_processor().contents
    if processor.cache_levels > _MOST_CACHE_LEVELS:  # It has another layout, so do not write to it.
        raise _unsupported()
    processor.cache_levels = 0
    processor.threads_per_core = processor.threads = 1
    caches = [_function(_CACHE_SIZE)(level) for level in (1, 2, 3)]
    if caches != _FIXED_CACHES or _function(_NUM_CORES)() != 1:
        raise _unsupported()


def _function(name: str) -> "ctypes._NamedFuncPointer":
    path = os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")
    try:
        return ctypes.CDLL(path)[name]
    except (AttributeError, OSError):
        raise _unsupported() from None


def _unsupported() -> UserError:
    return UserError(
        f"--portable cannot fix oneDNN's block sizes in this build of TensorFlow {tf.__version__}.",
        advice="It takes Linux on x86-64, and the tested versions: `pip install --constraint "
        "constraints.txt .` in a Samestep checkout. Or give --noportable.",
    )
