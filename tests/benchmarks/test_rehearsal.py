import pytest

from tests.support import processes


@pytest.mark.slow
def test_the_chiefs_threads_do_not_grow_with_the_workers():
    done = processes.finish(processes.PYTHON, "-m benchmarks.rehearsal 200")
    assert done.status == 0, done.output
    assert "| more threads | 1 |" in done.output
