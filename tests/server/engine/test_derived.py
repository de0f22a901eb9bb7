"""The step that is derived from a module's graph, against the same function run by JAX on the whole text."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.offline import lower_step
from hlo.compile.incremental import derive, masks
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.roles import read_inputs
from hlo.formats.sources import open_program
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels
from server import Engine
from server.engine.options import Options
from server.engine.plan import make_plan
from server.engine.startup import derived_check
from server.engine.startup.module_source import ModuleSource
from server.engine.startup.start import choose_kernels
from tests.commands import hloserve, server_process
from tests.hlo.coreml import programs
from tests.hlo.exporters import twisted
from tests.hlo.test_verify import some_slow

RANDOM = np.random.default_rng(1)
PROMPTS = [RANDOM.integers(twisted.VOCABULARY, size=length).tolist() for length in (1, 16, 45)]
NEW_TOKENS, LENGTH = 10, 64
EXPERTS, WIDE = 6, 32
INTO, OUT_OF, ROUTER, UP, DOWN = (
    jnp.asarray(RANDOM.normal(0, shape[-2] ** -0.5, shape), np.float32)
    for shape in [
        (twisted.HIDDEN, WIDE),
        (WIDE, twisted.HIDDEN),
        (WIDE, EXPERTS),
        (EXPERTS, WIDE, WIDE),
        (EXPERTS, WIDE, WIDE),
    ]
)


def earlier(x, by):
    return jnp.pad(x, ((0, 0), (by, 0), (0, 0)))[:, : x.shape[1]]


def recurrence(x):
    def step(state, token):
        return (state := 0.8 * state + jnp.tanh(token + state @ INTO @ OUT_OF)), state

    return x + jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def linear_attention(x, is_delta):
    def step(state, token):
        query, key, value = jnp.tanh(token).reshape(-1, 3, 2, 8).swapaxes(0, 1)
        state = state * jax.nn.sigmoid(query)[..., None]
        if is_delta:
            value = (value - (state * key[..., None]).sum(-2)) * 0.3
        state = state + key[..., None] * value[..., None, :]
        return state, (state * query[..., None]).sum(-2)

    read = jax.lax.scan(step, jnp.zeros((x.shape[0], 2, 8, 8)), jnp.tile(x, 3).swapaxes(0, 1) * UP[0, :3, :16].ravel())[
        1
    ]
    return x + read.swapaxes(0, 1).reshape(x.shape)


def convolution(x):
    taps = np.linspace(-1, 1, 3 * twisted.HIDDEN, dtype=np.float32).reshape(3, 1, -1)
    layout = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x, taps, (1,), [(2, 0)], None, None, layout, twisted.HIDDEN)


def mixture(experts):
    """A twist that adds a mixture. `experts` takes the rows, the best scores and their places."""

    def stream(x):
        best, chosen = jax.lax.top_k((rows := x @ INTO) @ ROUTER, 2)
        return x + experts(rows, jax.nn.softmax(best), chosen) @ OUT_OF

    return {"stream": stream}


def shares_of_all(shares, chosen):
    return (jax.nn.one_hot(chosen, EXPERTS) * shares[..., None]).sum(-2)


def gathered(x, shares, chosen):
    hidden = jax.nn.gelu(jnp.einsum("btd,btkdf->btkf", x, UP[chosen]))
    return (jnp.einsum("btkf,btkfd->btkd", hidden, DOWN[chosen]) * shares[..., None]).sum(-2)


def masked_after(x, shares, chosen):
    results = jnp.einsum("btef,efd->bted", jax.nn.gelu(jnp.einsum("btd,edf->btef", x, UP)), DOWN)
    return jnp.einsum("bted,bte->btd", results, shares_of_all(shares, chosen))


def masked_between(x, shares, chosen):
    hidden = jax.nn.gelu(jnp.einsum("btd,edf->btef", x, UP)) * shares_of_all(shares, chosen)[..., None]
    return jnp.einsum("btef,efd->btd", hidden, DOWN)


def masked_in_a_loop(x, shares, chosen):
    weights = shares_of_all(shares, chosen)
    return sum(jax.nn.gelu(x @ UP[each]) @ DOWN[each] * weights[..., each, None] for each in range(EXPERTS))


MIXTURES = {each.__name__: mixture(each) for each in (gathered, masked_after, masked_between, masked_in_a_loop)}
TWISTS = MIXTURES | {
    "sink_tokens": {"seen": lambda x, q, k: x & ((q - k < 20) | (k < 4))},
    "chunks": {"seen": lambda x, q, k: x & (q // 24 == k // 24)},
    "distance_bias": {"scores": lambda x, q, k: jnp.tanh(x) - jnp.log1p(jnp.abs(q - k))},
    "sink_logit": {"softmax": lambda x: jax.nn.softmax(jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1))[..., :-1]},
    "positions_added": {"embedded": lambda x, at: x + jnp.sin(at[:, None] * jnp.arange(twisted.HIDDEN))},
    "blanked_token": {"embedded": lambda x, tokens: x * (tokens % 3 != 0)[..., None]},
    "token_shift": {"embedded": lambda x: x + 0.5 * earlier(x, 1) - earlier(x, 3)},
    "convolution": {"embedded": lambda x: convolution(x)},
    "running_mean": {"embedded": lambda x, at: jnp.cumsum(x, 1) / (at[:, None] + 1)},
    "recurrence": {"embedded": lambda x: recurrence(x)},
    "linear_attention": {"embedded": lambda x: linear_attention(x, is_delta=False)},
    "delta_rule": {"embedded": lambda x: linear_attention(x, is_delta=True)},
}


def continuation(prompt, twists, count=NEW_TOKENS):
    """JAX's own greedy tokens, and their log-probabilities."""
    text, forward = np.zeros((1, LENGTH), np.int32), jax.jit(partial(twisted.forward, twisted.weights(), **twists))
    text[0, : len(prompt)], logprobs = prompt, []
    for at in range(len(prompt), len(prompt) + count):
        row = np.asarray(jax.nn.log_softmax(forward(text))[0, at - 1])
        text[0, at] = row.argmax()
        logprobs.append(row.max())
    return text[0, len(prompt) :][:count].tolist(), logprobs


