"""Runs exports as a user would who has only their runtime, NumPy and Pillow.

`python elsewhere.py BLOCKED,MODULES FOLDER EXPORT...` runs each export on the images in FOLDER,
with the Python that its JSON names, and writes the outputs to EXPORT.IMAGE.npz.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np


def load(path):
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()
    import keras

    model = keras.saving.load_model(path)

    def call(images):
        outputs = keras.tree.map_structure(np.asarray, model(images))
        return outputs if isinstance(outputs, dict) else {"logits": outputs}

    return call


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
    for export in map(Path, sys.argv[3:]):
        described = json.loads(Path(f"{export}.json").read_text())
        [(name, spec)] = described["inputs"].items()
        steps = runpy.run_path(export.with_name(described["preprocessing"]["python"]))
        model = load(export)
        for file in Path(sys.argv[2]).iterdir():
            image = steps["read_image"](file)
            pixels = steps["preprocess"](image) if "preprocess" in steps else image
            outputs = model(**{name: pixels[None].astype(spec["dtype"])})
            assert outputs.keys() == described["outputs"].keys()
            outputs = {key: rows[0] for key, rows in outputs.items()}
            if "postprocess" in steps:
                outputs = steps["postprocess"](outputs, image)
            np.savez(f"{export}.{file.name}.npz", **outputs)
