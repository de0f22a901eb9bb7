"""Each spelling becomes the calls that it should, a look-alike does not, and the results are JAX's own."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jaxlib.mlir import ir

from hlo.formats.sources import open_program
from hlo.inspect.tuning import preview_tuning, tuning_rows
from hlo.ir.builder import Builder
from hlo.ir.error import relative_error
from hlo.ir.module import Module, new_context
from hlo.ir.tensors import TensorType
from hlo.ir.views import broadcast, view_of
from hlo.run.profile import profile_lines
from hloserve.model.kernels.cpu import instruction_sets
from tests.hlo.compile import spellings
from tests.hlo.compile.bundles import Case, outputs, tuned

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels")

GROUPS = {"rows": spellings.ROWS, "attention": spellings.ATTENTION, "windows": spellings.WINDOWS}


@pytest.mark.parametrize(
    ("function", "calls"),
    [pytest.param(*case, id=f"{name}-{index}") for name, group in GROUPS.items() for index, case in enumerate(group)],
)
def test_the_calls_that_a_spelling_becomes(tmp_path, function, calls):
    coverage = preview_tuning(open_program(Case(tmp_path, function).path).function(), jax.devices()[0])
    assert coverage.obstacle is None or not calls
    if "attention" in str(calls):  # Or XLA would still compute the scores, for a part of the softmax.
        assert not {each.what for each in coverage.left} - {"elementwise"}
    assert {each.what: len(each.lines) for each in coverage.tuned} == Counter(calls)


def attention_with(finish):
    return lambda w, x: finish(jnp.tanh(x(9, 8)) @ jnp.tanh(x(8, 11)), jnp.tanh(x(11, 5)))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: lax.conv_transpose(x(1, 5, 5, 4), w(3, 3, 4, 6), (2, 2), "SAME"), "it is transposed"),
        (lambda w, x: lax.conv(x(1, 2, 4, 4, 4), w(3, 2, 2, 2, 2), (1, 1, 1), "SAME"), "more than two axes"),
        (lambda w, x: jnp.einsum("thd,hde->the", x(7, 3, 8), x(3, 8, 20)), "a matrix of its own"),
        (lambda w, x: x(7, 8).astype(int) @ w(8, 3).astype(int), "compute in float32"),
        (lambda w, x: lax.reduce_window(x(1, 6, 6, 4), np.inf, lax.min, (1, 2, 2, 1), (1,) * 4, "SAME"), "no maximum"),
        (spellings.norm_over_the_first_axis, "not along the last axes"),
        (spellings.epsilon_outside_the_root, "does not equal a norm"),
        (attention_with(lambda scores, v: scores @ v), "neither operand is a weight"),
        (attention_with(lambda scores, v: jax.nn.softmax(jnp.sin(scores)) @ v), "cannot apply the sine on line"),
        (attention_with(lambda scores, v: (jax.nn.softmax(scores * 2) @ v, scores)), "are used twice"),
        (attention_with(lambda scores, v: jax.nn.softmax(scores) ** 2 @ v), "does not go straight into"),
        (lambda w, x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y @ y, x(4, 4)), "not unrolled"),
    ],
)
def test_inspect_says_why_an_operation_is_left_to_xla(tmp_path, function, reason):
    coverage = preview_tuning(open_program(Case(tmp_path, function).path).function(), jax.devices()[0])
    assert all(each.why for each in coverage.left if each.what != "elementwise")
    assert any(reason in text for _, text in tuning_rows(coverage))


@pytest.mark.parametrize("group", GROUPS)
def test_tuned_spellings_give_what_jax_gives(tmp_path, group):
    case = Case(tmp_path, lambda w, x: [function(w, x) for function, _ in GROUPS[group]])
    result = tuned(case.path)(case.inputs)
    assert result.tuning.is_tuned, result.tuning
    errors = [relative_error(*pair) for pair in zip(outputs(result), case.expected(), strict=True)]
    assert max(errors) < 2e-5, errors


@pytest.mark.parametrize(("quant", "least", "most"), [("q8_0", 2e-3, 3e-2), ("q4_0", 3e-2, 0.15), ("bf16", 5e-4, 5e-3)])
def test_experts_are_quantised_too(tmp_path, quant, least, most):
    case = Case(tmp_path, lambda w, x: x(9, 2, 40) @ w(5, 40, 70)[x(9, 5).argmax(1)])
    run = tuned(case.path, quant)
    assert least < relative_error(outputs(run(case.inputs))[0], case.expected()[0], average=True) < most
    assert "hloserve_experts" in run.compiled_text(case.inputs)


def test_a_winograd_convolution_is_profiled_as_a_convolution(tmp_path):
    case = Case(tmp_path, spellings.wide_3x3)
    executable = tuned(case.path)
    assert "hloserve_winograd" in executable.compiled_text(case.inputs)
    assert [each.operation for each in profile_lines(executable, case.inputs, 2) if each.is_tuned] == ["convolution"]


@pytest.mark.slow
def test_between_convolutions_the_channels_stay_last(tmp_path):
    for index, function in enumerate((spellings.residual_block, spellings.joined_branches)):
        case = Case(tmp_path / str(index), function)
        assert tuned(case.path).compiled_text(case.inputs).count(" transpose(") == 2


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_view_reads_what_numpy_does(data):
    builder = Builder(Module(ir.Module.parse("module {}", new_context()), [], ""))
    array = np.arange(72, dtype=np.int32).reshape(3, 4, 6)
    value = builder.argument(TensorType(array.shape, array.dtype))
    arrays = {value: array}
    for name in data.draw(st.lists(st.sampled_from(["reshape", "transpose", "slice", "broadcast"]), max_size=5)):
        axis = data.draw(st.integers(0, array.ndim - 1))
        if name == "reshape":
            first = data.draw(st.sampled_from([size for size in range(1, 13) if array.size % size == 0]))
            array = array.reshape(first, -1)
            value = builder.reshape(value, array.shape)
        elif name == "transpose":
            order = data.draw(st.permutations(range(array.ndim)))
            array, value = array.transpose(order), builder.transpose(value, order)
        elif name == "slice":
            start = data.draw(st.integers(0, array.shape[axis] - 1))
            array = array.take(range(start, array.shape[axis]), axis)
            value = builder.slice_axis(value, axis, start, array.shape[axis])
        else:
            array = np.expand_dims(array, axis).repeat(2, axis)
            value = broadcast(builder, value, array.shape, [each for each in range(array.ndim) if each != axis])
        arrays[value] = array
    view = view_of(value)
    np.testing.assert_array_equal(view.read(arrays[view.base], array.shape), array)
    if view.is_permutation:
        np.testing.assert_array_equal(view.inverse(value).read(array, view.base.shape), arrays[view.base])
