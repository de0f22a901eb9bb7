"""Packed weights that are mapped from the disk cache."""

import dataclasses
import json
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from hloserve.checkpoints.files import fingerprint
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import instruction_sets
from server import Engine
from server.engine.startup import mapped_weights
from tests import models
from tests.commands import hloserve
from tests.hlo.test_cache import flipped, replace
from tests.server.engine.test_engine import assert_follows_transformers

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="only the CPU kernels' weights are mapped")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def check(saved):
    with Engine(saved.folder, max_batch=1, speculate=False) as engine:
        assert_follows_transformers(engine, saved, 1e-4)
        return [each.path for each in psutil.Process().memory_maps()]


def test_a_second_start_maps_the_weights_until_they_change(cache, tmp_path, monkeypatch):
    saved = models.save_tiny(tmp_path / "model")
    check(saved)
    (file,) = cache.rglob("*.weights")
    (saved.folder / "server.log").write_text("not a part of the model")
    with monkeypatch.context() as patch:
        patch.delattr(mapped_weights, "packed_pieces")
        assert str(file) in check(saved)

    saved.reference.model.layers[0].mlp.up_proj.weight.data *= -3
    saved.reference.save_pretrained(saved.folder)
    check(saved)
    assert len(list(cache.rglob("*.weights"))) == 2


def test_a_start_makes_damaged_entries_again(cache, tiny, caplog):
    check(tiny)
    (weights,), (programs,) = cache.rglob("*.weights"), cache.rglob("*.npz")
    sound, other = weights.read_bytes(), programs.read_bytes()
    middle = len(sound) // 2
    replace(weights, sound[:middle] + bytes(4096) + sound[middle + 4096 :])
    replace(programs, flipped(other, 8 * other.index(b"{'descr'")))
    assert str(weights) in check(tiny)
    assert (weights.read_bytes(), caplog.text.count("is damaged")) == (sound, 2)

    for damaged in (flipped(sound, 8 * middle), sound[:-64]):
        replace(weights, damaged)
        check(tiny)
        assert weights.read_bytes() == sound
    assert caplog.text.count("is damaged") == 4  # So the programs were sound again.


def test_a_full_disk_leaves_the_weights_in_memory(cache, tiny, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    check(tiny)
    assert "nearly full" in caplog.text
    assert not list(cache.rglob("*.weights"))


def test_a_full_disk_still_serves_the_weights_that_it_has(cache, tiny, tmp_path, monkeypatch):
    load(tiny.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    copy = shutil.copytree(tiny.folder, tmp_path / "copy")
    assert [load(copy), load(copy)] == [True, False]


def test_files_with_one_status_are_told_apart_by_their_content(tmp_path, monkeypatch):
    (file := tmp_path / "model.gguf").write_bytes(bytes(100_000))
    status = file.stat()
    monkeypatch.setattr(type(file), "stat", lambda *_, **__: status)  # As in a reproducible image.
    before = fingerprint([file])
    assert fingerprint([file]) == before
    file.write_bytes(bytes(50_000) + b"\1" * 50_000)
    assert fingerprint([file]) != before


def load(folder, before_packing=lambda: None):
    """Maps a checkpoint's weights, without an engine. Returns whether they had to be packed."""
    checkpoint, devices, packed = open_checkpoint(folder), jax.devices()[:1], []
    formats = {name: each.format for name, each in checkpoint.tensors.items()}

    def read_first():
        packed.append(before_packing())
        return first.read()

    name, first = next(iter(checkpoint.tensors.items()))
    watched = dataclasses.replace(
        checkpoint, tensors={**checkpoint.tensors, name: dataclasses.replace(first, read=read_first)}
    )
    assert mapped_weights.map_weights(watched, formats, devices[0], threads=1)
    return bool(packed)


def test_a_checkpoint_that_fails_while_it_is_packed_is_blamed_and_leaves_nothing(cache, tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load(folder, lambda: os.truncate(folder / "model.safetensors", 100))
    assert "not cached" not in caplog.text
    assert not list((cache / "tuned").iterdir())


def test_a_checkpoint_that_is_saved_again_meanwhile_is_not_read_at_its_old_offsets(cache, tiny, tmp_path):
    file = shutil.copytree(tiny.folder, tmp_path / "model") / "model.safetensors"
    with pytest.raises(InputError, match="has changed since it was opened"):
        load(file.parent, lambda: save_file(load_file(file), file, {"note": "a longer header" * 9}))


def test_equal_weights_are_kept_once_whatever_happens_to_their_files(cache, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    assert load(folder)
    (folder / "config.json").chmod(0o600)
    assert not load(folder)
    (folder / "model.safetensors").chmod(0o400)
    os.utime(folder / "model.safetensors")
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    load(folder)
    load(tiny.folder)
    (file,) = cache.rglob("*.weights")

    (listed,) = json.loads(hloserve("cache", "--json").stdout)["weights"]
    assert (set(listed["models"]), listed["bytes"]) == ({str(folder), str(tiny.folder)}, file.stat().st_size)
    assert str(folder) in hloserve("cache").stdout
    hloserve("cache", "--clear")
    assert not list(file.parent.iterdir())


def test_a_start_that_hangs_holds_up_only_its_own_model_and_not_for_ever(cache, tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("hloserve"), "propagate", True)
    caplog.set_level(logging.INFO, "hloserve")
    other, is_packing, may_go_on = models.save_tiny(tmp_path / "other"), threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(load, tiny.folder, lambda: (is_packing.set(), may_go_on.wait()))
            assert is_packing.wait(60)
            assert pool.submit(load, other.folder).result(20)
            assert "Waiting" not in caplog.text
            monkeypatch.setattr(mapped_weights, "_LEAST_PATIENCE", 0)
            assert pool.submit(load, tiny.folder).result(20)
            assert "Waiting" in caplog.text
        finally:
            may_go_on.set()


def test_of_starts_that_come_together_one_packs(cache, tiny):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(load, [tiny.folder] * 3)) == [False, False, True]
