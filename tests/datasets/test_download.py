import contextlib
import functools
import gzip
import hashlib
import http.server
import threading
import time

import pytest

from official.datasets import download
from official.errors import UserError
from tests.datasets.writers import write_idx_set
from tests.support import processes, run

SHA256 = hashlib.sha256(b"digits").hexdigest()


@contextlib.contextmanager
def serving(folder):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)
            time.sleep(0.2)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_three_processes_fetch_once(tmp_path):
    (tmp_path / "file").write_bytes(b"digits")
    with serving(tmp_path) as (url, requests), contextlib.ExitStack() as stack:
        (tmp_path / "fetch.py").write_text(
            "from pathlib import Path\nfrom official.datasets.download import fetch\n"
            f"fetch([{url!r}], 'file', {SHA256!r}, Path('out'))"
        )
        workers = [
            stack.enter_context(processes.Process(processes.PYTHON, "fetch.py")) for _ in range(3)
        ]
        assert [worker.finish(60).status for worker in workers] == [0, 0, 0]
    assert requests == ["/file"]
    assert (tmp_path / "out/file").read_bytes() == b"digits"


def test_a_wrong_checksum_leaves_nothing_and_tries_the_next_mirror(tmp_path):
    for mirror, content in (("bad", b"digitz"), ("good", b"digits")):
        (tmp_path / mirror).mkdir()
        (tmp_path / mirror / "file").write_bytes(content)
    with serving(tmp_path) as (url, _):
        with pytest.raises(UserError, match="wrong checksum"):
            download.fetch([f"{url}/bad"], "file", SHA256, tmp_path / "out")
        assert not list((tmp_path / "out").glob("*file*"))
        download.fetch([f"{url}/bad", f"{url}/good"], "file", SHA256, tmp_path / "out")
    assert (tmp_path / "out/file").read_bytes() == b"digits"


def test_another_file_of_that_name_is_kept(tmp_path):
    (tmp_path / "file").write_bytes(b"fashion")
    with pytest.raises(UserError, match="another file"):
        download.fetch([], "file", SHA256, tmp_path)
    assert (tmp_path / "file").read_bytes() == b"fashion"


def test_the_flag_fetches_the_four_files_of_mnist_and_checks_them(tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    write_idx_set(mirror, "{split}-{kind}-idx{rank}-ubyte.gz", pack=gzip.compress)
    flags = "--download --data_dir new --max_train_steps 0 --download_url"
    with serving(mirror) as (url, requests):
        with pytest.raises(UserError, match="wrong checksum"):
            run("mnist", flags, url)
        requests.clear()
        for name in download.MNIST_SHA256:
            checksum = hashlib.sha256((mirror / name).read_bytes()).hexdigest()
            monkeypatch.setitem(download.MNIST_SHA256, name, checksum)
        results = run("mnist", flags, url)
    assert sorted(requests) == sorted(f"/{path.name}" for path in mirror.iterdir())
    assert results["eval"]["examples"] == 10
