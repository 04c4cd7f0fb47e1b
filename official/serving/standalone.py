"""The Python file beside an export of an image model. It does what is left to the caller."""

import inspect
import pprint
import types
from typing import Any

from official.errors import UserError
from official.serving import examples, read_image
from official.training.serving import Serving, Standalone

_PLACEHOLDER = "PARAMETERS: dict[str, Any] = {}"


def parameters(serving: Serving, steps: Standalone | None) -> dict[str, Any]:
    """What the file gets as `PARAMETERS`. `steps` is None if the export holds them itself."""
    for_reading: dict[str, Any] = {}
    if examples.takes_usual_images(serving):
        for_reading["decoded_channels"] = serving.input.shape[-1] or 3
        if scale := serving.facts.get("pixel_range"):
            for_reading["black_and_white_of_deeper_images"] = list(scale)
    return for_reading | dict(steps.parameters if steps else {})


def source(serving: Serving, steps: Standalone | None) -> str | None:
    """Returns the file's text, or None if nothing is left to the caller."""
    reads_files = examples.takes_usual_images(serving)
    if steps is None and not reads_files:
        return None
    module = steps.module if steps else read_image
    lines = inspect.getsource(module).splitlines()
    places = [number for number, line in enumerate(lines) if line.startswith(_PLACEHOLDER)]
    if len(places) != 1:
        raise UserError(f"{module.__file__} must have the line `{_PLACEHOLDER}`, once.")
    values = pprint.pformat(parameters(serving, steps), sort_dicts=False)
    lines[places[0]] = f"PARAMETERS = {values}"
    if steps and reads_files:
        imports = ["from pathlib import Path", "import numpy as np", "from PIL import Image"]
        imports.append("from PIL import ImageOps")
        missing = [line for line in imports if line not in lines]
        lines[places[0] : places[0]] = [*missing, ""] if missing else []
        lines += ["", "", *inspect.getsource(read_image.read_image).splitlines()]
    return "\n".join(lines) + "\n"


def load(text: str) -> types.ModuleType:
    """Runs what `source` has just returned, so that the check is of the very file."""
    module = types.ModuleType("standalone")
    exec(text, vars(module))
    return module
