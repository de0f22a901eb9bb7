"""Each pass gives an equal graph. The reference is JAX's run of the function, or the program's own expected values."""

import itertools
import tarfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hlo.compile.prepare import prepare
from hlo.formats.read import parse_module
from hlo.formats.sources import open_program
from hlo.ir.builder import rewrite
from hlo.ir.error import relative_error
from hlo.ir.from_mlir import from_mlir
from hlo.ir.interpreter import Interpreter
from hlo.ir.passes.fold import fold
from hlo.ir.passes.inline import inline
from hlo.ir.passes.low_rank import factor_types, low_rank
from hlo.ir.passes.normalise import normalise
from hlo.ir.passes.specialise import specialise
from hlo.ir.passes.split import split
from hlo.ir.passes.unroll import unroll
from hlo.ir.passes.unshard import unshard
from hlo.ir.passes.widen import widen
from hlo.ir.patterns import Op, Rules, match
from hlo.ir.slice import Slice, constant_array
from hloserve.model.errors import InputError


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def graph_of(function, *arrays, dialect="stablehlo"):
    return inline(from_mlir(parse_module(jax.jit(function).lower(*arrays).as_text(dialect))))


def run(graph, *arrays):
    return Slice(graph.arguments, graph.results)(arrays)


def names(graph):
    return [node.name for node in graph.walk()]


def assert_computes(outputs, function, *arrays):
    for actual, expected in zip(outputs, jax.tree.leaves(jax.jit(function)(*arrays)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_a_rule_is_a_pattern_and_its_replacement():
    rules = Rules()

    @rules.on(Op("add", Op("negate", "y"), "x"))
    def subtraction(builder, node, x, y):
        return builder.op("subtract", [x, y], node.result)

    arrays = normal(3), normal(3, seed=1)
    graph = rewrite(graph_of(lambda x, y: (x + -y, -x + y), *arrays), rules)
    assert names(graph) == ["subtract", "subtract"]
    np.testing.assert_array_equal(run(graph, *arrays), [arrays[0] - arrays[1], arrays[1] - arrays[0]])


def test_a_name_that_stands_twice_is_one_value():
    graph = graph_of(lambda x, y: (x * x.T, x * y.T), normal(2, 2), normal(2, 2))
    pattern = Op("multiply", "x", Op("transpose", "x"))
    assert [match(pattern, result) for result in graph.results] == [{"x": graph.arguments[0]}, None]


def test_inlining_keeps_the_line_and_the_calls():
    inner = jax.jit(jnp.cbrt)
    graph = graph_of(lambda x: inner(inner(x) + 1), normal(3))
    roots = [node for node in graph.nodes if node.name == "cbrt"]
    assert ["stablehlo.cbrt" in graph.module.quote(node.line) for node in roots] == [True, True]
    assert len({node.origin.calls for node in roots}) == 2
    assert all("call @" in graph.module.quote(line) for node in roots for line in node.origin.calls)


def test_calls_that_multiply_are_refused_before_they_are_expanded():
    type = "tensor<f32>"
    calls = "%a = call @f{0}(%x) : ({1}) -> {1}\n%b = call @f{0}(%a) : ({1}) -> {1}\nreturn %b : {1}"
    functions = [
        f"func.func private @f{n}(%x: {type}) -> {type} {{\n{calls.format(n + 1, type)}\n}}" for n in range(60)
    ]
    functions.append(f"func.func private @f60(%x: {type}) -> {type} {{ return %x : {type} }}")
    with pytest.raises(InputError, match="more than the limit"):
        inline(from_mlir(parse_module("\n".join(functions).replace("private @f0", "@main"))))


def test_specialise():
    def function(x):
        return jnp.cumsum(x.reshape(-1)) / x.shape[0]

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    module = parse_module(jax.export.export(jax.jit(function))(spec).mlir_module())
    graph = specialise(inline(from_mlir(module)), [(5, 3)])
    assert_computes(run(graph, normal(5, 3)), function, normal(5, 3))
    assert all("stablehlo.divide" in module.quote(node.line) for node in graph.nodes if node.name == "divide")


def test_sizes_computed_in_other_dialects():
    text = """func.func @main(%x: tensor<?x4xf32>, %y: tensor<4xf32>) -> tensor<?x2xf32> {
      %c0 = arith.constant 0 : index
      %two = arith.constant 2 : i64
      %a = shape.shape_of %x : tensor<?x4xf32> -> tensor<2xindex>
      %b = shape.shape_of %y : tensor<4xf32> -> tensor<1xindex>
      %s = shape.broadcast %a, %b : tensor<2xindex>, tensor<1xindex> -> tensor<2xindex>
      %z = stablehlo.dynamic_broadcast_in_dim %y, %s, dims = [1] : (tensor<4xf32>, tensor<2xindex>) -> tensor<?x4xf32>
      %sum = stablehlo.add %x, %z : tensor<?x4xf32>
      %n = tensor.dim %x, %c0 : tensor<?x4xf32>
      %i = arith.index_cast %n : index to i64
      %rows = arith.muli %i, %two : i64
      %shape = tensor.from_elements %rows, %two : tensor<2xi64>
      %r = stablehlo.dynamic_reshape %sum, %shape : (tensor<?x4xf32>, tensor<2xi64>) -> tensor<?x2xf32>
      return %r : tensor<?x2xf32> }"""
    graph = specialise(from_mlir(parse_module(text)), [(3, 4), (4,)])
    np.testing.assert_array_equal(run(graph, normal(3, 4), normal(4))[0], (normal(3, 4) + normal(4)).reshape(6, 2))


def scanned(x, weights):
    def layer(x, weight):
        x = jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ weight), x)
        return x, x.sum()

    return jax.lax.scan(layer, x, weights, reverse=True)


