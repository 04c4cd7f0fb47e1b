"""python -m benchmarks.buckets PHOTOS

It needs two cores: one for what is measured, and one for the server and the proxy.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import input as input_benchmark
from benchmarks.buckets import proxy, server
from benchmarks.buckets.proxy import Proxy
from benchmarks.buckets.server import Server

SECONDS_A_REQUEST = 0.03
NUM_IMAGES = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures training from a bucket.")
    parser.add_argument("photos", type=Path, help="A folder of JPEG photographs.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workers", type=int, nargs="*", default=[2, 4])
    arguments = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:])  # The server and the proxy inherit it.
    with tempfile.TemporaryDirectory() as temporary, server.running() as store:
        os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
        folders = write_data(arguments.photos, Path(temporary))
        urls = {kind: store.upload(folder, kind) for kind, folder in folders.items()}
        for kind in folders if arguments.rounds else ():
            report_speed(store, kind, folders[kind], urls[kind], cores[0], arguments.rounds)
        os.sched_setaffinity(0, cores)
        for kind, folder in folders.items():
            for workers in arguments.workers:
                report_bytes(store, kind, folder, urls[kind], workers)


def write_data(photos: Path, scratch: Path) -> dict[str, Path]:
    """The same images as files and as TFRecords. Each ends in its number, so none is a copy."""
    originals = sorted(photos.glob("*.[jJ][pP]*[gG]"))[:200]
    resized = input_benchmark.write_photos(
        originals, scratch / "resized", input_benchmark.IMAGENET_SIDE
    )
    paths = []
    for number in range(NUM_IMAGES):
        split = "val" if number < 32 else "train"
        paths.append(scratch / "files" / split / str(number % 2) / f"{number}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(resized[number % len(resized)].read_bytes() + b"%d" % number)
    (scratch / "records").mkdir()
    for shard in range(8):
        name = f"train-{shard:05}-of-00008"
        input_benchmark.write_shard(paths[32 + shard :: 8], scratch / "records" / name)
    input_benchmark.write_shard(paths[:32], scratch / "records/validation-00000-of-00001")
    return {"files": scratch / "files", "records": scratch / "records"}


def report_speed(store: Server, kind: str, folder: Path, url: str, core: int, rounds: int) -> None:
    with proxy.running(store.port) as distant:
        distant.seconds = SECONDS_A_REQUEST
        reading = [sys.executable, "-m", "benchmarks.buckets.reading", folder, url, rounds]
        command = ["taskset", "--cpu-list", str(core), *map(str, reading)]
        output = subprocess.check_output(command, env=os.environ | store.environment(distant.port))
    from_disk, from_bucket = json.loads(output)
    ratios = [ours / disks for ours, disks in zip(from_bucket, from_disk, strict=True)]
    low, median, high = statistics.quantiles(ratios)
    print(
        f"{kind}: {statistics.median(from_bucket):.0f} examples/s from the bucket, "
        f"{statistics.median(from_disk):.0f} from disk: {median:.2f} ({low:.2f} to {high:.2f})",
        flush=True,
    )


def report_bytes(store: Server, kind: str, folder: Path, url: str, workers: int) -> None:
    """Each worker has a proxy of its own, which counts all that a run of one epoch fetches."""
    total = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    with tempfile.TemporaryDirectory() as scratch:
        for run in ("first", "second"):  # The second finds the index of records in the cache.
            with contextlib.ExitStack() as stack:
                proxies = [stack.enter_context(proxy.running(store.port)) for _ in range(workers)]
                train(store, url, proxies, Path(scratch, run))
            most = max(sum(r.answered_bytes for r in each.requests) for each in proxies)
            share = most / total * workers
            print(f"{kind}, {run} run: one of {workers} workers fetches {share:.2f}/N", flush=True)


def train(store: Server, url: str, proxies: list[Proxy], model_dir: Path) -> None:
    flags = ["--resnet_size=20", "--image_size=32", "--batch_size=128", "--train_epochs=1"]
    command = [sys.executable, "-m", "official.resnet", *flags, "--data_dir", url]
    cluster = {"worker": [f"127.0.0.1:{server.free_port()}" for _ in proxies]}
    processes = []
    for index, own in enumerate(proxies):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        variables = {"TF_CONFIG": config, "XDG_CACHE_HOME": f"{model_dir.parent}/cache{index}"}
        environment = os.environ | store.environment(own.port) | variables
        processes.append(
            subprocess.Popen(
                [*command, "--model_dir", str(model_dir)],
                env=environment,
                stdout=subprocess.DEVNULL,
            )
        )
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit(f"This failed: {' '.join(command)}")


if __name__ == "__main__":
    main()
