"""Runs a script that calls `api.fit`, as `python -m official.verify.fit_script FLAGS SCRIPT ...`.

Such a script has no command line of ours. So its first fit gets FLAGS, a JSON list, in place of its
own layout and folder, and the script ends after that fit.
"""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from official import api  # noqa: F401  # It sets TensorFlow up, as it would in the script.

# isort: split
import keras

from official import internals
from official.command import quiet_start
from official.keras_fit import methods
from official.keras_fit.settings import HARDWARE, FitSettings
from official.settings import flags


def main() -> None:
    _, flags_as_json, *program = sys.argv
    verifier_flags = flags.parse(FitSettings, json.loads(flags_as_json))
    layout_flags = HARDWARE - {"micro_batch_size"}

    def fit_once(
        fit: Callable[..., Any], model: keras.Model, own_flags: Mapping[str, Any], **arguments: Any
    ) -> NoReturn:
        kept = {name: value for name, value in own_flags.items() if name not in layout_flags}
        fit(model, kept | verifier_flags, **arguments)
        raise SystemExit

    keras.utils.set_random_seed(0)  # Each of the verifier's runs must build the same model.
    with internals.replaced(methods, fit=fit_once):
        quiet_start.run(program)


if __name__ == "__main__":
    main()
