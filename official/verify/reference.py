"""Short portable runs of our models, whose results every x86-64 machine should reproduce."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from official import files
from official.errors import UserError

from . import runs

PATH = Path(__file__).with_name("reference.json")
FORMAT_VERSION = 1
SHARED_FLAGS = "--portable --num_gpus 0"
# Each takes a few steps on its embedded data, and then evaluates.
RUNS = {
    "official.mnist": "--batch_size 32 --max_train_steps 4",
    "official.resnet": "--image_size 16 --batch_size 24 --bn_group_size 8 --max_train_steps 4",
    "official.unet": (
        "--depth 2 --base_filters 4 --batch_size 4 --elastic 2 --flip both --rotation 10 "
        "--intensity 0.1 --learning_rate 2e-3 --class_weights= --max_train_steps 4"
    ),
    "official.detr": "--image_size 32 --batch_size 4 --augment --dropout 0.1 --max_train_steps 4",
}
_LIBRARIES = ("tensorflow", "keras", "numpy", "scipy", "pillow")


@dataclasses.dataclass(frozen=True)
class Outcome:
    weights_sha256: str
    eval: dict[str, float]  # The loss and the metrics, to the last digit.

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        results = json.loads((folder / "results.json").read_text())
        figures = {k: v for k, v in results["eval"].items() if isinstance(v, int | float)}
        return cls(results["weights_sha256"], figures)


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return libraries | {"C library": " ".join(platform.libc_ver())}


def read() -> dict[str, Any]:
    """Returns the "versions" of the libraries, and for each module its "runs" entry."""
    return json.loads(PATH.read_text())


def stored_outcome(module: str) -> Outcome:
    entry = read()["runs"][module]
    return Outcome(entry["weights_sha256"], entry["eval"])


def write(outcomes: Mapping[str, Outcome]) -> None:
    entries = {
        module: {"flags": f"{SHARED_FLAGS} {RUNS[module]}", **vars(outcome)}
        for module, outcome in outcomes.items()
    }
    content = {"format_version": FORMAT_VERSION, "versions": versions(), "runs": entries}
    files.write_json(PATH, content)


def reproduce(module: str) -> Outcome:
    """Does the reference run of `module` on this machine."""
    with files.temporary_folder() as folder:
        flags = [*SHARED_FLAGS.split(), *RUNS[module].split(), f"--model_dir={folder}"]
        status, errors = runs.launch(module, flags)
        if status:
            raise UserError(f"{module} fails:\n{runs.error_message(errors)}")
        return Outcome.of_run(Path(folder))


def check(only_module: str | None = None) -> bool:
    """Prints a row for each run, and returns whether all are reproduced."""
    if only_module and only_module not in RUNS:
        raise UserError(f"{only_module} has no reference. These have: {', '.join(RUNS)}.")
    print(f"{'model':<18}{'reference':<18}{'this machine':<18}{'bits':<10}evaluation")
    all_same = True
    for module in [only_module] if only_module else RUNS:
        expected, found = stored_outcome(module), reproduce(module)
        hashes = [outcome.weights_sha256 for outcome in (expected, found)]
        bits = "same" if hashes[0] == hashes[1] else "DIFFERS"
        evaluation = "same" if found.eval == expected.eval else "DIFFERS"
        print(f"{module:<18}{hashes[0]:<18.16}{hashes[1]:<18.16}{bits:<10}{evaluation}", flush=True)
        all_same &= found == expected
    print("\nThis machine reproduces the reference." if all_same else f"\n{_explain()}")
    return all_same


def _explain() -> str:
    here = versions()
    unlike = [
        f"{name} {here[name]} in place of {version}"
        for name, version in read()["versions"].items()
        if here[name] != version
    ]
    if not unlike:
        return "This machine gives other bits with the same versions. Please report its processor."
    return (
        f"The reference holds for one set of versions, and this machine has {', '.join(unlike)}. "
        "`make setup` installs those of the Python libraries."
    )


if __name__ == "__main__":
    purpose = "Rewrites reference.json, after a change that is meant to change the bits."
    argparse.ArgumentParser(description=purpose).parse_args()
    write({module: reproduce(module) for module in RUNS})
