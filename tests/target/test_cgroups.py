"""The CPU quota, read from a mock of /proc/self and /sys/fs/cgroup."""

import math

import pytest

from nnrt.execution import thread_count
from nnrt.target.cgroups import read_cpu_quota
from tests.support import run_python


def create_mock(directory, cgroup_lines, mounts, files):
    """`mounts` maps a mount point to its root, file system type and options."""
    lines = ["22 1 0:21 / /proc rw,nosuid shared:5 - proc proc rw"]
    for name, (root, file_system, options) in mounts.items():
        mount_point = str(directory / name).replace(" ", r"\040")
        lines.append(f"30 22 0:26 {root} {mount_point} rw shared:4 master:1 - {file_system} cgroup {options}")
    for name, text in {"mountinfo": "\n".join(lines), "cgroup": "\n".join(cgroup_lines), **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")
    return directory


@pytest.mark.parametrize(
    ("cgroup_path", "mount_root", "quotas", "expected"),
    [
        ("/", "/", {".": 1.5}, 1.5),
        ("/a/b", "/", {"a/b": 2, "a": None}, 2),
        ("/a/b", "/", {"a/b": None, "a": 3, "a/sibling": 1}, 3),
        ("/a/b", "/", {"a/b": 8, "a": 4, ".": 6}, 4),
        ("/a/b", "/", {"a/b": None}, math.inf),
        ("/docker/id/a:b", "/docker/id", {"a:b": 2, ".": 4}, 2),
        ("/elsewhere", "/docker/id", {"elsewhere": 1, ".": 4}, 4),
        ("/../outside", "/", {"../outside": 1, ".": 4}, 4),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_quota_is_the_lowest_of_the_cgroup_and_its_ancestors(
    tmp_path, version, cgroup_path, mount_root, quotas, expected
):
    files = {}
    for name, cores in quotas.items():
        quota = cores and int(cores * 50_000)
        if version == 1:
            files[f"cpu mount/{name}/cpu.cfs_quota_us"] = quota or -1
            files[f"cpu mount/{name}/cpu.cfs_period_us"] = 50_000
        else:
            files[f"cpu mount/{name}/cpu.max"] = f"{quota or 'max'} 50000"
    if version == 1:  # The hybrid layout, whose v2 hierarchy has no CPU controller.
        lines = [f"4:cpu,cpuacct:{cgroup_path}", "3:cpuset:/other", "0::/other"]
        mounts = {"cpu mount": (mount_root, "cgroup", "rw,cpu,cpuacct"), "unified": ("/", "cgroup2", "rw")}
    else:
        lines, mounts = [f"0::{cgroup_path}"], {"cpu mount": (mount_root, "cgroup2", "rw,nsdelegate")}
    assert read_cpu_quota(create_mock(tmp_path, lines, mounts, files)) == expected


def test_quota_is_infinite_without_proc(tmp_path):
    assert read_cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "expected"), [(0.5, 1), (2.5, 2), (math.inf, 16)])
def test_default_thread_count_follows_the_quota(monkeypatch, quota, expected):
    monkeypatch.delenv("NNRT_THREADS", raising=False)
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setattr("nnrt.target.cgroups.read_cpu_quota", lambda: quota)
    assert thread_count.resolve_thread_count(None) == expected


def test_more_threads_than_cores_starts_no_extra_workers():
    code = """
        import os, numpy as np, nnrt
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        x = np.ones((512, 512), np.float32)
        initial_count = len(os.listdir("/proc/self/task"))
        runtime = nnrt.Runtime(nnrt.trace(lambda a: a @ x, x), threads=64)
        assert (runtime.execute(x)[0] == 512).all()
        print(len(os.listdir("/proc/self/task")) - initial_count - os.process_cpu_count())
    """
    assert run_python(code) == "-1"
