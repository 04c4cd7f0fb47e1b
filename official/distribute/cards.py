"""What the system and NVIDIA's driver know of the cards. It needs only the standard library.

TensorFlow does not tell which card a device is, and cannot tell of a card that it fails to use.
"""

import ctypes
import os
import socket
import sys
from pathlib import Path

OWN_SLICE_VARIABLE = "SAMESTEP_OWN_MIG_SLICE"  # Set by the launcher for a worker that has one.

_BUS_ID_BYTES = 32
_WSL_DRIVERS = ("usr/lib/wsl/lib/libcuda.so*", "usr/lib/*-linux-gnu/libcuda.so.1")


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """Whether there is one, be it hidden by CUDA_VISIBLE_DEVICES or not."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    # WSL 2 has one device for the cards of all makers, so the driver must tell.
    has_driver = any(any(root.glob(pattern)) for pattern in _WSL_DRIVERS)
    return has_driver and (root / "dev/dxg").exists()


def mig_slices() -> list[str]:
    """Those that CUDA_VISIBLE_DEVICES lists. A process can use only the first."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [entry.strip() for entry in listed if entry.strip().startswith("MIG-")]


def own_slice(index: int, workers: int) -> dict[str, str]:
    """The variables that give a local worker a MIG slice of its own, if there is one for each."""
    slices = mig_slices()
    if len(slices) < workers:
        return {}
    return {"CUDA_VISIBLE_DEVICES": slices[index], OWN_SLICE_VARIABLE: "1"}


def bus_ids() -> list[str]:
    """The PCI address of each visible card, in TensorFlow's order. Empty without the driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    # Each of the driver's functions returns 0, or else the code of an error.
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for ordinal in range(count.value):
        device = ctypes.c_int()
        text = ctypes.create_string_buffer(_BUS_ID_BYTES)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal):
            return []
        if driver.cuDeviceGetPCIBusId(text, _BUS_ID_BYTES, device):
            return []
        found.append(text.value.decode().lower())
    return found


def identity(ordinal: int) -> str:
    """Names a visible card alike in all processes of a host, and unlike any card of another.

    NCCL too goes by the host and the PCI address.
    """
    if addresses := bus_ids():
        card = addresses[ordinal]
    elif listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        card = dict(enumerate(listed.split(","))).get(ordinal, str(ordinal)).strip()
    else:
        card = str(ordinal)
    boot_id = Path("/proc/sys/kernel/random/boot_id")  # Hosts may have one name.
    boot = boot_id.read_text().strip() if boot_id.exists() else ""
    return f"{socket.gethostname()}/{boot}/{card}"


def lacks_nccl() -> bool:
    """Whether there are NVIDIA cards, but no NCCL where TensorFlow looks for it."""
    if not bus_ids():
        return False
    if any(Path(folder, "nvidia/nccl/lib/libnccl.so.2").exists() for folder in sys.path):
        return False
    try:
        ctypes.CDLL("libnccl.so.2")
    except OSError:
        return True
    return False
