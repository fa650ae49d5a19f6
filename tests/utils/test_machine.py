import pytest
import torch

from specfast.utils import machine

VERSION_2 = {
    "self": "0::/outer/inner",
    "outer/cpu.max": "50000 100000",
    "outer/inner/cpu.max": "max 100000",
    "outer/memory.max": "5000",
    "outer/memory.stat": "anon 1000\nfile 3000",
    "outer/inner/memory.max": "max",
}
VERSION_1 = {
    "self": "4:cpu,cpuacct:/box\n3:memory:/box",
    "cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/box/memory.limit_in_bytes": "5000",
    "memory/box/memory.stat": "total_cache 3000\ntotal_rss 1000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits(tmp_path, monkeypatch, files):
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "self")
    assert (machine.cores(), machine.free_memory(torch.device("cpu"))) == (1, 4000)
