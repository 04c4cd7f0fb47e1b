import os

import pytest

from official.keras_fit import crew
from tests.support.processes import require_horovod

LAYOUTS = {
    "one_device": {},
    "mirrored_2": {"num_gpus": 2},
    "mirrored_3": {"num_gpus": 3},
    "workers_2": {"num_workers": 2},
    "workers_3": {"num_workers": 3},
    "horovod_2": {"num_workers": 2, "distribution_strategy": "horovod"},
    "horovod_3": {"num_workers": 3, "distribution_strategy": "horovod"},
}
USUAL = ["mirrored_3", "workers_2", "horovod_3"]


@pytest.fixture(scope="module")
def staying():
    """Calls in one layout share their workers, as under mpirun. Each start takes seconds."""
    hired = crew.hired

    def hired_anew_if_need_be(layout, settings):
        if not all(each.suits(layout, settings) for each in crew._staying):
            crew.dismiss_those_staying()
        return hired(layout, settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crew, "must_stay", lambda layout: True)
        patch.setattr(crew, "hired", hired_anew_if_need_be)
        yield
        crew.dismiss_those_staying()


@pytest.fixture(scope="module", params=LAYOUTS if os.environ.get("THOROUGH") else USUAL)
def flags(request, staying):
    if "horovod" in request.param:
        require_horovod()
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def two(staying):
    return LAYOUTS["mirrored_2"]
