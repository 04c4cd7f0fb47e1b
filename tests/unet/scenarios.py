"""The U-Net's run in each layout."""

import numpy as np

from tests.datasets.writers import save

TINY = "--depth 1 --base_filters 4 --crop_size 16 --tile_size 16"


def write_pairs(folder, count=9, seed=0):
    """Bright pixels are class 1. Sizes differ, and a very uneven part of each mask is ignored."""
    random = np.random.RandomState(seed)
    for index in range(count):
        image = random.randint(0, 256, (14 + index, 21), np.uint8)
        mask = np.uint8(image > 127)
        mask[: 3 * index] = 255 if index < 7 else mask[: 3 * index]
        save(folder / f"images/{index}.png", image)
        save(folder / f"masks/{index}.png", mask)


def observe(series):
    if not series.has_models:
        return {}
    series.process_group.on_chief(lambda: write_pairs(series.folder / "pairs"))
    flags = "--deterministic -bs 5 --micro_batch_size 2 -te 4 --class_weights 0.3,1.7"
    flags += " --zoom 1.5 --rare_crops 0.5 --tta_flip"
    return {"unet": series.job("unet", "unet", "--data_dir", series.folder / "pairs", TINY, flags)}
