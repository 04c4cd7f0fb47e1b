"""A bucket behaves as a disk does, through faults too. AWS's own client checks the objects."""

import io
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from official import files
from official.errors import RunError, UserError
from official.files.buckets import client, lease
from official.run.checkpoints import Checkpoints


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_leave_what_they_leave_on_disk(server, proxy, prefix, url, seed):
    rng, folders = random.Random(seed), (Path("disk"), Path(url))
    proxy.faults_every = 40
    with files.locked(folders[0]), files.locked(folders[1]):
        for _ in range(60):
            name = rng.choice(["a", "b c", "sub/é+%41#", "sub/deep/d"])
            content = rng.randbytes(rng.choice([0, 1, 5000]))
            act = rng.choice([files.write_bytes, files.append_bytes, lambda p, _: files.remove(p)])
            for folder in folders:
                act(folder / name, content)
            seen = [files.is_file(f / name) and files.read_bytes(f / name) for f in folders]
            assert seen[0] == seen[1]
    on_disk = {str(p): (folders[0] / p).read_bytes() for p in files.files_below(folders[0])}
    del on_disk[".lock"]
    assert {name: server.read(f"{prefix}/{name}") for name in server.names(prefix)} == on_disk


def test_seeking_and_reading_through_faults(server, proxy, prefix, url):
    rng = random.Random(0)
    content = rng.randbytes(700_000)
    server.write(f"{prefix}/blob", content)
    proxy.faults_every = 10
    with files.open_bytes(f"{url}/blob") as ours, io.BytesIO(content) as reference:
        for _ in range(60):
            place, count = rng.randrange(710_000), rng.choice([0, 7, 90_000])
            assert ours.seek(place) == reference.seek(place)
            assert ours.read(count) == reference.read(count)
    assert len(proxy.faults) == 4


def test_a_large_file_arrives_whole_through_faults(server, proxy, prefix, url):
    content = random.Random(0).randbytes(23_000_000)
    proxy.faults_every = 10
    for _ in range(2):
        files.write_bytes(Path(url, "large"), content)
    assert server.read(f"{prefix}/large") == content
    assert len(proxy.faults) == 4


def test_a_listing_has_all_its_pages_and_is_made_once(server, proxy, prefix, url):
    names = [f"{number:04}.jpg" for number in range(1100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: server.write(f"{prefix}/a/{name}", b"x"), names))
    server.write(f"{prefix}/empty/", b"")  # As a console makes a folder.
    server.write(f"{prefix}-other/b.jpg", b"x")
    files.list_once(url)
    assert sorted(entry.name for entry in files.scan(f"{url}/a")) == names
    assert files.size(f"{url}/a/0007.jpg") == 1
    assert not files.exists(f"{url}/b.jpg")
    assert len(proxy.requests) == 2


def test_a_slow_upload_stalls_no_write(server, proxy, prefix, url):
    proxy.stalls = lambda request: request.target.endswith("/0")
    with files.locked(Path(url)):
        files.write_bytes(Path(url, "0"), b"first")
        assert proxy.has_stalled.wait(30)
        for earlier, later in itertools.pairwise(range(5)):
            files.write_bytes(Path(url, str(later)), b"later")
            files.remove(Path(url, str(earlier)))
        assert server.names(prefix) == [".lock"]
        proxy.resume.set()
    assert server.names(prefix) == ["4"]


def test_two_runs_cannot_share_a_folder(url):
    with files.locked(Path(url)), pytest.raises(UserError, match="Another run is writing to s3://"):
        lease.Lease(client.locate(url))
    with files.locked(Path(url)):
        pass


@pytest.fixture
def no_conditions(monkeypatch):
    def put_anyway(place, content, expected):
        client._request(place, lambda store: store.put(place.key, content), is_writing=True)
        return client.get_with_expectation(place)[1]

    monkeypatch.setattr(client, "put_if", put_anyway)


def test_nor_can_they_in_a_store_without_conditional_writes(url, no_conditions):
    with files.locked(Path(url)), pytest.raises(UserError, match="Another run is writing to s3://"):
        lease.Lease(client.locate(url))


def test_there_one_of_two_that_start_at_once_is_refused(url, no_conditions, monkeypatch):
    both_have_looked = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(lease.Lease, "_wait_for_holder", lambda _: both_have_looked.wait())
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(lease.Lease, client.locate(url)) for _ in range(2)]
    [loser] = [run for run in runs if run.exception()]
    [winner] = [run for run in runs if not run.exception()]
    winner.result().release()
    assert "Another run is writing" in str(loser.exception())


@pytest.mark.parametrize("has_conditions", [True, False])
def test_a_run_that_was_cut_off_writes_nothing_after_its_successor(url, has_conditions, request):
    if not has_conditions:
        request.getfixturevalue("no_conditions")
    first = lease.Lease(client.locate(url))
    first.stop_renewing()
    second = lease.Lease(client.locate(url))
    with pytest.raises(RunError, match="Another run has taken over"):
        first.check()
    second.check()
    second.release()


def test_on_a_slow_link_checkpoints_are_few_and_have_their_best(server, proxy, prefix, url):
    """Each checkpoint holds the step of its best. The proxy looks before each request."""
    seen = []

    def look(_):
        names = server.names(f"{prefix}/checkpoints")
        if names:
            best = server.read(f"{prefix}/checkpoints/{max(names)}").decode()
            seen.append((len(names), best in names))
        return False

    proxy.seconds, proxy.stalls = 0.1, look
    checkpoints = Checkpoints(Path(url))
    with files.locked(Path(url)):
        for step in range(1, 60):
            best = max(each for each in (1, 2, 4, 7, 30) if each <= step)
            checkpoints.save(step, checkpoints.path(best).name.encode(), keep=2, kept_step=best)
            time.sleep(0.05)
    assert all(has_best for _, has_best in seen)
    assert max(count for count, _ in seen) <= 6
    assert checkpoints.steps() == [30, 58, 59]
    assert sum(request.method == "PUT" for request in proxy.requests) < 59


def test_credentials_in_a_url_are_not_repeated():
    with pytest.raises(UserError, match="has credentials") as refusal:
        files.exists("s3://me:hunter2@samestep/a")
    assert "hunter2" not in str(refusal.value)
