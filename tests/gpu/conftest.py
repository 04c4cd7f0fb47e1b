import pytest

from tests.gpu import plan
from tests.gpu.launches import Launches


def _jobs_of(item):
    """The jobs that a test takes as parameters, unless it will be skipped."""
    if any(mark.args[0] for mark in item.iter_markers("skipif")) or not hasattr(item, "callspec"):
        return []
    return [value for value in item.callspec.params.values() if isinstance(value, plan.Job)]


@pytest.fixture(scope="session")
def seen(request, tmp_path_factory):
    """`seen(job)` is what happened in a job, which must be one of the test's parameters."""
    items = [item for item in request.session.items if "seen" in item.fixturenames]
    wanted = {job for item in items for job in _jobs_of(item)}
    with Launches(tmp_path_factory.mktemp("gpus"), wanted) as launches:
        yield launches.seen


def pytest_make_parametrize_id(val):
    return val.name if isinstance(val, plan.Job) else None
