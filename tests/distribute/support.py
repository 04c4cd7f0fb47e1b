"""Starts and disturbs the slow toy."""

import json
from pathlib import Path

from tests.support import processes, slow_toy

TOY = (processes.PYTHON, "-m tests.support.slow_toy", slow_toy.FLAGS, "--model_dir run")


def reading(use, worker, folder=Path()):
    """Waits until that worker reads an example for that use, and returns its process id."""
    note = folder / f"{use}-{worker}"
    note.unlink(missing_ok=True)
    found = []
    assert processes.until(
        lambda: found.append(note.exists() and note.read_text()) or found[-1], 60
    )
    return int(found[-1])


def final_hash(folder=Path()):
    return json.loads((folder / "run/results.json").read_text())["weights_sha256"]
