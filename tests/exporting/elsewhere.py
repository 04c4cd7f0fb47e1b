"""Runs exports as a user would who has only their runtime, NumPy, Pillow and the JSON.

`python elsewhere.py BLOCKED,MODULES [EXPORT IMAGE]...` writes each one's outputs to EXPORT.npz.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def preprocess(file, steps):
    image = Image.open(file).convert("L" if steps["channels"] == "grey" else "RGB")
    method = Image.Resampling[steps.get("interpolation", "bilinear").upper()]
    if side := steps.get("resize_shorter_side"):
        image = image.resize([length * side // min(image.size) for length in image.size], method)
    if sides := steps.get("resize"):
        image = image.resize(sides[::-1], method)
    if sides := steps.get("centre_crop"):
        top, left = (image.height - sides[0]) // 2, (image.width - sides[1]) // 2
        image = image.crop((left, top, left + sides[1], top + sides[0]))
    if background := steps.get("background"):
        is_light = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1]].mean() > 127.5
        image = image if is_light == (background == "light") else ImageOps.invert(image)
    return np.atleast_3d(image)[None]


def run(path, feed):
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, feed), strict=True))
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()(**feed)
    import keras

    outputs = keras.saving.load_model(path)(*feed.values())
    return outputs if isinstance(outputs, dict) else {"logits": outputs}


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
    for export, file in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        described = json.loads(Path(f"{export}.json").read_text())
        [(name, spec)] = described["inputs"].items()
        pixels = preprocess(file, described["preprocessing"]).astype(spec["dtype"])
        outputs = run(Path(export), {name: pixels})
        assert outputs.keys() == described["outputs"].keys()
        np.savez(f"{export}.npz", **outputs)
