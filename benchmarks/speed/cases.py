"""What is measured: each case is one trainer on one workload in one layout."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Literal, Self

VARIABLE = "BENCHMARK_CASE"  # Holds the case of a measured process, as JSON.
STRATEGIES = ("one_device", "mirrored", "multi_worker_mirrored", "horovod")
OURS = "samestep"
FOREVER = 100_000  # In seconds, steps or epochs: what a trial never reaches.


@dataclasses.dataclass(frozen=True)
class Workload:
    module: str  # It has the settings class and `load_task`.
    batch_size: int
    flags: str = ""
    peers: tuple[str, ...] = ("pytorch",)


WORKLOADS = {
    "mnist": Workload("official.mnist.__main__", 128, peers=("keras", "pytorch")),
    "resnet20": Workload("official.resnet.__main__", 128, peers=("keras", "pytorch")),
    "resnet20_sync": Workload("official.resnet.__main__", 128, "--sync_bn", peers=("keras",)),
    "resnet9": Workload(
        "official.resnet.__main__", 512, "--resnet_size 9 --optimizer muon --bn_group_size 128"
    ),
    "resnet50": Workload(
        "official.resnet.__main__", 16, "--resnet_size 50 --bn_group_size 8", ("garden", "pytorch")
    ),
    "unet": Workload("official.unet.__main__", 8),
    "detr": Workload(
        "official.detr.__main__",
        2,
        "--image_size 320 --noaugment --lr_schedule constant --pretrained none",
    ),
    "two_layers": Workload("benchmarks.speed.two_layers", 128, peers=("keras",)),
}
# For each peer: the module that it needs, and the strategies that it has. PyTorch's second is DDP.
PEERS = {
    "keras": ("keras", ("one_device", "mirrored")),
    "tf_keras": ("tf_keras", ("multi_worker_mirrored", "horovod")),
    "garden": ("orbit", ("one_device",)),
    "pytorch": ("torch", ("one_device", "multi_worker_mirrored")),
}

OurVariant = Literal["", "api.fit", "deterministic", "real files", "alone", "weak"]
# `pinned` gives each worker of a peer its own cores, as ours get. Its docs do not.
PeerVariant = Literal[
    "pinned",
    "compiled",
    "compiled, pinned",
    "oneDNN off",
    "oneDNN on",
    "oneDNN off, pinned",
    "oneDNN on, pinned",
]
Variant = OurVariant | PeerVariant


@dataclasses.dataclass(frozen=True)
class Case:
    """`alone` is one replica on the hardware that it would have as one of `replicas`."""

    workload: str
    trainer: str
    strategy: str
    replicas: int
    variant: Variant = ""
    on_gpu: bool = False
    data_dir: str = ""
    flags: str = ""  # More flags for our trainer.

    @classmethod
    def of_this_process(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    @property
    def batch_size(self) -> int:
        return WORKLOADS[self.workload].batch_size * (
            self.replicas if self.variant == "weak" else 1
        )

    @property
    def processes(self) -> int:
        return self.replicas if self.strategy in ("multi_worker_mirrored", "horovod") else 1

    @property
    def layout(self) -> str:
        if self.variant == "alone":
            return f"one of {self.replicas}, alone"
        is_ddp = self.trainer == "pytorch" and self.replicas > 1
        name = "DDP" if is_ddp else self.strategy.replace("_mirrored", "").replace("_", " ")
        return f"{name}, {self.replicas}" if self.replicas > 1 else name

    @property
    def alone(self) -> Self:
        """What scaling is measured against."""
        return dataclasses.replace(self, strategy="one_device", variant="alone")

    def __str__(self) -> str:
        variant = "" if self.variant == "alone" else self.variant
        return " / ".join(
            filter(None, [self.workload, self.trainer, self.layout, variant, self.flags])
        )


def matrix(
    workload: str,
    strategies: Sequence[str],
    workers: Sequence[int],
    peers: Sequence[str],
    extras: Sequence[str],
    flags: Sequence[str],
    on_gpu: bool,
    data_dir: str | None,
) -> Iterator[Case]:
    """Yields a workload's cases. Those that are compared with each other are neighbours."""
    scales = bool({"strong", "weak"} & set(extras))
    alone = {n: Case(workload, OURS, "one_device", n, "alone", on_gpu) for n in workers if scales}
    for strategy in strategies:
        for replicas in [1] if strategy == "one_device" else workers:
            ours = Case(workload, OURS, strategy, replicas, on_gpu=on_gpu)
            if ours.processes > 1 and replicas in alone:
                yield alone.pop(replicas)
            yield ours
            if strategy == "one_device" and data_dir:
                yield dataclasses.replace(ours, variant="real files", data_dir=data_dir)
            if "fit" in extras and "keras" in WORKLOADS[workload].peers:
                yield dataclasses.replace(ours, variant="api.fit")
            if "deterministic" in extras:
                yield dataclasses.replace(ours, variant="deterministic")
            yield from (dataclasses.replace(ours, flags=more) for more in flags)
            if "weak" in extras and replicas > 1:
                yield dataclasses.replace(ours, variant="weak")
            for peer in peers:
                if peer.removeprefix("tf_") in WORKLOADS[workload].peers:
                    yield from _of_peer(peer, ours)
    yield from alone.values()


def _of_peer(peer: str, ours: Case) -> Iterator[Case]:
    plain = peer == "pytorch" or ours.on_gpu
    variants: list[Variant] = [""] if plain else ["oneDNN off", "oneDNN on"]
    can_pin = ours.processes > 1 and len(os.sched_getaffinity(0)) % ours.processes == 0
    if can_pin:
        variants.append("pinned" if plain else "oneDNN on, pinned")
    if peer == "pytorch":
        variants.append("compiled, pinned" if can_pin else "compiled")
    for variant in variants if ours.strategy in PEERS[peer][1] else ():
        yield dataclasses.replace(ours, trainer=peer, variant=variant)
