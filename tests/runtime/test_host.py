"""Limits as the kernel shows them. The files are written here, as a test can't make a cgroup."""

import os
import subprocess
import sys

import pytest

from pipeline.runtime import host
from pipeline.runtime.hardware import MIB, local_cpu

POD = {
    "cgroup": "0::/\n",
    "memory.max": 900 * MIB,
    "memory.current": 800 * MIB,
    "memory.stat": f"anon 1\nfile {700 * MIB}\nactive_file {200 * MIB}\ninactive_file {300 * MIB}",
    "cpu.max": "50000 100000",
}
SLURM = {
    "cgroup": "0::/job_7/step_0\n",
    **{f"job_7/{name}": text for name, text in POD.items()},
    "job_7/step_0/memory.max": "max",
    "job_7/step_0/memory.current": MIB,
    "job_7/step_0/cpu.max": "max 100000",
}
OLD_DOCKER = {
    "cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n1:name=systemd:/docker/1f\n0::/\n",
    "memory/memory.limit_in_bytes": 900 * MIB,
    "memory/memory.usage_in_bytes": 800 * MIB,
    "memory/memory.stat": f"active_file 0\ntotal_active_file {500 * MIB}\ntotal_inactive_file 0",
    "cpu/cpu.cfs_quota_us": 100000,
    "cpu/cpu.cfs_period_us": 100000,
}
NO_LIMIT = OLD_DOCKER | {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1}


@pytest.fixture
def inside(tmp_path, monkeypatch):
    def enter(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")
        monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "cgroup")
        monkeypatch.setattr(host, "CGROUPS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    return enter


@pytest.mark.parametrize("files", [POD, SLURM, OLD_DOCKER])
def test_a_limit_counts_and_cached_files_do_not(files, inside):
    inside(files)
    assert (host.cores(), host.free_memory()) == (1, 600 * MIB)
    assert local_cpu().memory_bytes == 900 * MIB


def test_use_that_may_be_cache_is_not_counted(inside):
    inside({name: text for name, text in POD.items() if name != "memory.stat"})
    assert host.free_memory() == 900 * MIB


@pytest.mark.parametrize("files", [NO_LIMIT, {}])
def test_with_no_limit_the_machine_counts(files, inside):
    inside(files)
    assert host.cores() == 64
    assert host.total_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < host.free_memory() < host.total_memory()


def test_a_pinned_process_counts_its_own_cores():
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    command = [
        sys.executable,
        "-c",
        f"{pin}; from pipeline.runtime import host; print(host.cores())",
    ]
    assert subprocess.check_output(command, text=True) == "1\n"
