"""What ten times as many image files cost: `python -m benchmarks.many_files`.

The targets: at most ten times the start-up, 300 MB more memory, and the same time a step.
"""

import argparse
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import run_model

CLASSES, STEPS = 100, 30
SAME_STEP = 1.1  # Repeats of one run differ by less than this.


def write_files(root: Path, count: int) -> None:
    """Within a class, the files show one picture, and differ in a comment."""
    for split, each in (("train", count // CLASSES), ("val", 1)):
        for label in range(CLASSES):
            folder = root / split / f"class_{label}"
            folder.mkdir(parents=True)
            pixels = np.random.RandomState(label).randint(0, 256, (32, 32, 3), np.uint8)
            picture = io.BytesIO()
            Image.fromarray(pixels).save(picture, "JPEG", comment="#" * 12)
            for index in range(each):
                comment = f"{split:5}{index:07}".encode()
                content = picture.getvalue().replace(b"#" * 12, comment)
                (folder / f"image_{index}.jpg").write_bytes(content)


def measure(count: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as name:
        data, run = Path(name, "data"), Path(name, "run")
        write_files(data, count)
        flags = ["--max_train_steps", str(STEPS), "--log_every_steps", "1"]
        done = run_model("resnet", "--data_dir", data, "--model_dir", run, *flags)
        speed = json.loads((run / "results.json").read_text())["train_examples_per_second"]
    start = next(seconds for seconds, line in done.lines if line.startswith("step 1 "))
    print(
        f"{count:>7,} files: first step after {start:.1f} s, "
        f"{done.peak_megabytes:.0f} MB, {128_000 / speed:.0f} ms a step"
    )
    return start, done.peak_megabytes, 1 / speed


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    few, many = measure(50_000), measure(500_000)
    met = many[0] <= 10 * few[0] and many[1] <= few[1] + 300 and many[2] <= SAME_STEP * few[2]
    print("The targets are met." if met else "A target is missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
