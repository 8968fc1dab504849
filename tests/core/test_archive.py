import errno

import pytest

from deepshap import DeepShapError
from deepshap.core.explanation.archive import atomic_write, encode_archive


@pytest.mark.parametrize(
    ("failure", "reported"),
    [(OSError(errno.ENOSPC, "No space"), DeepShapError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(failure, reported, tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(reported), atomic_write(path) as file:
        file.write(b"half")
        raise failure
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"result": b"old"}


def test_the_longest_name_can_be_written(tmp_path):
    with atomic_write(path := tmp_path / ("猫" * 85)) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"


def test_a_directory_at_the_path_is_reported(tmp_path):
    with pytest.raises(DeepShapError, match=r"cannot write .*directory"), atomic_write(tmp_path):
        pass


def test_settings_that_are_not_json_are_refused():
    with pytest.raises(DeepShapError, match="JSON"):
        encode_archive({}, {"settings": {"model": object()}})
