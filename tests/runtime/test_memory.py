import pytest
import torch

from deepshap.runtime import memory

V2_USAGE = {"memory.current": 3000, "memory.stat": "anon 9\ninactive_file 700\nactive_file 200"}
V1_USAGE = {
    "memory.usage_in_bytes": 3000,
    "memory.stat": "active_file 1\ntotal_inactive_file 700\ntotal_active_file 200",
}


@pytest.mark.parametrize(
    ("controller", "files", "expected"),
    [
        ("", {"memory.max": 5000, "memory.high": "max", **V2_USAGE}, 2900),
        ("", {"memory.max": 5000, "memory.high": 4000, **V2_USAGE}, 1900),
        ("", {"memory.max": "max", "memory.high": 4000, **V2_USAGE}, 1900),
        ("memory", {"memory.limit_in_bytes": 5000, **V1_USAGE}, 2900),
    ],
)
def test_a_parent_cgroups_limit_counts_and_its_page_cache_is_available(
    controller, files, expected, tmp_path, monkeypatch
):
    (tmp_path / controller / "job/step").mkdir(parents=True)
    for name, contents in files.items():
        (tmp_path / controller / "job" / name).write_text(f"{contents}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n0:{controller}:/job/step\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert memory.get_available_memory(torch.device("cpu")) == expected
