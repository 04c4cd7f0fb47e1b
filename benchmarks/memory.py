"""Memory after some steps and after ten times as many: `python -m benchmarks.memory MODEL=FOLDER`.

Each model trains on one device, on real files, with all of its augmentation.
"""

import argparse
from pathlib import Path

from benchmarks.speed import cases, trial

STEPS = {"mnist": 100, "resnet20": 30, "resnet50": 10, "unet": 20, "detr": 15}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("data", nargs="+", metavar="MODEL=FOLDER")
    for model, _, folder in (entry.partition("=") for entry in parser.parse_args().data):
        if model not in STEPS or not (folder and Path(folder).exists()):
            parser.error(f"{model}={folder} needs one of {list(STEPS)}, and a folder that exists")
        flags, data, few = "--augment" * (model == "detr"), Path(folder).absolute(), STEPS[model]
        case = cases.Case(model, cases.OURS, "one_device", 1, data_dir=str(data), flags=flags)
        with trial.Trial(case) as run:
            memory = run.megabytes(10 * few)
        peaks = (f"{max(memory[:n]):,.0f} MB in {n:,} steps" for n in (few, 5 * few, 10 * few))
        print(f"{model}: {', '.join(peaks)}", flush=True)


if __name__ == "__main__":
    main()
