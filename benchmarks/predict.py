"""`api.load` beside PyTorch with transformers: ResNet-50 on 200 photographs, decoding included.

Each side loads its model in a process of its own, and warms up. They then take turns. PyTorch gets
the fastest of its settings, and decodes on threads while its model runs, as Samestep does.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

MODEL = "microsoft/resnet-50"
PHOTOGRAPHS = 200
_BATCH_SIZES = (1, 4, 8, 32)
_WARM_UP = 32  # Photographs.

Classify = Callable[[Sequence[Path]], list[int]]  # From files to their likeliest classes.


def samestep() -> dict[str, Classify]:
    from official import api

    predictor = api.load(MODEL)
    return {"api.load": lambda paths: [found["top"][0]["index"] for found in predictor(paths)]}


def pytorch(compiles: bool = False) -> dict[str, Classify]:
    import torch
    import transformers
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    model = transformers.ResNetForImageClassification.from_pretrained(MODEL).eval()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = model.to(device, memory_format=torch.channels_last)
    if compiles:
        model = torch.compile(model, dynamic=False, options={"freezing": True})

    def read(paths: Sequence[Path]) -> Any:
        images = [Image.open(path).convert("RGB") for path in paths]
        pixels = processor(images, return_tensors="pt")["pixel_values"]
        return pixels.contiguous(memory_format=torch.channels_last)

    def classify(size: int, paths: Sequence[Path]) -> list[int]:
        batches = [paths[start : start + size] for start in range(0, len(paths), size)]
        with ThreadPoolExecutor(1) as reader, torch.no_grad():
            logits = [model(pixels.to(device)).logits for pixels in reader.map(read, batches)]
        return torch.cat(logits).argmax(1).tolist()

    sizes = (8,) if compiles else _BATCH_SIZES  # Each size would take a minute to compile.
    return {f"batches of {size}": functools.partial(classify, size) for size in sizes}


SIDES: dict[str, Callable[[], dict[str, Classify]]] = {
    "samestep": samestep,
    "eager": pytorch,
    "compiled": functools.partial(pytorch, compiles=True),
}


def timed(classify: Classify, paths: Sequence[Path]) -> tuple[float, list[int]]:
    started = time.perf_counter()
    classes = classify(paths)
    return time.perf_counter() - started, classes


def serve(side: str, paths: Sequence[Path]) -> None:
    """Prints the setting that it takes, and then a round's result for each line that it reads."""
    settings = SIDES[side]()
    seconds = {}
    for name, classify in settings.items():
        classify(paths[:_WARM_UP])
        seconds[name], _ = timed(classify, paths[:_WARM_UP])
    fastest = min(seconds, key=seconds.__getitem__)
    print(fastest, flush=True)
    for _ in sys.stdin:
        print(json.dumps(timed(settings[fastest], paths)), flush=True)


def compare(arguments: argparse.Namespace) -> None:
    def answer(worker: "subprocess.Popen[str]") -> str:
        assert worker.stdout
        return worker.stdout.readline().strip() or sys.exit("One side has failed; see above.")

    with contextlib.ExitStack() as stack:
        workers, settings = {}, {}
        for side in ("samestep", *arguments.peers):
            python = sys.executable if side == "samestep" else arguments.peer_python
            command = [python, "-m", "benchmarks.predict", arguments.folder, "--side", side]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[side] = stack.enter_context(worker)
            settings[side] = answer(worker)

        seconds: dict[str, list[float]] = {side: [] for side in workers}
        classes = {}
        for _, (side, worker) in itertools.product(range(arguments.repeats), workers.items()):
            print(file=worker.stdin, flush=True)
            duration, classes[side] = json.loads(answer(worker))
            seconds[side].append(duration)

    for side, durations in seconds.items():
        ratios = sorted(a / b for a, b in zip(durations, seconds["samestep"], strict=True))
        agreed = sum(a == b for a, b in zip(classes[side], classes["samestep"], strict=True))
        print(
            f"{side}, {settings[side]}: {PHOTOGRAPHS / statistics.median(durations):.1f} images/s; "
            f"Samestep is {statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to "
            f"{ratios[-1]:.2f}), and has the same class for {agreed}"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.predict", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="of JPEG files, which are repeated if there are too few")
    add("--peers", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add("--peer_python", default=sys.executable, help="one with torch and transformers")
    add("--repeats", type=int, default=5)
    add("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    files = sorted(arguments.folder.glob("*.jpg"))
    if not files:
        parser.error(f"{arguments.folder} has no .jpg files")
    if arguments.side:
        serve(arguments.side, list(itertools.islice(itertools.cycle(files), PHOTOGRAPHS)))
    else:
        compare(arguments)


if __name__ == "__main__":
    main()
