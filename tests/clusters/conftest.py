from tests.distribute.conftest import undisturbed  # noqa: F401
