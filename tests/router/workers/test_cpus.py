import os

import pytest

from kvfold.router.workers.cpus import auto_workers

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("cpus", "groups", "files", "workers"),
    [
        (8, None, {}, 8),
        (128, "0::/\n", {"cpu.max": "max 100000\n"}, 32),
        (64, "0::/\n", {"cpu.max": "450000 100000\n"}, 4),
        (64, "0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        (2, "0::/\n", {"cpu.max": "400000 100000\n"}, 2),
        (64, "0::/a/b\n", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        (64, "4:cpuset:/x\n2:cpu,cpuacct:/pod/x\n", V1 | {"cpu/cpu.cfs_quota_us": "600000\n"}, 6),
        (16, "2:cpu,cpuacct:/\n0::/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
    ],
)
def test_auto_follows_the_least_of_all_limits(tmp_path, monkeypatch, cpus, groups, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert auto_workers(tmp_path) == workers
