"""`hloserve cache`, and what keeps the disk cache's folder tidy."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from hlo.compile import cache
from hloserve.checkpoints.writing import new_folder, replacing
from hloserve.model.errors import InputError
from tests.commands import hloserve

NAME = "a" * 40


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path))
    return tmp_path / "tuned"


def kill_while_writing(writer, path):
    script = f"""if True:
        import os, pathlib
        from hloserve.checkpoints.writing import {writer}
        with {writer}(pathlib.Path({str(path)!r})):
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    (left,) = path.parent.glob(".*.partial-*")
    return left


def test_the_next_start_removes_what_a_killed_writer_left_and_spares_a_live_one(folder):
    cache.Cache()
    left = kill_while_writing("replacing", folder / f"{NAME}.weights")
    with replacing(live := folder / f"{NAME}.npz") as file:
        file.write(b"whole")
        os.utime(next(folder.glob(".*.npz.partial-*")), (0, 0))
        cache.Cache()
    assert (left.exists(), live.read_bytes()) == (False, b"whole")


def test_so_does_the_next_attempt_at_a_folder(tmp_path):
    kill_while_writing("new_folder", tmp_path / "model[1]")
    with new_folder(tmp_path / "model[1]"):
        pass
    assert [each.name for each in tmp_path.iterdir()] == ["model[1]"]


def test_so_does_the_next_attempt_at_a_file(tmp_path):
    kill_while_writing("replacing", tmp_path / "out.npz")
    with replacing(tmp_path / "out.npz"):
        pass
    assert [each.name for each in tmp_path.iterdir()] == ["out.npz"]


def test_only_the_caches_own_files_are_counted_trimmed_and_cleared(folder, tmp_path, monkeypatch):
    cache.Cache().write("key", {"value": np.ones(1000)})
    (entry,) = folder.iterdir()
    for name in ("mine.npz", "model.weights", f"{NAME}.txt", ".notes.partial-1/x", f"{NAME}.npz/x", f"../{NAME}.npz"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    (folder / f"{NAME}.weights").symlink_to(folder / "mine.npz")
    (folder / f".{NAME}.npz.partial-1").symlink_to(folder / ".notes.partial-1")
    foreign = set(tmp_path.rglob("*")) - {entry}

    listed = json.loads(hloserve("cache", "--json").stdout)
    assert (listed["folder"], listed["files"], listed["bytes"]) == (str(folder), 1, entry.stat().st_size)
    assert hloserve("cache", "--clear").exit_code == 0
    assert set(tmp_path.rglob("*")) == foreign
    cache.Cache().write("key", {"value": np.ones(1000)})
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    cache.Cache().trim()
    assert set(tmp_path.rglob("*")) == foreign


def test_a_cache_that_is_absent_or_off_is_not_made(folder, monkeypatch):
    assert str(folder) in hloserve("cache", "--clear").stdout
    assert not folder.exists()
    monkeypatch.setenv("HLOSERVE_CACHE", "")
    assert "is off" in hloserve("cache", "--clear").stdout


@pytest.mark.parametrize(
    ("setting", "size"), [("", 20 * 2**30), ("1.5GiB", 3 * 2**29), ("500 MB", 5e8), ("-1GB", None), ("much", None)]
)
def test_the_size_has_a_setting(monkeypatch, setting, size):
    monkeypatch.setenv("HLOSERVE_CACHE_SIZE", setting)
    with contextlib.nullcontext() if size else pytest.raises(InputError, match="HLOSERVE_CACHE_SIZE"):
        assert cache._size_limit() == size
