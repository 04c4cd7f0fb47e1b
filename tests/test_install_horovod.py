import pytest

from utils import install_horovod
from utils.install_horovod import InstallError, Nccl, find_nccl, install_best, unpack


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has pip's NCCL, a toolkit, and a wrapper of that toolkit's nvcc on the path."""
    touch(tmp_path, "site/nvidia/nccl/include/nccl.h", "site/nvidia/nccl/lib/libnccl.so.2")
    touch(tmp_path, "cuda/bin/nvcc", "cuda/include/cuda_runtime.h", "local/bin/nvcc")
    for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME", "HOROVOD_NCCL_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "local/bin"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(install_horovod, "DEFAULT_TOOLKIT", tmp_path / "cuda")
    return tmp_path


def test_pips_nccl_and_the_toolkits_own_nvcc_are_found(machine, monkeypatch):
    home = machine / "site/nvidia/nccl"
    assert find_nccl() == Nccl(machine / "cuda/bin/nvcc", home / "include", home / "lib")
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(machine / "cuda"))
    with pytest.raises(InstallError, match=r"HOROVOD_NCCL_HOME is .*cuda, which lacks"):
        find_nccl()


def builds_tried(monkeypatch, gpus, nccl, nccl_works=True):
    """For each build in turn, whether it had NCCL."""
    tried = []

    def install_and_check(build, gpus):
        tried.append(bool(build.nccl))
        if build.nccl and not nccl_works:
            raise InstallError("Could not build Horovod.")

    monkeypatch.setattr(install_horovod, "describe_tensorflow", lambda: ("2.22.0", gpus))
    monkeypatch.setattr(install_horovod, "install_and_check", install_and_check)
    install_best(mpi=False, nccl=nccl)
    return tried


@pytest.mark.parametrize(
    ("gpus", "flag", "has_nccl"),
    [(2, None, True), (0, None, False), (0, True, True), (2, False, False)],
)
def test_nccl_is_the_default_where_there_are_gpus(machine, monkeypatch, gpus, flag, has_nccl):
    assert builds_tried(monkeypatch, gpus, flag) == [has_nccl]


def test_nccl_that_fails_is_left_out_with_the_reason_unless_asked_for(machine, monkeypatch, capsys):
    assert builds_tried(monkeypatch, 2, None, nccl_works=False) == [True, False]
    assert "Could not build Horovod.\nLeaving NCCL out" in capsys.readouterr().err
    (machine / "cuda/bin/nvcc").unlink()
    assert builds_tried(monkeypatch, 2, None) == [False]
    with pytest.raises(InstallError, match="needs nvcc"):
        builds_tried(monkeypatch, 2, True)


def test_an_archive_with_another_checksum_is_not_unpacked(tmp_path):
    (tmp_path / "horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(InstallError, match="checksum"):
        unpack(tmp_path / "horovod.tar.gz", tmp_path)
