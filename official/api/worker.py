"""A process that `api.run` starts, as `python worker.py FOLDER [flags]`.

It is run by its path, since importing its package would load TensorFlow before that is set up. The
only pickles that it reads are those that its parent has just put into a private folder.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any


def main() -> None:
    folder = Path(sys.argv.pop(1))
    sys.path[:] = json.loads((folder / "path.json").read_text())
    from official import files
    from official.command import cli
    from official.distribute import exits

    def receive(name: str) -> Any:
        return pickle.loads((folder / f"{name}.pickle").read_bytes())

    exits.launchers_folders.append(folder)
    cli.main(
        receive("settings"),
        lambda: receive("task"),
        lambda results: files.write_json(folder / "results.json", results),
    )


if __name__ == "__main__":
    main()
