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


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    """The layouts are launched behind the plain tests. Tests with time-outs get a quiet machine."""

    def is_thorough(item):
        return item.get_closest_marker("thorough")

    def turn(item):
        return 2 if item.get_closest_marker("quiet") else int("observed" in item.fixturenames)

    if not os.environ.get("THOROUGH"):
        config.hook.pytest_deselected(items=list(filter(is_thorough, items)))
        items[:] = [item for item in items if not is_thorough(item)]
    items.sort(key=turn)
    for item in filter(turn, items):
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def launches(request, tmp_path_factory):
    asked = (getattr(item, "callspec", None) for item in request.session.items)
    wanted = {spec.params.get("layout") for spec in asked if spec}
    with layouts.Launches(tmp_path_factory.mktemp("layouts")) as launches:
        for name in filter(wanted.__contains__, layouts.ALL):
            launches.start(name)
        yield launches


@pytest.fixture(scope="session")
def observed(launches):
    """`observed(layout)` is what the scenarios saw in that layout. Each is launched only once."""
    return launches.observed


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the package `official` of 0.2.0."""
    return extract(tmp_path_factory.mktemp("release"))
