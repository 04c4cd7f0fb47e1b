"""Prints how many of ResNet-50's examples a second this process reads, from disk and a bucket.

python -m benchmarks.buckets.reading FOLDER URL ROUNDS
"""

import json
import sys
import time
from pathlib import Path

from benchmarks.input import load_resnet
from official import files
from official.datasets.order import Plan
from official.datasets.pipeline import LocalBatchReader

BATCH_SIZE = 64
BATCHES_TO_WARM_UP = 5
BATCHES_TIMED = 20


def examples_a_second(folder: str, seed: int) -> float:
    files.forget_listings()
    files.list_once(folder)
    source, plan = load_resnet(Path(folder)).train, Plan(BATCH_SIZE, BATCH_SIZE, 1)
    reader = LocalBatchReader(source, plan, replica=0, seed=seed, shuffle=True)
    for _ in range(BATCHES_TO_WARM_UP):
        reader.read()
    started = time.perf_counter()
    for _ in range(BATCHES_TIMED):
        reader.read()
    seconds = time.perf_counter() - started
    reader.rewind()
    return BATCH_SIZE * BATCHES_TIMED / seconds


if __name__ == "__main__":
    *places, rounds = sys.argv[1:]
    turns = [[examples_a_second(place, seed) for place in places] for seed in range(int(rounds))]
    print(json.dumps(list(zip(*turns, strict=True))))
