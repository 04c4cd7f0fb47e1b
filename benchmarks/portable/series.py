"""`python -m benchmarks.portable.series FOLDER RUN...` does those runs, one after the other.

They share a process, because an emulator takes minutes to load TensorFlow.
"""

import importlib
import sys
from pathlib import Path

from official.command import cli, process
from official.settings import flags
from official.training.settings import Settings
from official.verify import reference

# ResNet's blocks start switched off, so their kernels have no gradient until the second step.
_TWO_STEPS = "--use_synthetic_data --image_size 64 --warmup_epochs 0 --max_train_steps 2"
# By name: the module, and its flags. The last two have the wide layers that meet blocking.
RUNS = {module.removeprefix("official."): (module, each) for module, each in reference.RUNS.items()}
RUNS["resnet50"] = "official.resnet", f"--resnet_size 50 --batch_size 2 {_TWO_STEPS}"
RUNS["detr_r50"] = "official.detr", f"--detr_size r50 --batch_size 1 {_TWO_STEPS}"


def run(name: str, folder: Path) -> None:
    module, own_flags = RUNS[name]
    main = importlib.import_module(f"{module}.__main__")
    [settings_class] = [
        value
        for value in vars(main).values()
        if isinstance(value, type) and issubclass(value, Settings)
    ]
    arguments = [*f"{reference.SHARED_FLAGS} {own_flags}".split(), f"--model_dir={folder / name}"]
    given = flags.parse(settings_class, arguments)
    cli.run(settings_class, main.load_task, given, [sys.executable, "-m", module, *arguments])


if __name__ == "__main__":
    process.collect_garbage_rarely()
    try:
        for name in sys.argv[2:]:
            run(name, Path(sys.argv[1]))
    except process.NeedsRestart as need:
        need.restart([sys.executable, *sys.orig_argv[1:]])
