import uuid

import pytest

from benchmarks.buckets import proxy as proxies
from benchmarks.buckets import server as servers
from official import files
from official.files.buckets import lease
from tests.support import require


@pytest.fixture(scope="session")
def server():
    require(servers.program(), "MinIO is not installed: `make minio` needs micromamba")
    with servers.running() as running:
        yield running


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    """All that Samestep asks of the server passes through it, in this process and its children."""
    with proxies.running(server.port) as running:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "AWS_REGION"):
            monkeypatch.delenv(name, raising=False)
        for name, value in server.environment(running.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(lease, "SECONDS_TO_RENEW", 0.4)
        files.forget_listings()
        yield running
        files.forget_listings()


@pytest.fixture
def prefix():
    return uuid.uuid4().hex[:8]


@pytest.fixture
def url(prefix):
    """A folder that no other test uses."""
    return f"s3://{servers.BUCKET}/{prefix}"
