import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hloserve.checkpoints.formats.orbax_folder import write_orbax
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import FORMATS
from server import Engine
from tests import models

CONVERT = "import sys; from server.cli.app import main; {}; sys.argv[1:1] = ['convert']; main()"


@pytest.fixture
def converted(tiny, tmp_path):
    write_orbax(open_checkpoint(tiny.folder), tmp_path / "out", None)
    return tmp_path / "out"


def test_everything_survives(tiny, converted):
    checkpoint, source = open_checkpoint(converted), open_checkpoint(tiny.folder)
    tokens = checkpoint.tokenizer.encode(models.CORPUS[0])
    assert tokens == models.train_tokenizer()(models.CORPUS[0]).input_ids
    np.testing.assert_allclose(models.dense_logits(checkpoint, tokens), tiny.logits(tokens), atol=1e-4)
    assert checkpoint.spec == source.spec
    assert (checkpoint.tokenizer.end_ids, checkpoint.tokenizer.chat_template) == ({1}, models.TEMPLATE)


@pytest.mark.parametrize("options", [{"quant": "q4_0"}, {"dtype": "bfloat16"}])
def test_converting_first_equals_converting_at_load(tmp_path, options):
    saved = models.save_tiny(tmp_path / "source", hidden_size=72, intermediate_size=100)
    write_orbax(open_checkpoint(saved.folder), tmp_path / "out", FORMATS[next(iter(options.values()))])
    with Engine(tmp_path / "out") as first, Engine(saved.folder, **options) as second:
        assert first.generate("The fox", max_new_tokens=9) == second.generate("The fox", max_new_tokens=9)


def test_format_version_1_still_opens():
    checkpoint = open_checkpoint(Path(__file__).parent / "stored/version_1")
    (layer,) = checkpoint.spec.layers
    assert (checkpoint.spec.hidden_size, layer.rope.stretch[0], layer.qkv_bias) == (32, 2, True)
    assert {stored.format.name for stored in checkpoint.tensors.values()} == {"q8_0", "bfloat16"}
    # Every block of 32 in the fixture holds these values, which both formats keep exactly.
    for stored in checkpoint.tensors.values():
        np.testing.assert_array_equal(stored.floats(), np.resize(np.r_[-127, 97:128], stored.shape))
    assert (checkpoint.tokenizer.encode("b a"), checkpoint.tokenizer.end_ids) == ([1, 0], {2})


def test_format_version_2_still_opens():
    """The expected values are transformers', for the small mixture with windows that was converted."""
    expected = json.loads((Path(__file__).parent / "stored/version_2.json").read_text())
    logits = models.dense_logits(open_checkpoint(Path(__file__).parent / "stored/version_2"), expected["prompt"])
    np.testing.assert_allclose(logits[-1], expected["logits"], rtol=0, atol=1e-4)


def test_a_newer_version_is_refused(converted):
    (converted / "hloserve.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        open_checkpoint(converted)


def test_damage_is_noticed(converted):
    largest = max(
        (path for path in (converted / "weights").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        list(open_checkpoint(converted).read_tensors())


def test_what_is_there_is_never_overwritten(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        write_orbax(open_checkpoint(tiny.folder), tmp_path, None)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_full_disk_leaves_nothing(tiny, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"
    command = [sys.executable, "-B", "-c", CONVERT.format(limit), tiny.folder, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert result.stderr == f"error: cannot write {tmp_path / 'out'}: File too large\n"


FAIL_REPEATEDLY = """
import contextlib, gc, pathlib, resource, sys, time, numpy
from hloserve.checkpoints.formats.orbax_arrays import save_arrays
from hloserve.checkpoints.writing import new_folder
from hloserve.model.errors import InputError

resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
arrays = {str(seed): numpy.random.default_rng(seed).random(3000) for seed in range(100)}
for name in "abcdefghijkl":
    with contextlib.suppress(InputError), new_folder(pathlib.Path(sys.argv[1], name)) as folder:
        save_arrays(folder / "weights", arrays)
time.sleep(1)
gc.collect()
"""


def test_no_write_outlasts_a_failed_one(tmp_path):
    """With Orbax's own handler, about one failure in three leaves a write behind, which makes its folder again."""
    command = [sys.executable, "-B", "-c", FAIL_REPEATEDLY, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    assert list(tmp_path.iterdir()) == []
    assert "never retrieved" not in result.stderr


def test_a_kill_leaves_nothing_that_loads(tiny, tmp_path):
    kill = (
        "import os, hloserve.checkpoints.formats.orbax_folder as o; o._checksum = lambda data: os.kill(os.getpid(), 9)"
    )
    result = subprocess.run([sys.executable, "-c", CONVERT.format(kill), tiny.folder, tmp_path / "out"], timeout=200)
    assert result.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists()
    assert list(tmp_path.rglob("weights"))
    assert not list(tmp_path.rglob("hloserve.json"))