def test_unroll():
    arrays = normal(2, 4), normal(3, 4, 4)
    graph = unroll(graph_of(scanned, *arrays))
    assert (names(graph).count("tanh"), names(graph).count("while")) == (6, 0)
    assert_computes(run(graph, *arrays), scanned, *arrays)


def test_a_loop_whose_trips_depend_on_the_input_stays_and_is_interpreted():
    def function(x):
        return jax.lax.while_loop(
            lambda x: x.sum() < 100, lambda x: jax.lax.cond(x[0] > 4, jnp.square, lambda x: 2 * x, x), x
        )

    graph = unroll(graph_of(function, x := np.float32([1, 2])))
    assert "while" in names(graph)
    assert_computes(Interpreter().run(graph.results, lambda _: x), function, x)


def run_split(pieces, *arrays):
    """With the original's arguments and results."""
    graph, parts = pieces.graph, [part.of(arrays[part.whole]) for part in pieces.arguments]
    outputs = list(zip(pieces.results, Interpreter().run(graph.results, lambda x: parts[x.index]), strict=True))

    def joined(own, depth):
        if len(own[0][0].bands) == depth:
            return own[0][1]
        layers = [list(each) for _, each in itertools.groupby(own, lambda each: each[0].bands[depth])]
        return np.concatenate([joined(each, depth + 1) for each in layers], own[0][0].bands[depth].axis)

    return [joined(list(own), 0) for _, own in itertools.groupby(outputs, lambda each: each[0].whole)]


def grouped(x, weight):
    first, second = jnp.split((x @ weight).reshape(2, 2, 3, 2), [2], axis=2)
    return first * second


def fused(x, stacked):
    for layer in range(2):
        first, second = jnp.split(x @ stacked[layer].T, [4], axis=-1)
        x = first * second.sum(-1, keepdims=True)
    return x


@pytest.mark.parametrize(
    ("function", "shape", "parts"),
    [
        (scanned, (3, 4, 4), [(1, 4, 4)] * 3),
        (fused, (2, 6, 4), [(1, 4, 4), (1, 2, 4)] * 2),
        (grouped, (4, 12), [(4, 8), (4, 4)]),
    ],
)
def test_split(function, shape, parts):
    arrays = normal(2, 4), normal(*shape)
    pieces = split(unroll(graph_of(function, *arrays)))
    assert [argument.shape for argument in pieces.graph.arguments] == [(2, 4), *parts]
    assert_computes(run_split(pieces, *arrays), function, *arrays)


