"""Says early if a flag needs a library that is not installed."""

import importlib.util

from official.errors import UserError
from official.training.settings import Settings

# For a flag and its value: the extra, and the modules that it brings.
_NEEDS = {
    ("export_format", "onnx"): ("export", ["tf2onnx", "onnxruntime"]),
    ("export_format", "litert"): ("export", ["ai_edge_litert"]),
    ("tracker", "mlflow"): ("mlflow", ["mlflow"]),
    ("tracker", "wandb"): ("wandb", ["wandb"]),
}


def check_installed(settings: Settings) -> None:
    for (flag, value), (extra, modules) in _NEEDS.items():
        if getattr(settings, flag) == value:
            for module in modules:
                spec = importlib.util.find_spec(module)
                if spec is None or spec.origin is None:  # A mere folder of that name has none.
                    raise UserError(
                        f"--{flag} {value} needs {module}. In Samestep's checkout, run: "
                        f'pip install ".[{extra}]"'
                    )
