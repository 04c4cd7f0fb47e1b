import pytest

from official.keras_fit import pool
from tests.support.processes import require_horovod

LAYOUTS = {
    "one_device": {},
    "mirrored_3": {"num_gpus": 3},
    "workers_2": {"num_workers": 2},
    "workers_3": {"num_workers": 3},
    "horovod_2": {"num_workers": 2, "distribution_strategy": "horovod"},
}


@pytest.fixture(scope="module")
def staying():
    """Calls in one layout share their workers, as under mpirun. Each start takes seconds."""
    started = pool.started

    def started_anew_if_need_be(layout, settings, kind):
        if not all(each.suits(layout, settings) for each in pool._staying):
            pool.dismiss_those_staying()
        return started(layout, settings, kind)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "must_stay", lambda layout: True)
        patch.setattr(pool, "started", started_anew_if_need_be)
        yield
        pool.dismiss_those_staying()


@pytest.fixture(scope="module", params=LAYOUTS)
def flags(request, staying):
    if "horovod" in request.param:
        require_horovod()
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def two(staying):
    return {"num_gpus": 2}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests in one of `LAYOUTS` follow each other, so that its workers start once."""
    layouts = {}
    for item in items:
        layout = item.callspec.params.get("flags") if hasattr(item, "callspec") else None
        if item.path.name == "test_against_keras.py" and layout:
            layouts[item] = list(LAYOUTS).index(layout)
    in_order = iter(sorted(layouts, key=layouts.get))
    items[:] = [next(in_order) if item in layouts else item for item in items]
