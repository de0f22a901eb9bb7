import jax
import numpy as np
import pytest

from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Norm, Projection, Residual
from hloserve.model.kernels.xla import XlaLinear
from hloserve.model.weights.formats import FORMATS
from tests.model.quantised import largest_code, product_error, random_matrix

every_isa = pytest.mark.parametrize("isa", instruction_sets())
every_format = pytest.mark.parametrize("name", FORMATS)


def all_layers(linear, x, residual, norm_weight, first, second):
    norm, plain, biased = (
        Norm(norm_weight, 1e-5),
        Projection(first),
        Projection(second, np.linspace(-1, 1, second.rows, dtype=np.float32)),
    )
    return [
        *linear.project(x, norm, [plain, biased]),
        *linear.project(x, norm, [plain], scale=2.0, cap=3.0),
        linear.gated(x, norm, plain, Projection(second), "silu"),
        linear.gated(x, norm, biased, plain, "gelu_tanh"),
        linear.accumulate(x, plain, Residual(residual, 0.5)),
        linear.normalise(x, norm, Residual(x, 0.5)),
    ]


def tuned(isa, threads=2):
    return jax.jit(lambda live, *inputs: all_layers(CpuKernels(isa, threads).linear(live), *inputs))


def random_inputs(names, tokens, rows, columns):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((tokens, columns)) * np.logspace(-3, 2, tokens)[:, None]).astype(np.float32)
    residual = rng.standard_normal((tokens, rows), np.float32)
    norm_weight = rng.uniform(0.5, 1.5, columns).astype(np.float32)
    return x, residual, norm_weight, *(random_matrix(rng, name, rows, columns)[0] for name in names)


def awkward_columns(name):
    return 512 if FORMATS[name].blocks > 1 else 75


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def test_the_kernels_were_built():
    assert "portable" in instruction_sets()


def test_kernels_that_fail_fall_back_to_each_slower_set_in_turn():
    kernels, tried = CpuKernels(instruction_sets()[0], 3), []
    while kernels:
        tried.append((kernels.instruction_set, kernels.threads))
        kernels = kernels.fallback(["products"])
    assert tried == [(isa, 3) for isa in instruction_sets()]


def test_the_environment_can_choose_a_slower_set(monkeypatch):
    attributes = CpuKernels("portable", 1).attributes()
    monkeypatch.setenv("HLOSERVE_INSTRUCTION_SET", "portable")
    assert instruction_sets() == ("portable",)
    assert CpuKernels("portable", 1).attributes() == attributes
    monkeypatch.setenv("HLOSERVE_INSTRUCTION_SET", "mmx")
    with pytest.raises(InputError, match=r"'mmx', and this processor runs .*portable"):
        instruction_sets()


@every_isa
@every_format
def test_agrees_with_the_xla_twin(isa, name):
    inputs = random_inputs([name, name], 29, 77, awkward_columns(name))
    expected = jax.jit(lambda *inputs: all_layers(XlaLinear(), *inputs))(*inputs)
    for actual, wanted in zip(tuned(isa)(29, *inputs), expected, strict=True):
        assert row_errors(actual, wanted).max() < product_error(name, isa)


@every_isa
@every_format
def test_activations_that_survive_rounding_give_the_exact_product(isa, name):
    rng = np.random.default_rng(1)
    matrix, weights = random_matrix(rng, name, 96, 512)
    most = largest_code(name, isa)
    x = rng.integers(-most, most + 1, (7, 512)).astype(np.float32)
    x[:, ::32] = most
    x[0], x[1] = most, -most  # The largest sums, which would overflow first.
    actual = CpuKernels(isa, 2).linear(np.int32(7)).accumulate(x, Projection(matrix), None)
    assert row_errors(actual, x.astype(np.float64) @ weights.T).max() < 2e-6


@every_isa
@every_format
def test_a_row_does_not_depend_on_its_batch_or_the_threads(isa, name):
    x, residual, *weights = random_inputs([name, name], 27, 77, awkward_columns(name))
    together = tuned(isa, threads=1)(27, x, residual, *weights)
    run = tuned(isa, threads=3)
    for live in range(1, 14):
        parts = run(live, np.roll(x, -live, axis=0), np.roll(residual, -live, axis=0), *weights)
        for part, whole in zip(parts, together, strict=True):
            np.testing.assert_array_equal(np.asarray(part)[:live], np.asarray(whole)[live : 2 * live])


@every_isa
@pytest.mark.parametrize(("name", "columns"), [("bfloat16", 2112), ("float16", 2112), ("q4_0", 2112), ("q4_k", 2304)])
def test_many_tokens_go_through_in_slabs(isa, name, columns):
    x, residual, *weights = random_inputs([name] * 2, 230, 40, columns)
    together = tuned(isa)(230, x, residual, *weights)
    for actual, wanted in zip(together, all_layers(XlaLinear(), x, residual, *weights), strict=True):
        assert row_errors(actual, wanted).max() < 2.5 * product_error(name, isa)
    for threads, live in [(5, 101), (1, 77), (1, 50), (1, 9)]:
        for actual, wanted in zip(tuned(isa, threads)(live, x, residual, *weights), together, strict=True):
            np.testing.assert_array_equal(np.asarray(actual)[:live], np.asarray(wanted)[:live])


@pytest.mark.parametrize("name", ["bfloat16", "q4_0"])
def test_rows_that_each_thread_rounds_for_itself_give_the_same_bits(name):
    """Two threads have enough of these rows for several waves each. Five share one wave."""
    inputs, isa = random_inputs([name] * 2, 601, 40, 75), instruction_sets()[0]
    for alone, shared in zip(tuned(isa, 2)(601, *inputs), tuned(isa, 5)(601, *inputs), strict=True):
        np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "q4_0", "q8_0"])
def test_rows_that_are_shared_out_among_threads_give_the_same_bits(name):
    """Each thread takes rows of its own from 32 for each on. The widest rows need several slabs."""
    isa = instruction_sets()[0]
    for columns in (75 if "float" in name else 96, 8192):
        inputs = random_inputs([name] * 2, 331, 70, columns)
        alone = tuned(isa, 1)(331, *inputs)
        for threads in (2, 3):
            run = tuned(isa, threads)
            for live in (63, 64, 65, 97, 130, 331):
                for actual, wanted in zip(run(live, *inputs), alone, strict=True):
                    np.testing.assert_array_equal(np.asarray(actual)[:live], np.asarray(wanted)[:live])


@every_isa
def test_formats_may_differ_within_a_layer(isa):
    inputs = random_inputs(["q4_k", "q6_k"], 5, 64, 256)
    for actual, wanted in zip(tuned(isa)(5, *inputs), all_layers(XlaLinear(), *inputs), strict=True):
        assert row_errors(actual, wanted).max() < 0.03


@every_isa
@pytest.mark.parametrize("name", ["bfloat16", "q4_0"])
def test_a_nan_reaches_its_own_row_only(isa, name):
    x, *rest = random_inputs([name, name], 4, 32, 64)
    x[2, 40] = np.nan
    for output in tuned(isa)(4, x, *rest):
        assert np.isnan(output).all(axis=1).tolist() == np.isnan(output).any(axis=1).tolist() == [0, 0, 1, 0]


@every_isa
def test_a_live_count_past_the_buffer_is_an_error(isa):
    with pytest.raises(Exception, match="do not fit together"):
        jax.block_until_ready(tuned(isa)(5, *random_inputs(["q4_0"] * 2, 4, 32, 32)))
