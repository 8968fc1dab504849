"""The files that `write_report` writes."""

import errno
import tracemalloc
from pathlib import Path

import pytest

from deepshap.auditing.report.html import write_report
from tests.auditing.report.synthetic_results import create_record, create_records, create_result


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_deleted_image_leaves_no_trace(tmp_path):
    records = create_records(40, 2)
    write_report(create_result([*records, create_record("private.jpg")]), tmp_path)
    assert any(b"private.jpg" in content for content in read_files(tmp_path).values())
    write_report(create_result(records[:3]), tmp_path)
    files = read_files(tmp_path)
    assert not any(b"private.jpg" in content for content in files.values())
    assert sorted(path.name for path in files) == ["data.js", "index.html", "shard-0.js"]


def test_a_full_disk_leaves_the_earlier_report_unchanged(tmp_path, monkeypatch):
    write_report(create_result(create_records(3, 2)), tmp_path)
    expected, write_bytes = read_files(tmp_path), Path.write_bytes

    def write_until_full(path, content):
        write_bytes(path, content[:100])
        if path.name == "index.html":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(OSError, match="No space"):
        write_report(create_result(create_records(40, 2)), tmp_path)
    assert read_files(tmp_path) == expected


def test_disk_and_memory_per_image_are_small(tmp_path):
    image_count = 2000
    result = create_result(create_records(image_count, 20))
    write_report(create_result(create_records(1, 1)), tmp_path)  # fills caches
    tracemalloc.start()
    write_report(result, tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(map(len, read_files(tmp_path).values())) < 5500 * image_count
    assert peak_bytes < 3000 * image_count  # less than the heatmaps, which are 4,200 bytes each
    assert (tmp_path / "index.html").stat().st_size < 100_000
