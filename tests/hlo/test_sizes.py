"""What is kept for each size of a dynamic module is bounded."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlo.compile.options import Tuning
from hlo.compile.weight_store import WeightStore
from hlo.formats.sources import open_program
from hlo.run import sizes
from hlo.run.executable import Executable
from hlo.run.model import with_fixed_inputs
from hloserve.model.kernels.cpu import instruction_sets

WEIGHT = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 4
LENGTH = 400
MASK_BYTES = 4 * LENGTH**2


def attention(x, numpy=jnp):
    places = numpy.arange(x.shape[0])
    scores = numpy.where(places[:, None] >= places, x @ WEIGHT @ x.T, -1e30)
    return jax.nn.softmax(scores) @ x


def function_of(path, function, *others):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), np.float32)
    path.write_bytes(jax.export.export(jax.jit(function))(rows, *others).serialize())
    return open_program(path).function()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path / "cache"))
    return WeightStore(jax.devices()[0])


def call(run, length):
    x = np.random.default_rng(length).standard_normal((length, 16), np.float32)
    result = run({"input_0": x})
    np.testing.assert_allclose(result.outputs["output_0"], attention(x, np), atol=1e-4)
    return result.tuning


@pytest.mark.skipif(not instruction_sets(), reason="only the CPU kernels take the mask as a table")
def test_the_tables_of_old_sizes_leave_the_memory_and_take_little_disk(tmp_path, store, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_TABLE_BYTES", int(2.5 * MASK_BYTES))
    run = Executable(function_of(tmp_path / "attention.bin", attention), store, Tuning())
    call(run, LENGTH)
    tables = [weakref.ref(each["value"]) for each in store.held.values() if "value" in each]
    assert MASK_BYTES in [each().nbytes for each in tables]
    for length in (LENGTH + 1, LENGTH + 2):
        call(run, length)
    gc.collect()
    assert 2 * MASK_BYTES < store.nbytes < 2.5 * MASK_BYTES
    assert not any(each() is not None and each().nbytes == MASK_BYTES for each in tables)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.npz")) < MASK_BYTES
    assert call(run, LENGTH).is_cached


def test_weights_do_not_count_as_tables_even_where_a_request_replaces_them(tmp_path, store, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_TABLE_BYTES", 0)
    (function,) = with_fixed_inputs([function_of(tmp_path / "dense.bin", jnp.matmul, WEIGHT)], {"input_1": WEIGHT})
    run = Executable(function, store, Tuning())
    for given in ({"input_0": WEIGHT[:1]}, {"input_0": WEIGHT}, {"input_0": WEIGHT, "input_1": WEIGHT.T}):
        run(given)
    assert len(run._sizes) == 3


def test_a_table_stays_while_another_function_uses_it(store):
    store.held["table"] = store.place({"value": WEIGHT})
    first, second = (store.retain(store.held["table"].values()) for _ in range(2))
    store.release(first)
    assert store.nbytes == WEIGHT.nbytes
    store.release(second)
    assert store.nbytes == 0
