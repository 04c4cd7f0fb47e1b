"""What decides the bits of a deterministic run, besides its settings and its libraries."""

import contextlib
import hashlib
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from official.command import agreement
from official.distribute import devices
from official.distribute.process_group import ProcessGroup
from official.training.settings import Settings

_ONEDNN_SWITCHES = (
    *("TF_ENABLE_ONEDNN_OPTS", "TF_SET_ONEDNN_FPMATH_MODE"),
    *("ONEDNN_MAX_CPU_ISA", "ONEDNN_CPU_ISA_HINTS", "ONEDNN_DEFAULT_FPMATH_MODE"),
    *("DNNL_MAX_CPU_ISA", "DNNL_CPU_ISA_HINTS", "DNNL_DEFAULT_FPMATH_MODE"),
)
_CACHE_LEVELS = (188, 191, 194)  # glibc's _SC_LEVEL1_DCACHE_SIZE and so on, which Python lacks.


def describe(settings: Settings, device_type: str) -> dict[str, str]:
    """Returns this worker's hardware, by the names that messages use. Other runs have none."""
    if not settings.deterministic:
        return {}
    return _in_any_case(device_type) | ({} if settings.portable else _processor())


def check_same(process_group: ProcessGroup, settings: Settings) -> None:
    """Workers that round in unlike ways would give a hash that no single machine does."""
    way_out = "--noportable --nodeterministic" if settings.portable else "--nodeterministic"
    advice = f"Their bits would differ. Use workers that are alike in this, or {way_out}."
    agreement.check_same(process_group, _in_any_case(process_group.device_type), advice)
    if settings.portable:
        return
    if settings.dtype == "fp32" and not settings.enable_xla:
        advice = "Their bits would differ. Use --portable, which gives the same on any x86-64."
    agreement.check_same(process_group, _processor(), advice)


def warning_of_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Returns a warning if a run resumes on other hardware than it was on `before`."""
    changed = [name for name, old in before.items() if now.get(name, old) != old]
    if not changed:
        return None
    changes = "; ".join(f"{name} {before[name]} to {now[name]}" for name in changed)
    is_processor = not set(changed) <= _in_any_case("CPU").keys()
    advice = " A run with --portable keeps its bits on any x86-64." if is_processor else ""
    return f"The bits may change with the hardware: {changes}.{advice}"


def _in_any_case(device_type: str) -> dict[str, str]:
    """What --portable does not even out."""
    is_gpu = device_type == "GPU"
    return {
        "device": ", ".join(sorted(set(devices.product_names("GPU")))) if is_gpu else "CPU",
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE", "unset") if is_gpu else "",
        "C library": " ".join(platform.libc_ver()),  # It has TensorFlow's `pow`, and Python's.
    }


def _processor() -> dict[str, str]:
    """A GPU's run has these too, since its input is computed on the processor."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    switches = [f"{name}={os.environ[name]}" for name in _ONEDNN_SWITCHES if os.getenv(name)]
    return {
        "instruction set": " ".join([platform.machine(), *extensions]),
        "vendor": _vendor(),
        "approximations": _approximations(),
        "caches": _caches(),
        "oneDNN's switches": " ".join(switches) or "none",
    }


def _vendor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^vendor_id\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return "unknown"


def _approximations() -> str:
    """A digest of what the processor takes for 1/sqrt(x), which may change within a vendor."""
    with tf.device("CPU:0"):
        roots = tf.raw_ops.Rsqrt(x=np.arange(1, 4097, dtype=np.float32))
    return hashlib.sha256(roots.numpy()).hexdigest()[:8]


def _caches() -> str:
    if platform.libc_ver()[0] != "glibc":
        return "unknown"
    return "/".join(str(os.sysconf(level) >> 10) for level in _CACHE_LEVELS) + " kB"
