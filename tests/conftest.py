import functools
import gc
import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "SAMESTEP_TEST_CARDS" not in os.environ:  # Only `make test-gpu` uses a machine's cards.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import hypothesis
import keras
import pytest
import tensorflow as tf
from tensorflow.python.framework import config as tf_config

pytest.register_assert_rewrite("tests.support")

from official import files  # noqa: E402
from tests.support import layouts  # noqa: E402
from tests.support.release import extract  # noqa: E402

gc.set_threshold(100_000)  # As the command line does.
# Tests that run in this process share one TensorFlow, which can be set up only once.
tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(2)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
tf.constant(0)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_cache = functools.wraps(files.cache_folder)(lambda: tmp_path / "cache")
    monkeypatch.setattr(files, "cache_folder", own_cache)
    yield
    keras.config.set_dtype_policy("float32")
    tf_config.disable_op_determinism()  # With it, XLA would refuse the next test's max pooling.


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects, and before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Tests that share the layouts' launches, or a module, stay in one of xdist's processes."""
    launching = [item for item in items if "observed" in item.fixturenames]
    quiet = [item for item in items if item.get_closest_marker("quiet")]
    for item in launching + quiet:
        item.add_marker("slow")
    for item in items:
        group = "layouts" if item in launching else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))
    # The launches take longest, so they start first.
    items.sort(key=lambda item: item not in launching)


@pytest.fixture(scope="session")
def observed(tmp_path_factory):
    """`observed(layout)` is what the scenarios saw in that layout. Each is launched only once."""
    return layouts.Launches(tmp_path_factory.mktemp("layouts")).observed


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`release("0.3.0")` is a folder that holds the package `official` of that release."""
    return functools.cache(lambda version: extract(version, tmp_path_factory.mktemp("release")))
