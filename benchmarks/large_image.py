"""Predicts an 8,000 x 8,000 image with a U-Net: `python -m benchmarks.large_image RUN IMAGE`.

The targets: under 3 GB, and no seams. The input repeats a square of IMAGE, out of step with the
tiles. So without seams, all repeats away from the border get the same mask.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import run_model

SIDE, PERIOD = 8000, 320
MOST_DIFFERENT = 1e-5  # Rounding may tip a pixel between two classes that are tied.


def main(run: str, image: str) -> int:
    with tempfile.TemporaryDirectory() as name:
        large, repeats = Path(name, "large.png"), SIDE // PERIOD
        square = np.asarray(Image.open(image).convert("RGB").resize((PERIOD, PERIOD)))
        Image.fromarray(np.tile(square, (repeats, repeats, 1))).save(large, compress_level=1)
        copy = Path(shutil.copytree(run, Path(name, "run")))
        done = run_model("unet", "--mode", "predict", "--inputs", large, "--model_dir", copy)
        [prediction] = json.loads((copy / "predictions.json").read_text())
        mask = np.asarray(Image.open(prediction["mask"]))
    inner = mask.reshape(repeats, PERIOD, repeats, PERIOD)[1:-1, :, 1:-1]
    different = np.count_nonzero(inner != inner[:1, :, :1])
    print(
        f"{done.seconds:.0f} s, {done.peak_megabytes:.0f} MB, {len(np.unique(inner[0, :, 0]))} "
        f"classes; {different} of {inner.size:,} pixels differ between repeats"
    )
    return int(done.peak_megabytes >= 3000 or different > MOST_DIFFERENT * inner.size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a U-Net's --model_dir")
    parser.add_argument("image", help="a picture in which it finds several classes")
    sys.exit(main(**vars(parser.parse_args())))
