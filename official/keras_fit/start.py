"""A worker's process, as `python start.py FOLDER`. Its parent has just written that private folder.

It is run by its path, so that it can take its parent's `sys.path` before it imports Samestep.
"""

import json
import pickle
import sys
from pathlib import Path


def main() -> None:
    folder = Path(sys.argv[1])
    sys.path[:] = json.loads((folder / "path.json").read_text())
    from official.command import process
    from official.distribute import exits, launcher

    def serve() -> None:
        process.load_tensorflow_quietly()
        with process.loading_quietly():
            from official.keras_fit import joining
        joining.serve(folder / "socket", pickle.loads((folder / "layout.pickle").read_bytes()))

    process.collect_garbage_rarely()
    exits.launchers_folders.append(folder)
    launcher.follow_launcher()
    exits.run_main(serve)


if __name__ == "__main__":
    main()
