"""How much later than a bare `import tensorflow` MNIST's first step ends, taking turns."""

import statistics

from benchmarks.speed import trial
from benchmarks.speed.cases import OURS, Case

REPEATS = 5


def first_step_seconds() -> float:
    with trial.Trial(Case("mnist", OURS, "one_device", 1)) as run:
        return run.turn(0)["first_step_seconds"]


def main() -> None:
    pairs = [(trial.bare_import_seconds(), first_step_seconds()) for _ in range(REPEATS)]
    imports, steps = map(statistics.median, zip(*pairs, strict=True))
    gaps = sorted(step - bare for bare, step in pairs)
    print(
        f"The import takes {imports:.1f} s, and the first step ends at {steps:.1f} s: "
        f"{statistics.median(gaps):.1f} s later ({gaps[0]:.1f} to {gaps[-1]:.1f})."
    )


if __name__ == "__main__":
    main()