def logprobs_of(completion):
    return [token.logprob for token in completion.tokens]


def assert_generates_as_jax(engine, twists):
    assert engine.facts.kernels != "the module itself"
    generate = partial(engine.generate, max_new_tokens=NEW_TOKENS)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        together = list(pool.map(generate, PROMPTS))
    for prompt, completion in zip(PROMPTS, together, strict=True):
        tokens, logprobs = continuation(prompt, twists)
        assert completion.token_ids == tokens
        np.testing.assert_allclose(logprobs_of(completion), logprobs, atol=1e-3)
        assert logprobs_of(generate(prompt)) == logprobs_of(completion)  # Alone, and from the prefix cache.


def start(path, **options):
    return Engine(path, dtype="float32", max_batch=3, threads=1, **options)


def derived_spec(path, max_context=None):
    return derive.derive_program(open_program(path), read_inputs, max_context)[2].program.spec


@pytest.mark.parametrize("name", some_slow(TWISTS, quick=["recurrence"]))
def test_a_twist_gives_jaxs_tokens_in_any_batch(name, tmp_path):
    with start(twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS[name])) as engine:
        assert engine.limits.max_context == LENGTH
        assert_generates_as_jax(engine, TWISTS[name])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [(1, 1), (2, 8), "1, length"])
def test_a_module_with_its_own_cache_generates_to_the_caches_end(tokens, tmp_path):
    twists = TWISTS["distance_bias"]
    shape = twisted.tokens_of(tokens, [f"length <= {LENGTH}"] if isinstance(tokens, str) else ())
    with start(twisted.export(tmp_path / "model.jax", shape, LENGTH, **twists)) as engine:
        assert engine.limits.max_context == LENGTH
        assert_generates_as_jax(engine, twists)


@pytest.mark.parametrize("name", some_slow(MIXTURES, quick=["masked_after"]))
def test_a_mixture_reads_only_the_chosen_experts(name, tmp_path):
    graph = derive.derive_program(
        open_program(twisted.export(tmp_path / "model.jax", (1, LENGTH), **MIXTURES[name])), read_inputs
    )[2]
    stacks = [each for each in graph.tensors.values() if len(each.shape) == 3]
    assert sum(np.prod(each.shape) for each in stacks) == UP.size + DOWN.size


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear_attention", "delta_rule"])
def test_linear_attention_takes_its_kernel(name, tmp_path):
    with mock.patch.object(CpuKernels, "recur", autospec=True, side_effect=CpuKernels.recur) as recur:
        start(twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS[name])).close()
    assert recur.called


def test_a_symbolic_length_gives_its_whole_range(tmp_path):
    shape = twisted.tokens_of("batch, length", ["length <= 1024"])
    assert derived_spec(twisted.export(tmp_path / "model.jax", shape)).max_positions == 1024


@pytest.mark.parametrize(
    ("seen", "window"),
    [
        (lambda x, q, k: x & (q - k < 20), 20),
        (lambda x, q, k: x & ((q - k < 20) | ((q == 70) & (k == 3))), 68),  # Neither the first query nor the last.
    ],
)
def test_the_window_of_a_long_context_is_that_of_every_query(seen, window, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "_SHORT", 50)
    (attention,) = derived_spec(twisted.export(tmp_path / "model.jax", "1, length", seen=seen), 100).attentions
    assert attention.window == window


