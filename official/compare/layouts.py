"""Times a model's own command in each layout, with the same global batch."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from official import files
from official.distribute import cards, launcher
from official.errors import RunError, UserError, printable
from official.outputs import timing
from official.outputs.timing import Request, Timing
from official.verify import runs

_TITLES = ("examples/s", "speed-up", "scaling", "computing", "all-reduce", "input", "first step")


def default_replicas() -> str:
    """Powers of two, and all GPUs."""
    most = max(launcher.count_gpus() if cards.has_nvidia_card() else 0, 2)
    counts = {min(2**power, most) for power in range(1, most.bit_length() + 1)}
    return ",".join(map(str, sorted(counts)))


def compare(
    module: str, flags: Sequence[str], layouts: Mapping[str, Sequence[str]], seconds: float
) -> bool:
    """Prints a row for each layout, and returns whether all have run."""
    try:
        baseline = _time(module, [*flags, "-ds", "one_device"], seconds)
    except RunError as error:
        raise UserError(f"{module} cannot be timed on one device:\n{error}") from None
    print(f"{module}: batches of {baseline.batch_size}, on {baseline.device}\n")
    _print_row("layout", _TITLES)
    _print_row("one_device", _cells(baseline, baseline))

    failures = []
    for name, layout_flags in layouts.items():
        if name == "one_device":
            continue
        try:
            cells = _cells(_time(module, [*flags, *layout_flags], seconds), baseline)
        except RunError as error:
            failures.append(f"{name}: {error}")
            cells = ["FAILED"]
        _print_row(name, cells)

    if baseline.device == "CPU":
        cores = len(os.sched_getaffinity(0))
        print(
            f"\nAll layouts share the same {cores} cores, so this shows what each strategy costs."
        )
    for failure in failures:
        print(f"\n{printable(failure)}")
    return not failures


def _time(module: str, flags: Sequence[str], seconds: float) -> Timing:
    with files.temporary_folder() as folder:
        path = Path(folder, "timing.json")
        request = json.dumps(vars(Request(str(path), time.time(), seconds)))
        command = [*flags, f"--model_dir={folder}/run"]
        status, errors = runs.launch(module, command, {timing.VARIABLE: request})
        if path.exists():
            return Timing(**json.loads(path.read_text()))
    if status:
        raise RunError(runs.error_message(errors))
    raise RunError(
        "It ended too soon.",
        advice="Give it more epochs. It must start with `cli.main` or `api.main`, or call "
        "`api.fit`.",
    )


def _cells(found: Timing, baseline: Timing) -> list[str]:
    speed_up = found.examples_per_second / baseline.examples_per_second
    all_reduce = found.all_reduce_part
    return [
        f"{found.examples_per_second:,.1f}",
        f"{speed_up:.2f}",
        f"{speed_up / found.replicas:.0%}",
        f"{1 - found.input_part - (all_reduce or 0):.0%}",
        "-" if all_reduce is None else f"{all_reduce:.0%}",
        f"{found.input_part:.0%}",
        f"{found.first_step_seconds:.1f} s",
    ]


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"{name:<26}" + "".join(f"{cell:>12}" for cell in cells), flush=True)
