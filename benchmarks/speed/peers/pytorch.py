"""PyTorch, eager or compiled, alone or with DDP: channels last, and fused optimizers."""

import os
from pathlib import Path

import torch

from ..cases import Case
from ..stopwatch import Stopwatch
from . import torch_models


def train(rank: int, case: Case) -> None:
    cores = sorted(os.sched_getaffinity(0))
    each = max(len(cores) // case.replicas, 1)
    if case.variant.endswith("pinned"):
        os.sched_setaffinity(0, cores[rank * each : (rank + 1) * each])
    torch.set_num_threads(each)
    torch.backends.cudnn.benchmark = True
    device = torch.device(f"cuda:{rank}" if case.on_gpu else "cpu")
    workload = getattr(torch_models, case.workload)()
    model = workload.model.to(device, memory_format=torch.channels_last).train()
    if case.replicas > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "nccl" if case.on_gpu else "gloo",
            init_method=Path("rendezvous").absolute().as_uri(),
            rank=rank,
            world_size=case.replicas,
        )
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = workload.optimizer(model.parameters(), lr=1e-4, fused=True)
    if case.variant.startswith("compiled"):
        model = torch.compile(model)
    images = torch.rand(case.batch_size // case.replicas, *workload.images, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    stopwatch = Stopwatch(rank == 0)
    while True:
        optimizer.zero_grad()
        loss = workload.loss(model, images)
        loss.backward()
        if workload.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip_norm)
        optimizer.step()
        loss.item()
        stopwatch.tick(case.batch_size)


if __name__ == "__main__":
    this = Case.of_this_process()
    if this.replicas > 1:
        torch.multiprocessing.spawn(train, (this,), this.replicas)
    else:
        train(0, this)
