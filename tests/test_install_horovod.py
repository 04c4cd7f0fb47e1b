import pytest

from utils.install_horovod import Build, InstallError, unpack


def test_a_gpu_build_that_is_known_to_fail_names_the_version_to_use():
    with pytest.raises(InstallError, match=r"Use TensorFlow 2\.20"):
        Build("2.21.0", mpi=False, nccl=True).check()
    assert Build("2.20.0", mpi=False, nccl=True).check() is None


def test_an_archive_with_another_checksum_is_not_unpacked(tmp_path):
    (tmp_path / "horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(InstallError, match="checksum"):
        unpack(tmp_path / "horovod.tar.gz", tmp_path)
