"""`hloserve diff`, and the same from Python."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib.mlir.dialects import stablehlo

import hlo
from hlo.formats.tracing import lower_with_constants
from tests.commands import hloserve
from tests.hlo import diff_mutations
from tests.hlo.mutations import dump_text
from tests.hlo.test_verify import some_slow

WIDTH, LAYERS = 12, 3


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


LAYER = {
    "gain": f32(WIDTH),
    "q": f32(WIDTH, WIDTH),
    "k": f32(WIDTH, WIDTH),
    "up": f32(WIDTH, 24),
    "down": f32(24, WIDTH),
}
ARGUMENTS = jax.ShapeDtypeStruct((2, 5), np.int32), f32(2, 5), f32(40, WIDTH), [LAYER] * LAYERS


def norm(x, layer, epsilon=1e-5):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)


def attend(x, q, k):
    return jax.nn.softmax((x @ q) @ (x @ k).mT / WIDTH**0.5) @ x


def feed_forward(x, up, down):
    return jax.nn.gelu(x @ up) @ down


def encoder(norm=norm, attend=attend, feed_forward=feed_forward):
    def forward(tokens, scale, table, layers):
        x = table[tokens] * scale[..., None]
        for index, layer in enumerate(layers):
            x += attend(norm(x, index) * layer["gain"], layer["q"], layer["k"])
            x += feed_forward(norm(x, index), layer["up"], layer["down"])
        return x

    return forward


def text_of(function, *arguments, **options):
    return lower_with_constants(jax.jit(function, keep_unused=True), *arguments or ARGUMENTS).as_text(**options)


@pytest.fixture
def diff(tmp_path):
    """Texts or paths go in, and the JSON comes out, with the lines that it names."""

    def diff(left, right, *options):
        files = []
        for name, module in (("left", left), ("right", right)):
            files.append(tmp_path / name if isinstance(module, str | bytes) else module)
            if isinstance(module, str | bytes):
                files[-1].write_bytes(module.encode() if isinstance(module, str) else module)
        result = hloserve("diff", *files, "--json", *options)
        report = json.loads(result.stdout)
        assert result.exit_code == {"same": 0, "different": 1, "error": 2}[report["verdict"]]
        return report

    return diff


@pytest.fixture(params=["whole", "segments"])
def method(request, monkeypatch):
    """With no time to spend, small modules are compared as large ones are."""
    if request.param == "segments":
        monkeypatch.setattr("hlo.diff.comparison.WHOLE_BUDGET", 0)
        monkeypatch.setattr("hlo.compare.segments._FOLLOWING_BUDGET", 0)
    return request.param


def line_of(text, pattern, index=0):
    return [number for number, line in enumerate(text.split("\n"), 1) if re.search(pattern, line)][index]


def edit(text, pattern, replacement, index):
    lines, number = text.split("\n"), line_of(text, pattern, index)
    lines[number - 1] = re.sub(pattern, replacement, lines[number - 1])
    return "\n".join(lines), number


def lines(report):
    return report["first_difference"]["left_line"], report["first_difference"]["right_line"]


def plain_softmax(x, q, k):
    scores = jnp.exp(jnp.einsum("bid,bjd->bij", x * WIDTH**-0.5 @ q, x @ k))
    return scores @ x / scores.sum(-1, keepdims=True)


REWRITES = {
    "a root and a division": {"norm": lambda x, _: x / jnp.sqrt(jnp.sum(x**2, -1, keepdims=True) * (1 / WIDTH) + 1e-5)},
    "a scale moved through a product": {"attend": plain_softmax},
    "products in another order": {"attend": lambda x, q, k: jax.nn.softmax(x @ (q @ k.T) @ x.mT / WIDTH**0.5) @ x},
    "a product in halves": {
        "feed_forward": lambda x, up, down: sum(feed_forward(x, up[:, s : s + 12], down[s : s + 12]) for s in (0, 12))
    },
}


@pytest.mark.parametrize("name", REWRITES)
def test_an_algebraic_rewrite_is_the_same(diff, name, method):
    report = diff(text_of(encoder()), text_of(encoder(**REWRITES[name])))
    assert (report["verdict"], "whole" in report["method"]) == ("same", method == "whole")
    assert report["proved"]


def test_identical_graphs_need_no_run(diff, monkeypatch):
    monkeypatch.setattr("hlo.ir.slice._compile", None)
    text = text_of(encoder())
    saved = "\ufeffMy model\r\n" + re.sub(r"add (%\w+), (%\w+)", r"add \2, \1", text).replace("\n", "\r\n")
    for other in (saved, stablehlo.serialize_portable_artifact_str(text, "1.0.0")):
        assert diff(text, other)["verdict"] == "same"


EDITS = {
    "a root": ("stablehlo.rsqrt", "stablehlo.sqrt", 3),
    "operands swapped": (r"subtract (%\w+), (%\w+)", r"subtract \2, \1", 1),
    "axes swapped": (r"contracting_dims = \[2\] x \[0\](.*tensor<12x12xf32>)", r"contracting_dims = [2] x [1]\1", 2),
    "a reduction": ("applies stablehlo.add", "applies stablehlo.maximum", 3),
    "another weight": (r"%arg10, contracting", "%arg5, contracting", 0),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_placed(diff, name, method):
    edited, line = edit(text := text_of(encoder()), *EDITS[name])
    assert lines(diff(text, edited)) == (line, line)


def test_an_epsilon_that_barely_moves_the_outputs_is_found(diff, method):
    edited = text_of(encoder(norm=lambda x, layer: norm(x, layer, 1.01e-5 if layer == 1 else 1e-5)))
    report = diff(text_of(encoder()), edited)
    assert report["outputs"][0]["error"] < 1e-5
    assert abs(lines(report)[1] - line_of(edited, "rsqrt", 2)) <= 3


def test_a_fault_is_placed_among_rewrites(diff):
    rewritten = text_of(encoder(attend=plain_softmax, **REWRITES["a product in halves"]))
    edited, line = edit(rewritten, "stablehlo.rsqrt", "stablehlo.sqrt", 3)
    assert lines(diff(text := text_of(encoder()), edited)) == (line_of(text, "rsqrt", 3), line)


def test_a_change_that_reaches_no_output_is_no_difference(diff):
    def shifted(x):
        return jax.nn.softmax(x + x.mean(-1, keepdims=True))

    assert diff(text_of(jax.nn.softmax, f32(3, 9)), text_of(shifted, f32(3, 9)))["verdict"] == "same"


def test_the_report_has_the_source_and_the_page_escapes_it(diff, tmp_path, browser):
    def faulty(x):
        with jax.named_scope("<b>block"):
            return jax.lax.sin(x)

    texts = [text_of(each, f32(4), debug_info=True) for each in (jnp.cos, faulty)]
    found = diff(*texts, "--html", tmp_path / "page.html")["first_difference"]
    assert re.fullmatch(
        rf".*test_diff.py:{faulty.__code__.co_firstlineno + 2} \(.*<b>block/sin\)", found["right_source"]
    )
    assert found["right_source"] in hloserve("diff", tmp_path / "left", tmp_path / "right").stdout
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.set_content((tmp_path / "page.html").read_text())
    assert all(each in page.inner_text("body") for each in ("DIFFERENT", "<b>block/sin", "stablehlo.cosine"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def narrowed(arguments, dtype=jnp.bfloat16):
    return jax.tree.map(lambda x: x.update(dtype=dtype) if x.dtype == np.float32 else x, arguments)


def test_the_bfloat16_version_is_the_same_and_its_rounding_is_given(diff, tmp_path):
    wide, narrow = text_of(encoder()), text_of(encoder(), *narrowed(ARGUMENTS))
    report = diff(wide, narrow)
    rounding = report["rounding"]
    assert (report["verdict"], rounding["side"], 1e-3 < rounding["error"] < 0.1) == ("same", "right", True)
    assert f"stablehlo.{rounding['operation']}" in narrow.split("\n")[rounding["line"] - 1]
    assert [diff(wide, narrow, "--rtol", each)["verdict"] for each in (1e-4, 0.5)] == ["different", "same"]


def test_rounding_hides_no_fault(diff):
    faulty = text_of(encoder(attend=lambda x, q, k: attend(x, q + q / 64, k)), *narrowed(ARGUMENTS))
    assert diff(text_of(encoder()), faulty)["verdict"] == "different"


def test_a_type_that_overflows_is_a_difference(diff):
    def function(x):
        return (x * 1000) ** 2 / 1024

    text = text_of(function, *narrowed([f32(50)], np.float16))
    found = diff(text_of(function, f32(50)), text)["first_difference"]
    assert ("overflows" in found["message"], found["right_line"]) == (True, line_of(text, "multiply", 1))


def test_tolerances_override(diff):
    left, right = text_of(jnp.tanh, f32(50)), text_of(lambda x: jnp.tanh(x) + 0.01, f32(50))
    options = [(), ("--atol", 0.02), ("--atol", 0.005), ("--rtol", 0.1), ("--rtol", 0.001), ("--rtol", "nan")]
    verdicts = [diff(left, right, *each)["verdict"] for each in options]
    assert verdicts == ["different", "same", "different", "same", "different", "error"]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_hlo_before_and_after_the_optimiser(diff, dtype):
    lowered = jax.jit(encoder()).lower(*narrowed(ARGUMENTS, dtype))
    before, after = lowered.as_text("hlo"), lowered.compile().as_text()
    assert " fusion(" in after
    assert diff(before, after)["verdict"] == "same"
    edited, line = edit(after, r" rsqrt\(", " sqrt(", 1)
    found = diff(before, edited)["first_difference"]
    assert (found["right_line"], "test_diff.py" in found["right_source"]) == (line, True)
    assert found["left_operation"] == "rsqrt" or dtype != np.float32


def sharded(missing=None):
    mesh, count = Mesh(jax.devices("cpu")[:3], "d"), iter(range(LAYERS))

    def local(x, up, down):
        partial = feed_forward(x, up, down)
        return partial if next(count) == missing else jax.lax.psum(partial, "d")

    def each_layer(*arrays):
        specs = {"in_specs": (P(), P(None, "d"), P("d")), "out_specs": P(), "check_vma": False}
        return jax.shard_map(lambda *x: local(*x), mesh=mesh, **specs)(*arrays)

    return text_of(encoder(feed_forward=each_layer))


def test_the_sharded_version_is_the_same_unless_a_sum_is_missing(diff):
    assert diff(text := text_of(encoder()), sharded())["verdict"] == "same"
    faulty = sharded(missing=1)
    assert abs(lines(diff(text, faulty))[1] - line_of(faulty, "sdy.return", 1)) <= 2


def test_the_program_of_one_device_after_partitioning(diff):
    mesh, arguments = Mesh(jax.devices("cpu")[:3], "d"), (f32(6, WIDTH), f32(WIDTH, 24), f32(24, WIDTH))
    for specs in ([P(), P(None, "d"), P("d")], [P("d"), P(), P()]):
        jitted = jax.jit(feed_forward, in_shardings=[NamedSharding(mesh, each) for each in specs])
        text = jitted.lower(*arguments).compile().as_text()
        assert diff(text_of(feed_forward, *arguments), text)["verdict"] == "same"
        without = re.sub(r"all-reduce\((%[\w.]+)\).*", r"copy(\1)", text)
        assert diff(text_of(feed_forward, *arguments), without)["verdict"] == (
            "same" if without == text else "different"
        )


def test_a_scan_is_its_layers(diff):
    def layer(x, weight):
        return jnp.tanh(x @ weight), None

    def unrolled(x, weights, count=3):
        return x if not count else layer(unrolled(x, weights, count - 1), weights[count - 1])[0]

    scan = text_of(lambda x, weights: jax.lax.scan(layer, x, weights)[0], *(arguments := (f32(2, 4), f32(3, 4, 4))))
    assert diff(scan, text_of(unrolled, *arguments))["verdict"] == "same"
    edited, line = edit(scan, "stablehlo.tanh", "stablehlo.sine", 0)
    assert lines(diff(scan, edited)) == (line, line)


def test_a_loop_that_never_ends_is_given_up(diff, monkeypatch):
    monkeypatch.setattr("hlo.ir.interpreter.MAX_LOOP_STEPS", 500)
    texts = [text_of(lambda x, f=f: jax.lax.while_loop(lambda x: x == x, f, x), f32()) for f in (jnp.sin, jnp.cos)]
    assert "had not ended" in diff(*texts)["error"]


@pytest.mark.parametrize(
    ("left", "right", "reason"),
    [
        (lambda x: jnp.sqrt(-1 - x * x), lambda x: jnp.log(-2 - x * x), "no finite value"),
        (lambda x: jnp.exp(-x * x - 900), lambda x: jnp.exp(-x * x - 901), "did not depend on the inputs"),
    ],
)
def test_a_run_that_shows_nothing_is_never_called_the_same(diff, left, right, reason):
    for options in ((), ("--rtol", 0.1)):
        assert reason in diff(text_of(left, f32(4)), text_of(right, f32(4)), *options)["error"]


INTEGERS = jax.ShapeDtypeStruct((4, 8), np.int32)
RARE = {
    "a branch": (lambda x: jnp.clip(x, 0, 6), lambda x: jnp.maximum(x, 0), f32(4, 8)),
    "a NaN": (lambda x: jnp.where(x > 20, x, 2 * x), lambda x: jnp.where(x > 20, jnp.nan, 2 * x), f32(4, 8)),
    "a clipped weight": (lambda x, w: x @ w, lambda x, w: x @ jnp.clip(w, -0.1, 0.1), f32(2, 512), f32(512, 8)),
    "a boundary": (lambda x: (x >= 0) + x, lambda x: (x > 0) + x, f32(4, 8)),
    "one id": (lambda x: x * (x != 50256), lambda x: x * (x != 50257), INTEGERS),
    "high bits": (lambda x: x & 0xFFFF, lambda x: x & 0xFFFFFF, INTEGERS),
    "a repeated index": (lambda x, i: x.at[i].add(1), lambda x, i: x.at[i].set(x[i] + 1), f32(1000, 8), INTEGERS),
    "8 bits": (lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype) * 2, lambda x: x * 2, f32(4, 8)),
}


@pytest.mark.parametrize("name", RARE)
def test_a_difference_that_few_inputs_show(diff, name):
    left, right, *arguments = RARE[name]
    for options in ((), ("--rtol", 1e-6)):
        assert diff(text_of(left, *arguments), text_of(right, *arguments), *options)["verdict"] == "different"


def test_real_inputs(diff, tmp_path):
    left, right = text_of(lambda x: jnp.minimum(x, 1e5), f32(4)), text_of(lambda x: jnp.minimum(x, 2e5), f32(4))
    for values, verdict in (([1, 2, 3, 4], "same"), ([1, 2, 3, 3e5], "different"), ([1, 2], "error")):
        np.savez(tmp_path / "in.npz", input_0=np.float32(values))
        assert diff(left, right, "--inputs", tmp_path / "in.npz")["verdict"] == verdict


def test_indices_are_taken_to_be_in_range_and_variances_are_not_taken_to_be_positive(diff):
    def left(table, indices, variance):
        return table.at[indices].get(mode="fill") * jax.lax.rsqrt(variance + 1e-5)

    def right(table, indices, variance):
        return table.at[indices].get(mode="clip") / jnp.sqrt(variance + 1e-5)

    def guarded(table, indices, variance):
        return right(table, indices, jnp.maximum(variance, 0))

    arguments = f32(7, 3), jax.ShapeDtypeStruct((20,), np.int32), f32(3)
    report = diff(text_of(left, *arguments), text_of(right, *arguments))
    assert (report["proved"], report["assumed"][-1]) == (True, "indices are in range: input_1")
    assert diff(text_of(left, *arguments), text_of(guarded, *arguments))["verdict"] == "different"


def test_arguments_are_paired_by_name_and_else_by_position(diff):
    functions = (lambda a, b: a - b), (lambda b, a: a - b)
    named, bare = ([text_of(each, f32(3), f32(3), debug_info=info) for each in functions] for info in (True, False))
    assert [diff(*each)["verdict"] for each in (named, bare)] == ["same", "different"]
    assert re.search(
        r"cannot be paired.*float32\[3\].*float32\[4\]", diff(bare[0], text_of(functions[0], f32(4), f32(4)))["error"]
    )
    assert "cannot be paired: the left takes 2" in diff(bare[0], text_of(jnp.negative, f32(3)))["error"]


def test_other_results_are_a_difference(diff):
    for other, words in ((lambda x: (x, x), "the left returns"), (jnp.sum, "float32[] in the right")):
        assert words in diff(text_of(jnp.negative, f32(3)), text_of(other, f32(3)))["first_difference"]["message"]


def test_a_dynamic_size_is_the_other_modules(diff):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    exported = bytes(jax.export.export(jax.jit(lambda x: x.mean(0)))(spec).serialize())
    assert diff(exported, text_of(lambda x: x.sum(0) / 5, f32(5, 3)))["verdict"] == "same"
    assert diff(exported, text_of(lambda x: x.sum(0) / 8, f32(5, 3)))["verdict"] == "different"


def write_bundle(folder, weights, x=f32(2, WIDTH)):  # noqa: B008
    for part in ("functions", "data"):
        (folder / part).mkdir(parents=True)
    text = text_of(lambda x, *w: jnp.tanh(x @ w[0]) @ w[1], x, *weights.values())
    (folder / "functions/forward.bytecode").write_bytes(stablehlo.serialize_portable_artifact_str(text, "1.0.0"))
    locations = [{"type_": "input_arg", "position": 0, "name": ""}]
    for name, array in weights.items():
        locations.append({"type_": "parameter", "position": -1, "name": name})
        with (folder / "data" / name).open("wb") as file:
            np.save(file, array)
    (folder / "functions/forward.meta").write_text(json.dumps({"input_locations": locations}))
    return folder, text


def test_a_bundles_own_weights_are_used_and_one_that_differs_is_named(diff, tmp_path):
    weights = dict(
        zip(("fc1", "fc2"), np.random.default_rng(0).normal(0, 0.3, (2, WIDTH, WIDTH)).astype("f4"), strict=True)
    )
    bundle, text = write_bundle(tmp_path / "a", weights)
    report = diff(bundle, write_bundle(tmp_path / "b", weights | {"fc2": weights["fc2"].T.copy()})[0])
    assert (report["first_difference"]["weight"], report["differing_weights"]) == ("fc2", ["fc2"])
    assert diff(bundle, text)["verdict"] == "same"
    narrow = {name: array.astype(jnp.bfloat16) for name, array in weights.items()}
    assert diff(bundle, write_bundle(tmp_path / "c", narrow, narrowed(f32(2, WIDTH)))[0])["verdict"] == "same"


def test_weights_inside_the_text(diff):
    weight = np.random.default_rng(0).normal(size=(80, 80)).astype(np.float32)
    left, folded, other = (
        text_of(each, f32(2, 80))
        for each in (lambda x: x @ weight / 3, lambda x: x @ (weight / 3), lambda x: x @ weight.T / 3)
    )
    assert [diff(left, each)["verdict"] for each in (folded, other)] == ["same", "different"]
    elided = re.sub(r'dense<"0x\w+">', "dense_resource<__elided__>", left)
    assert "leave out" in diff(elided, elided)["assumed"][0]
    assert "elided" in diff(elided, left)["error"]


def test_a_constant_that_jax_made_an_argument_is_an_assumption(diff):
    plain = text_of(jnp.matmul, f32(3, 3), f32(3, 2))
    hoisted = plain.replace("%arg0: tensor<3x3xf32>", "%arg0: tensor<3x3xf32> {jax.const = true}")
    assert not diff(plain, plain)["assumed"]
    assert "the 1 constants that JAX made arguments" in diff(hoisted, hoisted)["assumed"][0]


def test_what_cannot_be_read_or_run_is_an_error(diff, tmp_path):
    text = text_of(jnp.negative, f32(3))
    unknown = re.sub(r"stablehlo.negate (%\w+) : (\S+)", r"stablehlo.custom_call @acme(\1) : (\2) -> \2", text)
    assert re.search(r"right: line 3: .*@acme", diff(text, unknown)["error"])
    assert "absent" in diff(text, tmp_path / "absent")["error"]


def test_from_python_beside_the_commands(tmp_path):
    (tmp_path / "a").write_text(text_of(lambda x, y: x - y, f32(2), f32(2)))
    (tmp_path / "b").write_text(text_of(lambda x, y: y - x, f32(2), f32(2)))
    (tmp_path / "llama").write_text(dump_text("xla_prefill"))
    module, x = hlo.load(tmp_path / "a"), np.float32([1, 5])
    assert module(3 * x, input_1=x)[0].tolist() == [2, 10]
    assert module.inspect()["functions"][0]["operations"] == {"subtract": 1}
    assert module.diff(module)
    verdict = module.diff(str(tmp_path / "b"))
    assert (bool(verdict), verdict.to_json()["first_difference"]["left_line"]) == (False, 3)
    assert "DIFFERENT at line 3" in repr(verdict)
    assert [(bool(x), x.verdict) for x in (module.verify(), hlo.load(tmp_path / "llama").verify())] == [
        (False, "error"),
        (True, "match"),
    ]
    with pytest.raises(ValueError, match="float64"):
        module(np.ones(2), x)
    assert (
        subprocess.run([sys.executable, "-m", "hlo.diff", "a", "b"], cwd=tmp_path, capture_output=True).returncode == 1
    )


def test_verify_against_compares_any_two_modules(tmp_path):
    (tmp_path / "gpt2").write_text(text := dump_text("hf_gpt2"))
    edited, line = edit(text, "stablehlo.tanh", "stablehlo.sine", 1)
    (tmp_path / "edited").write_text(edited)
    same, other = (
        hloserve("verify", tmp_path / "gpt2", "--against", tmp_path / x, "--json") for x in ("gpt2", "edited")
    )
    assert (same.exit_code, other.exit_code, json.loads(other.stdout)["first_mismatch"]["line"]) == (0, 1, line)


@pytest.mark.parametrize("seed", some_slow(range(8), quick=[0, 1, 2, 4]))
def test_random_edits_are_judged_as_float64_judges_them(seed, tmp_path):
    (tmp_path / "gpt2.mlir").write_text(dump_text("hf_gpt2"))
    judgement = diff_mutations.judge(seed, {tmp_path / "gpt2.mlir": 1})
    assert judgement.agrees
    assert not judgement.changed or judgement.distance <= 2
