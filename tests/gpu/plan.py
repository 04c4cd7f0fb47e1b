"""Which jobs run on which GPUs. Starting TensorFlow is slow, so each launch runs many jobs.

The selection covers, and is not the full product: each model runs on 1, 2 and 3 GPUs, and each
strategy, dtype and all-reduce option meets at least one model. Real cards, which are
faster than the mock, get more.
"""

import os
from typing import NamedTuple

ON_CARDS = bool(os.environ.get("SAMESTEP_TEST_CARDS"))


def _more(*choices):
    return list(choices) if ON_CARDS else []


# Each data set has 20 examples. So a first step has nine micro-batches, which keep eight GPUs busy
# and divide unevenly among two, and a second step has one, which leaves all GPUs but one idle.
BATCH_SIZES = [18, 2, 18, 2]
_SCHEDULE = "-bs 18 -te 2 --epochs_between_evals 2"
TINY = {
    "mnist": "",
    "resnet": "--image_size 16 --rand_augment 0.3 --mixup 0.4 --cutmix 1 --class_weights auto",
    "unet": "--depth 1 --base_filters 4 --crop_size 16 --tile_size 16 --ema_decay 0.5"
    " --optimizer muon",
    "detr": " ".join(
        ["--detr_size small --num_queries 9 --image_size 32 --score_threshold 0", *_more("--masks")]
    ),
}
MODELS = list(TINY)


class Job(NamedTuple):
    """A model's command. Unless it `counts`, it trains the tiny model on the tiny data."""

    launch: str
    model: str
    flags: str = ""
    counts: bool = False  # It is two steps and an evaluation, with only these flags.

    @property
    def name(self):
        return "-".join([self.launch, self.model, *self.flags.replace("-", "").split()])

    def training_flags(self):
        pieces = "--micro_batch_size 2" + (" --bn_group_size 2" if self.model == "resnet" else "")
        if "--sync_bn" in self.flags or "--bn_group_size" in self.flags:
            pieces = ""
        return f"{TINY[self.model]} {_SCHEDULE} {pieces} {self.flags}"


class Launch(NamedTuple):
    gpus: int  # On the whole machine.
    flags: str = ""
    is_cluster: bool = False


LAUNCHES = {
    "one": Launch(1),
    "counts": Launch(2, "--num_gpus 2"),
    "mirrored_2": Launch(2, "--num_gpus 2"),
    "mirrored_3": Launch(3, "--num_gpus 3"),
    "mirrored_8": Launch(8, "--num_gpus -1"),
    "workers_2": Launch(2, "--num_workers 2", is_cluster=True),
    "workers_2x2": Launch(4, "--num_workers 2 --num_gpus 2 --all_reduce_alg ring", is_cluster=True),
    "workers_3": Launch(3, "--num_workers 3 --all_reduce_alg nccl", is_cluster=True),
    "horovod_2": Launch(2, "-ds horovod --num_gpus 2", is_cluster=True),
}

# What the others are compared with. Each of these is also used to evaluate, predict and export.
REFERENCES = {model: Job("one", model, "--deterministic") for model in MODELS}
ONE_GROUP = Job("one", "resnet", "--bn_group_size 18")  # What --sync_bn must equal.

_OPTIONS = [
    "--all_reduce_alg nccl",
    "--all_reduce_alg hierarchical_copy",
    "--num_packs 0",
    "--num_packs 2",
    "--all_reduce_alg hierarchical_copy --num_packs 0",
    "--all_reduce_alg hierarchical_copy --num_packs 2",
]


def _deterministic(launch, models):
    return [Job(launch, model, "--deterministic") for model in models]


SAME_BITS = [
    Job("one", "mnist", "--deterministic -ds off"),
    *_deterministic("mirrored_2", MODELS),
    *_deterministic("mirrored_3", MODELS),
    *_deterministic("workers_2", ["mnist", "resnet", *_more("unet", "detr")]),
    *_deterministic("horovod_2", ["mnist", "unet", *_more("resnet", "detr")]),
    *_deterministic("workers_2x2", ["mnist"]),
    *_deterministic("workers_3", _more("mnist")),
    *(
        Job("mirrored_3", "mnist", f"--deterministic {option}")
        for option in _OPTIONS[:2] + _more(*_OPTIONS[2:])
    ),
]
FLOAT_SUMS = [
    *(Job("mirrored_2", "mnist", option) for option in _OPTIONS[2:]),
    *(Job("mirrored_8", "mnist", option) for option in ["", _OPTIONS[1], *_more(*_OPTIONS[2:])]),
    *_more(Job("workers_2x2", "mnist"), Job("horovod_2", "mnist")),
]
COMPRESSED = [Job("mirrored_3", "mnist", "--fp16_compression")]
SYNC_BN = [Job("mirrored_2", "resnet", "--sync_bn")]
SIXTEEN_BITS = [
    Job("mirrored_8", "unet", "--dtype fp16"),
    Job("mirrored_2", "resnet", "--dtype fp16"),
    Job("horovod_2", "mnist", "--dtype bf16"),
    *_more(Job("mirrored_3", "detr", "--dtype bf16"), Job("workers_2", "mnist", "--dtype fp16")),
]


def _counted(model, flags):
    return Job("counts", model, f"--use_synthetic_data {flags}", counts=True)


_SMALL_DETR = "-bs 4 --detr_size small --num_queries 9 --image_size 128"
COUNTED = {
    "MNIST": _counted("mnist", "-bs 512"),
    "ResNet-20": _counted("resnet", "-bs 512"),
    "ResNet-50": _counted("resnet", "-bs 512 --resnet_size 50"),
    "U-Net": _counted("unet", "-bs 512"),
    "DETR": _counted("detr", _SMALL_DETR),
    "DETR with masks": _counted("detr", f"{_SMALL_DETR} --masks"),
}
ONE_FUSED_BATCH_NORM = _counted(
    "resnet", "-bs 512 --resnet_size 50 --bn_group_size 256 --micro_batch_size 256"
)

TRAINED = [*SAME_BITS, *FLOAT_SUMS, *COMPRESSED, *SYNC_BN, *SIXTEEN_BITS]
# --deterministic must come before a process's first op, so the jobs that have it come first.
JOBS = [*REFERENCES.values(), *TRAINED, ONE_GROUP, *COUNTED.values(), ONE_FUSED_BATCH_NORM]
