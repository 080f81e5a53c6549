"""MemoryPool: views, lifetime, and transfer between processes."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnrt


def count_open_pools():
    gc.collect()
    return sum("nnrt-pool" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


def test_views_alias_pool_memory():
    pool = nnrt.MemoryPool(16)
    pool.array("<u2", (2, 2), offset=3)[:] = [[1, 2], [3, 0x0504]]
    assert pool.array("u1", 16).tolist() == [0, 0, 0, 1, 0, 2, 0, 3, 0, 4, 5, 0, 0, 0, 0, 0]
    assert nnrt.MemoryPool(0).array("f4", (0, 3)).shape == (0, 3)


@pytest.mark.parametrize("size", [0, 32])
def test_pool_is_sealed_against_resizing(size, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    pool = nnrt.MemoryPool(16)
    with pytest.raises(PermissionError):
        os.ftruncate(pool._descriptor, size)


@pytest.mark.parametrize("view", [("f4", 5), ("f4", 4, 1), ("u1", 1, -1), ("u1", -1), ("u1", (-2, -2)), (object, 1)])
def test_out_of_bounds_or_object_view_is_rejected(view):
    with pytest.raises(nnrt.InputError, match="cannot view"):
        nnrt.MemoryPool(16).array(*view)


@pytest.mark.parametrize("nbytes", [-1, 1.5, 1 << 70])
def test_invalid_size_raises_without_leaking_descriptor(nbytes):
    before = count_open_pools()
    with pytest.raises(nnrt.InputError, match="cannot make a pool"):
        nnrt.MemoryPool(nbytes)
    assert count_open_pools() == before


def test_memory_is_freed_with_last_view():
    before, pool = count_open_pools(), nnrt.MemoryPool(1 << 20)
    view, handle = pool.array("i4", 2), pickle.dumps(pool)
    assert len(handle) < 200
    del pool
    view[:] = 7
    assert pickle.loads(handle).array("i4", 2).tolist() == [7, 7]
    del view
    assert count_open_pools() == before
    other = nnrt.MemoryPool(8)  # It reuses the descriptor number.
    with pytest.raises(nnrt.InputError, match="no longer holds"):
        pickle.loads(handle)
    assert other.nbytes == 8


def test_pickled_pool_opens_in_unrelated_process():
    pool = nnrt.MemoryPool(8)
    script = "import pickle, sys; pickle.load(sys.stdin.buffer).array('i8', 1)[0] = 42"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(pool), check=True)
    assert pool.array("i8", 1)[0] == 42


def test_multiprocessing_transfers_pool_after_sender_releases_it():
    sender, receiver = multiprocessing.Pipe()
    pool = nnrt.MemoryPool(8)
    pool.array("i8", 1)[0] = 42
    sender.send(pool)
    del pool
    gc.collect()
    assert receiver.recv().array("i8", 1)[0] == 42


def test_from_file_maps_file_contents(tmp_path):
    path = tmp_path / "values"
    np.arange(4, dtype="f4").tofile(path)
    pickle.loads(pickle.dumps(nnrt.MemoryPool.from_file(path))).array("f4", 1, 4)[0] = 9
    assert np.fromfile(path, "f4").tolist() == [0, 9, 2, 3]
    assert not nnrt.MemoryPool.from_file(path, writable=False).array("f4", 4).flags.writeable
    for unusable in (tmp_path, tmp_path / "missing"):
        with pytest.raises(nnrt.InputError, match="cannot map"):
            nnrt.MemoryPool.from_file(unusable)


def test_shared_pool_example_prints_expected_results():
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "examples.shared_pool"]
    stdout = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True, timeout=120).stdout
    assert stdout.splitlines() == [f"{[n] * 4} -> {[4 * n + 1, max(1 - 4 * n, 0.0)]}" for n in (0.0, 1.0, 2.0)]
