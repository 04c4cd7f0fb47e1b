import pytest

from tests.support import run, slow_toy


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The hash of the slow toy on one device, with nothing going wrong."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("undisturbed"))
        patch.setattr("official.run.checkpoints.Checkpoints.save", lambda *_: None)
        return run((slow_toy.SlowSettings, slow_toy.load_task()), slow_toy.FLAGS)["weights_sha256"]