def test_the_halves_that_rope_turns_are_not_split():
    def function(x, weight):
        low, high = jnp.split(x @ weight, 2, -1)
        return jnp.concatenate([low - high, high + low], -1)

    assert len(split(graph_of(function, normal(2, 4), normal(4, 6))).graph.arguments) == 2


@pytest.mark.parametrize("scatter", [False, True])
def test_a_stack_that_is_written_and_read_becomes_its_layers(scatter):
    def function(x, at, stack):
        for layer in range(3):
            if scatter:
                stack = stack.at[layer, at + jnp.arange(2)].set(x)
            else:
                stack = jax.lax.dynamic_update_slice(stack, x[None], (layer, at, 0))
            x = x + stack[layer].sum(0)
        return x, stack

    arrays = normal(2, 4), np.int32(1), normal(3, 5, 4)
    pieces = split(graph_of(function, *arrays))
    assert (
        [each.shape for each in pieces.graph.arguments[2:]]
        == [x.shape for x in pieces.graph.results[1:]]
        == [(1, 5, 4)] * 3
    )
    assert_computes(run_split(pieces, *arrays), function, *arrays)


@pytest.mark.parametrize(
    ("function", "shape", "axis", "is_whole"),
    [
        (lambda x, w: x @ w.T, (60, 40), 1, False),
        (lambda x, w: w[10:50] @ x.T, (60, 40), 1, False),
        (lambda x, w: jnp.einsum("td,dhk->thk", x, w), (40, 6, 10), 0, False),
        (lambda x, w: w[jnp.array([3, 59])] + x, (60, 40), 1, False),
        (lambda x, w: x @ jnp.tanh(w), (40, 60), 0, True),
        (lambda x, w: x @ w.reshape(40, 60), (60, 40), 1, True),
    ],
)
def test_low_rank(function, shape, axis, is_whole):
    x, graph = normal(2, 40), graph_of(function, normal(2, 40), normal(*shape))
    first, second = (normal(*each.shape) / 4 for each in factor_types(graph.arguments[1].type, axis))
    factored = low_rank(graph, {1: axis})
    assert any(node.result.type.size == 2400 for node in factored.nodes) == is_whole
    np.testing.assert_allclose(run(factored, x, first, second)[0], function(x, (first * second).sum(-1)), atol=1e-4)


def test_widen():
    def function(x):
        return jax.nn.softmax(x * 0.75, axis=-1) + x.astype(np.float32).sum().astype(x.dtype)

    x = normal(3, 50).astype(jnp.bfloat16)
    graph = widen(graph_of(function, x))
    assert graph.float_types() == {np.dtype(np.float32)}
    assert_computes(run(graph, x.astype(np.float32)), function, x.astype(np.float32))


def test_fold():
    def function(x):
        y = x.T.reshape(-1).reshape(4, 1, 3).swapaxes(0, 1)[0].T
        return jnp.exp(y) * jnp.exp(x.T.T) + jax.lax.dynamic_slice(x, (jnp.arange(3).sum() + 7, 0), (1, 4))

    graph = fold(graph_of(function, normal(3, 4)))
    assert names(graph) == ["exponential", "multiply", "slice", "broadcast_in_dim", "add"]
    assert_computes(run(graph, normal(3, 4)), function, normal(3, 4))


