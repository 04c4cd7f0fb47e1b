"""Runs a SavedModel in a process that cannot import Samestep."""

import numpy as np

from tests.support import processes

PROGRAM = """
import sys
sys.modules["official"] = None
import numpy as np, tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1])
outputs = loaded.signatures["serving_default"](images=tf.constant(np.load("images.npy")))
np.savez("outputs.npz", **{k: np.array(v.numpy().tolist()) for k, v in outputs.items()})
"""


def serve(export_dir, images, folder):
    np.save(folder / "images.npy", images)
    (folder / "serve.py").write_text(PROGRAM)
    done = processes.finish(processes.PYTHON, "serve.py", export_dir, cwd=folder)
    assert done.status == 0, done.output
    return dict(np.load(folder / "outputs.npz"))
