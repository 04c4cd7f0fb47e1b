"""What Python programs stored with each release works with today's code."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

# These register their layers, before any test that undoes what it registers can import them.
import official.resnet.model
import official.unet.model  # noqa: F401
from official import api
from official.run.checkpoints import Checkpoints, decode
from tests.released import programs, store
from tests.support import processes, run
from tests.support.processes import PYTHON
from tests.support.release import every_release, since, since_0_3

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
FITS = [
    (version, program)
    for program, first in store.PROGRAMS.items()
    if program.startswith("fit_")
    for version in since(first)
]


def take(version, program):
    """Puts the stored run into `run`, and returns what its release reached by resuming it."""
    shutil.copytree(HERE / version / program, ".", dirs_exist_ok=True)
    return json.loads(Path("resumed.json").read_text())


@every_release
def test_a_supervised_run_evaluates_predicts_exports_and_resumes(version):
    resumed = take(version, "supervised")
    task = programs.supervised_task()
    classes = api.running.settings_class(task), task
    stored = json.loads(Path("run/results.json").read_text())
    assert run(classes, "--mode eval --model_dir run")["eval"] == pytest.approx(stored["eval"])

    arrays, _ = decode(Checkpoints(Path("run")).read())
    weights = {name.removeprefix("model/net/"): array for name, array in arrays.items()}
    hidden = np.tanh(programs.X @ weights["hidden/kernel"] + weights["hidden/bias"])
    expected = hidden @ weights["head/kernel"] + weights["head/bias"]
    assert api.load("run", task)(programs.X[0])["outputs"] == pytest.approx(expected[0], rel=1e-4)
    run(classes, "--mode export --model_dir run --export_dir shipped")
    exported = tf.saved_model.load("shipped")
    np.testing.assert_allclose(exported.serve(programs.X), expected, rtol=1e-4, atol=1e-6)

    results = run(classes, "--model_dir run")
    assert results["step"] == resumed["step"]
    assert results["eval"] == pytest.approx(resumed["eval"], rel=1e-4)


@pytest.mark.parametrize(("version", "program"), FITS)
def test_a_fit_that_was_stopped_in_mid_epoch_resumes(version, program):
    resumed = take(version, program)
    reached = getattr(programs, program)()
    assert reached["weights"] == pytest.approx(resumed["weights"], rel=1e-3, abs=1e-5)
    assert reached["history"].keys() == resumed["history"].keys()
    for name, values in resumed["history"].items():
        assert reached["history"][name] == pytest.approx(values, rel=1e-3)


@since_0_3
def test_the_weights_of_a_stored_fit_load(version):
    take(version, "fit_dataset")
    model = programs.network()
    model.load_weights("run/model.weights.h5")
    arrays, _ = decode(Checkpoints(Path("run")).read())
    group = "variable" if version == "0.3.0" else "model"
    np.testing.assert_equal(model.get_weights(), [arrays[f"{group}/{i}"] for i in range(4)])


SAVE_AS_RELEASED = """
import keras, numpy as np
from official.{model} import model
assert "release" in model.__file__
keras.utils.set_random_seed(0)
network = model.build{arguments}
network.save("{model}.keras")
np.savez("{model}.npz", *network.get_weights())
np.save("{model}.npy", network(np.ones([1, 8, 8, 3], np.float32)))
"""


@every_release
def test_keras_files_of_resnet_and_the_u_net_load_side_by_side(release, version):
    models = {"resnet": (20, 3), "unet": (3, 2, 1, 4)}
    program = "".join(SAVE_AS_RELEASED.format(model=m, arguments=a) for m, a in models.items())
    Path("save.py").write_text(program)
    done = processes.finish(PYTHON, "save.py", env={"PYTHONPATH": str(release(version))})
    assert done.status == 0, done.output
    for model in models:
        network = keras.saving.load_model(f"{model}.keras")
        np.testing.assert_equal(network.get_weights(), list(np.load(f"{model}.npz").values()))
        # The two processes have other kernels. A sum near zero has the rounding of its terms.
        outputs, expected = network(np.ones([1, 8, 8, 3], np.float32)), np.load(f"{model}.npy")
        np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