COLLECTIVES = {
    "psum": (partial(jax.lax.psum, axis_name="d"), P()),
    "pmax": (partial(jax.lax.pmax, axis_name="d"), P()),
    "all_gather": (partial(jax.lax.all_gather, axis_name="d", axis=1, tiled=True), P("d")),
    "psum_scatter": (partial(jax.lax.psum_scatter, axis_name="d", scatter_dimension=1, tiled=True), P(None, "d")),
    "all_to_all": (partial(jax.lax.all_to_all, axis_name="d", split_axis=1, concat_axis=0, tiled=True), P("d")),
    "ppermute": (partial(jax.lax.ppermute, axis_name="d", perm=[(0, 1), (1, 2)]), P("d")),
    "axis_index": (lambda x: x * jax.lax.axis_index("d"), P("d")),
    "in a loop": (lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x + jax.lax.psum(x, "d"), x), P("d")),
}


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_unshard(name, dialect):
    collective, spec = COLLECTIVES[name]
    mesh = Mesh(jax.devices("cpu")[:3], "d")
    function = jax.shard_map(
        lambda x: collective(jnp.sin(x)), mesh=mesh, in_specs=P("d"), out_specs=spec, check_vma=False
    )
    graph = normalise(unshard(unroll(graph_of(function, x := normal(6, 9), dialect=dialect))))
    assert_computes(run(graph, x), function, x)


def test_unshard_on_a_mesh_of_two_axes():
    def local(x, weight):
        return jax.lax.psum(x @ weight, "model") + jax.lax.axis_index("data")

    mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    function = jax.shard_map(local, mesh=mesh, in_specs=(P("data", "model"), P("model")), out_specs=P("data"))
    x, weight = normal(2, 8), normal(8, 3)
    text = jax.jit(function).trace(x, weight).lower(lowering_platforms=("cpu",)).as_text()
    graph = unshard(inline(from_mlir(parse_module(text))))
    np.testing.assert_allclose(run(graph, x, weight)[0], x @ weight + [[0], [1]], atol=1e-5)


@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.slow)])
def test_stablehlos_own_programs_keep_their_values(shared, tmp_path, step):
    """Each program returns what it checks. The passes must keep it to the rounding of its types."""
    with tarfile.open(shared / "stablehlo_testdata.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    changed = []
    for file in sorted(tmp_path.rglob("*.mlir"))[::step]:
        graph, constants, _ = prepare(open_program(file).function().lower({}).module, [])
        arrays = list(map(constant_array, constants))
        before = run(graph, *arrays)
        plain = normalise(unshard(unroll(graph)))
        pieces = split(fold(plain))
        wide = widen(plain)
        lines = {node.line for node in graph.walk()}
        assert {node.line for each in (pieces.graph, wide) for node in each.walk()} <= lines
        folded = run_split(pieces, *arrays)
        widened = run(wide, *(x.astype(y.type.dtype) for x, y in zip(arrays, wide.arguments, strict=True)))
        for expected, same, close in zip(before, folded, widened, strict=True):
            # A narrow result may have overflowed, or have been rounded at each step of a sum.
            close = np.where(np.isfinite(expected), close.astype(expected.dtype), expected)
            # Run one by one, operations round otherwise than when XLA fuses them: by 1.5e-5 in a complex pow or tanh.
            if relative_error(same, expected) > 5e-5 or relative_error(close, expected, average=True) > 0.05:
                changed.append(file.stem)
    assert changed == []


@pytest.mark.parametrize(
    ("actual", "expected", "options", "error"),
    [
        ([3, -3, 3.6], [3, -3, 3], {}, 0.2),
        ([3, -3, 3.6], [3, -3, 3], {"atol": 0.3}, 0.1),
        ([4, 3, 3, 3], [3, 3, 3, 3], {"average": True}, 1 / 6),
        ([[1.5, 1], [100, 100]], [[1, 1], [100, 100]], {"by_row": True}, 0.5),
        ([np.nan, -np.inf, 2.5], [np.nan, -np.inf, 2], {}, 0.25),
        ([-1e9, 2.5], [-1e9, 2], {}, 0.25),
        ([np.nan, 1], [1, 1], {}, np.inf),
        ([1, 1], [np.inf, 1], {}, np.inf),
        ([0, 1e-30], [0.0, 0], {}, np.inf),
        ([1j], [1], {}, 2**0.5),
        ([], [], {}, 0),
    ],
)
def test_the_measure_of_error(actual, expected, options, error):
    assert relative_error(np.array(actual), np.array(expected), **options) == pytest.approx(error)