@pytest.mark.slow
def test_one_query_that_sees_a_later_token_is_found_with_its_line(tmp_path):
    path = twisted.export(tmp_path / "model.jax", (1, 300), seen=lambda x, q, k: x | ((q == 257) & (k == 290)))
    step = json.loads(hloserve("inspect", path, "--json").stdout)["step"]
    assert step["obstacle"].partition(": ")[2] == "this attention lets a token see later ones"
    with pytest.raises(InputError, match=r"not a causal language model.*line \d+"):
        start(path)


@pytest.mark.slow
def test_a_module_that_cannot_be_made_incremental_is_served_whole(tmp_path, caplog):
    twists = {"seen": lambda x, tokens: x & ((tokens[0, :, None] + tokens[0]) % 2 == 0)}
    path = twisted.export(tmp_path / "model.jax", (1, LENGTH), **twists)
    with caplog.at_level(logging.INFO, "hloserve"), Engine(path) as engine:
        assert engine.facts.kernels == "the module itself"
        assert engine.generate(PROMPTS[1], max_new_tokens=NEW_TOKENS).token_ids == continuation(PROMPTS[1], twists)[0]
    (line,) = (each for each in hloserve("inspect", path).stdout.splitlines() if each.startswith("Incremental"))
    assert "combines tokens" in line
    assert line.partition("no: ")[2] in caplog.text


@pytest.mark.slow
def test_a_step_that_differs_from_its_module_does_not_serve(tmp_path, monkeypatch, caplog):
    right = masks.read_masks
    monkeypatch.setattr("hlo.compile.incremental.attention.read_masks", lambda *x: right(*x)._replace(changes=[]))
    with Engine(twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS["chunks"])) as engine:
        assert engine.facts.kernels == "the module itself"
    assert "differs from it by" in caplog.text


@pytest.mark.slow
def test_a_loose_comparison_is_repeated_once_there_is_room_for_an_exact_one(tmp_path, monkeypatch):
    path = twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS["token_shift"])
    compare = mock.Mock(wraps=derived_check.compare_with_module)
    monkeypatch.setattr(derived_check, "compare_with_module", compare)
    for memory, comparisons in [(0, 1), (0, 1), (10**10, 2), (10**10, 2)]:
        monkeypatch.setattr(derived_check, "free_memory", mock.Mock(return_value=memory))
        start(path).close()
        assert compare.call_count == comparisons


@pytest.mark.slow
def test_a_second_start_derives_nothing(tmp_path, monkeypatch):
    path = twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS["token_shift"])
    start(path).close()
    monkeypatch.setattr(derive, "derive_program", None)
    monkeypatch.setattr("hlo.verify.source.verify_for_serving", None)
    with start(path) as engine:
        assert_generates_as_jax(engine, TWISTS["token_shift"])


def test_a_second_start_that_must_compile_again_keeps_the_kernels(tmp_path):
    path = twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS["token_shift"])
    with start(path) as engine:
        first = engine.facts.kernels
    with Engine(path, dtype="float32", max_batch=4, threads=1) as engine:
        assert engine.facts.kernels == first
        assert_generates_as_jax(engine, TWISTS["token_shift"])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", some_slow(TWISTS, quick=["recurrence", "gathered"]))
def test_a_derived_step_lowers_for_an_accelerator(name, platform, tmp_path):
    path, options = twisted.export(tmp_path / "model.jax", (1, LENGTH), **TWISTS[name]), Options(max_batch=4)
    model = ModuleSource(open_program(path), options, is_forced=True).derived(None)
    plan = make_plan(model, options, 10**10, choose_kernels(platform, options, 90))
    text = lower_step(plan, plan.kernels.step_shapes(plan.limits)[0], platform).as_text()
    assert text.count("tf.aliasing_output") == len(plan.spec.attentions) + len(plan.spec.states)


@pytest.mark.slow
def test_a_prefill_and_a_decode_in_two_files_are_one_model(tmp_path):
    twists = TWISTS["distance_bias"]
    prefill = twisted.export(tmp_path / "prefill.jax", (1, 8), **twists)
    decode = twisted.export(tmp_path / "decode.jax", (1, 1), LENGTH, **twists)
    with server_process(prefill, decode) as server, server.client() as http:
        body = {"inputs": PROMPTS[2], "parameters": {"max_new_tokens": NEW_TOKENS, "details": True}}
        tokens = http.post("/generate", json=body).json()["details"]["tokens"]
    assert [each["id"] for each in tokens] == continuation(PROMPTS[2], twists)[0]


