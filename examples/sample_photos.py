"""Makes a small folder of photographs to try Samestep on: `python -m examples.sample_photos OUT`.

It cuts up three public-domain (CC0) photographs that come with scikit-image.
"""

import argparse
import itertools
from pathlib import Path

from PIL import Image
from skimage import data

SURFACES = {"brick": data.brick, "grass": data.grass, "gravel": data.gravel}
SIDE = 64  # Each photograph has 512 x 512 pixels, and so gives 64 pieces.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    for name, load in SURFACES.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        photograph = Image.fromarray(load())
        corners = itertools.product(range(0, photograph.height, SIDE), repeat=2)
        for number, (top, left) in enumerate(corners):
            piece = photograph.crop((left, top, left + SIDE, top + SIDE))
            piece.save(folder / name / f"{number}.png")
    print(f"The photographs are in {folder}")


if __name__ == "__main__":
    main()