@pytest.mark.slow
def test_a_write_that_moves_only_at_far_positions_is_not_taken_for_a_fixed_one(tmp_path):
    written = {"embedded": lambda x, at: x + jnp.zeros(4).at[at[0] // 44].set(1) @ INTO.T[:4]}
    with start(twisted.export(tmp_path / "model.jax", (1, 1), LENGTH, **written)) as engine:
        assert_generates_as_jax(engine, {"embedded": lambda x, at: x + INTO.T[at // 44]})


def test_a_decode_that_changes_an_earlier_slot_of_its_cache_has_no_step(tmp_path):
    twists = {"cached": lambda x, at: x.at[:, jnp.where(at[0] >= 45, at[0] - 45, 999)].set(0, mode="drop")}
    with pytest.raises(NotIncrementalError, match="changes what earlier tokens have left"):
        derived_spec(twisted.export(tmp_path / "model.jax", (1, 1), LENGTH, **twists))


@pytest.mark.slow
@pytest.mark.parametrize(
    "twists",
    [
        {"scores": lambda x, q, k: x + jnp.where(k <= q, 0, -1e3), "seen": lambda x: x | True},
        {"positions": lambda x: x / jnp.where(x.max() >= 32, 8, 1)},
    ],
    ids=["a weak mask", "computes with its length"],
)
def test_these_are_served_whole(twists, tmp_path):
    with Engine(twisted.export(tmp_path / "model.jax", "1, length", **twists), max_context=LENGTH) as engine:
        assert engine.facts.kernels == "the module itself"


def far(x, positions, length):
    """Changes only rows that no comparison reaches, and only in texts longer still."""
    return x * jnp.where((positions >= 160) & (length >= 300), 4, 1)


def windows_of(table, size):
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(table, start, size))(jnp.array([10, 11]))


def last_row_apart(x):
    return jnp.concatenate([x[:, :-1], 2 * x[:, -1:]], 1)


def spread_along_the_length(x, at):
    return jnp.tanh(x[..., None] * at).sum(-1)


USES_OF_THE_LENGTH = {
    "the last position": {"scores": lambda x, q, k: far(x, q, k.max())},
    "the size": {"scores": lambda x, q: far(x, q, jnp.asarray(x.shape[-1]))},
    "a sum of ones": {"scores": lambda x, q, k: far(x, q, jnp.ones_like(k).sum())},
    "positions from the end": {"scores": lambda x, q, k: far(x, q, k[::-1])},
    "an index that is clamped": {"positions": lambda x: x.at[x + 200].get(mode="clip")},
    "a count that is folded": {"scores": lambda x: x + jnp.arange(x.shape[-1] ** 2).reshape(x.shape[-2:]) % 2},
    "a write that is moved back": {"embedded": lambda x: jax.lax.dynamic_update_slice(x, 0 * x[:, :1], (0, 20, 0))},
    "slices that are moved back": {"positions": lambda x: windows_of(jnp.arange(515), x.shape[0]).sum(0)},
    "a last row apart": {"embedded": lambda x: last_row_apart(x)},
    "a last row padded": {"embedded": lambda x: jnp.pad(x[:, :-1], ((0, 0), (0, 1), (0, 0)))},
    "a last row left": {"embedded": lambda x: x.at[:, :-1].set(2 * x[:, :-1])},
    "a sum along the positions": {"embedded": lambda x, at: spread_along_the_length(x, at)},
    "a scan's size": {"embedded": lambda x: jax.lax.map(lambda y: y / x.shape[1], x.swapaxes(0, 1)).swapaxes(0, 1)},
}


@pytest.mark.parametrize("name", some_slow(USES_OF_THE_LENGTH, quick=["the last position"]))
def test_a_graph_that_computes_with_its_length_has_no_step(name, tmp_path):
    shape = twisted.tokens_of("batch, length", ["length >= 2", "length <= 512"])
    with pytest.raises(NotIncrementalError, match="with the length of the text"):
        derived_spec(twisted.export(tmp_path / "model.jax", shape, **USES_OF_THE_LENGTH[name]), 512)


@pytest.mark.slow
@pytest.mark.parametrize("name", TWISTS)
def test_each_twist_is_proved_not_to_depend_on_a_symbolic_length(name, tmp_path):
    path = twisted.export(tmp_path / "model.jax", "batch, length", **TWISTS[name])
    assert derived_spec(path, LENGTH).max_positions == LENGTH


def test_what_is_remembered_is_named_by_the_weights_beside_a_program_and_behind_a_link(tmp_path):
    programs.write_llama(tmp_path)
    folder = tmp_path / "llama.mlmodelc"
    (folder / "weights").symlink_to((folder / "weights").rename(tmp_path / "elsewhere"))
    before = ModuleSource(open_program(folder / "model.mil"), Options()).memo.key
    with (tmp_path / "elsewhere" / "weight.bin").open("ab") as file:
        file.write(b"\0")
    assert ModuleSource(open_program(folder / "model.mil"), Options()).memo.key != before
