"""The accelerators' path, without one: its logic on the CPU, and its real steps lowered for their platforms."""

import re
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.literals import TypedInt
from jax.experimental import pallas
from jax.sharding import AbstractDevice, AbstractMesh

from checkpoints.sources import open_checkpoint
from model.errors import InputError
from model.kernels.gpu import GpuKernels
from model.kernels.tpu import TpuKernels, ragged_paged_attention
from model.sampling import Sampling
from model.weights.placement import place_weights
from server import Engine
from server.engine import plan, startup
from server.engine.decoder_runner import DecoderRunner
from server.engine.options import Options
from server.engine.peers import Peers
from server.engine.request import Request
from tests.families import save_random
from tests.model.kernels.test_paged_attention import LAYERS, definition, make_config, make_sequences, run_in_chunks
from tests.server.engine.test_engine import PROMPT, assert_follows_transformers

SIZES = {"max_batch": 3, "max_context": 320}


def start(source, kernels, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "choose_kernels", lambda *_: kernels)
        patch.setattr(plan, "_ACCELERATED_PREFILL_TOKENS", 40)
        return Engine(source, **SIZES | options)


@pytest.fixture(scope="module")
def engine(tiny):
    with start(tiny.folder, GpuKernels("xla"), dtype="float32") as engine:
        assert engine.facts.kernels == "GPU kernels without cuDNN"
        yield engine


def test_batched_requests_across_every_compiled_size_give_the_tokens_of_transformers(tiny, engine):
    rng = np.random.default_rng(0)
    jobs = [
        (rng.integers(2, 300, length).tolist(), count)
        for length, count in ((250, 12), (3, 40), (60, 1), (17, 20), (90, 9))
    ]
    with ThreadPoolExecutor(len(jobs)) as pool:
        replies = list(pool.map(lambda job: engine.generate(job[0], max_new_tokens=job[1], ignore_eos=True), jobs))
    for (prompt, count), reply in zip(jobs, replies, strict=True):
        assert reply.token_ids == tiny.logits(prompt + reply.token_ids)[len(prompt) - 1 : -1].argmax(1).tolist()
        assert len(reply.tokens) == count
    assert_follows_transformers(engine, tiny, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phi3", "qwen3_moe"])
def test_windows_longrope_and_experts_hold_while_decodes_are_queued_ahead(kind, tmp_path):
    window = {"sliding_window": 9} | ({} if kind == "phi3" else {"use_sliding_window": True})
    saved = save_random(tmp_path, kind, num_hidden_layers=2, **window)
    with start(tmp_path, GpuKernels("xla"), dtype="float32", max_batch=1, max_context=200) as engine:
        assert (engine.facts.kernels, engine.limits.window) == ("GPU kernels without cuDNN", 9)
        assert engine.generate(PROMPT[:50], max_new_tokens=40, ignore_eos=True).token_ids == saved.greedy(
            PROMPT[:50], 40
        )


def test_a_decode_starts_before_the_last_is_read_and_no_logits_reach_the_host(engine, monkeypatch):
    runner, steps, unread = engine.loop._runner, [], []
    launch = runner.launch

    def watched(chunks):
        unread.append(bool(steps) and "choices" not in vars(steps[-1]))
        steps.append(launch(chunks))
        return steps[-1]

    monkeypatch.setattr(runner, "launch", watched)
    engine.generate([4, 5], max_new_tokens=20, temperature=1, top_p=0.9, ignore_eos=True)
    assert unread == [False] + [True] * 19
    assert not any("logits" in vars(step) for step in steps)


def test_a_request_that_stops_early_leaves_the_cache_right_for_the_next(tiny, engine):
    expected = tiny.greedy(PROMPT, 12)
    stream = engine.stream(PROMPT, max_new_tokens=100, ignore_eos=True)
    assert [next(stream).id for _ in range(5)] == expected[:5]
    stream.close()
    assert engine.generate(PROMPT + expected[:4], max_new_tokens=8, ignore_eos=True).token_ids == expected[4:]


def test_a_seed_gives_the_same_text_alone_and_beside_a_request_that_the_host_samples(tiny, engine):
    settings = {"max_new_tokens": 30, "temperature": 1.5, "top_k": 50, "seed": 2**63 + 5, "ignore_eos": True}
    alone, others = engine.generate([9], **settings).token_ids, []
    biased = Request(prompt=[7], max_new_tokens=25, sampling=Sampling(logit_bias={33: 100}), ignore_eos=True)
    engine.submit([biased], [others.append])
    assert engine.generate([9], **settings).token_ids == alone
    assert engine.generate([9], **settings | {"seed": 5}).token_ids != alone
    assert [token.id for token in others] == [33] * 25


def test_cudnn_is_absent_here_so_plain_xla_serves_quantised_weights_and_says_so(tiny, caplog):
    with start(tiny.folder, GpuKernels(), quant="q8_0") as engine:
        assert (engine.facts.kernels, engine.facts.dtype) == ("plain XLA", "q8_0")
        assert "cuDNN attention kernels fail on this device" in caplog.text
        assert_follows_transformers(engine, tiny, 0.3)


@pytest.mark.parametrize("kernels", [GpuKernels("xla"), TpuKernels()], ids=["gpu", "tpu in interpret mode"])
@pytest.mark.parametrize(
    ("dtype", "tolerance", "layer"),
    [
        ("float32", 2e-5, {}),
        ("bfloat16", 0.04, {}),
        ("float32", 2e-5, LAYERS["window"] | LAYERS["partial RoPE"] | {"score_scale": 0.3}),
        pytest.param("float32", 2e-5, LAYERS["capped"] | LAYERS["no RoPE"], marks=pytest.mark.slow),
    ],
)
def test_attention_agrees_with_its_definition_in_a_cache_full_of_nans(monkeypatch, kernels, dtype, tolerance, layer):
    monkeypatch.setattr(pallas, "pallas_call", partial(pallas.pallas_call, interpret=True))
    monkeypatch.setattr(TypedInt, "shape", (), raising=False)  # JAX 0.10's interpreter asks an integer for its shape.
    config = make_config(heads=6, kv_heads=3, head_dim=24, **layer)  # Both the heads and their size need padding.
    sequences = make_sequences(config)
    for sequence, actual in zip(sequences, run_in_chunks(kernels, config, sequences, 70, dtype), strict=True):
        np.testing.assert_allclose(actual, definition(config, *sequence), atol=tolerance)
    ragged_paged_attention.clear_cache()  # Or the interpreted kernel would be lowered for the TPU.


@pytest.mark.parametrize(
    ("platform", "kernels", "call"), [("cuda", GpuKernels(), "__cudnn$fmha"), ("tpu", TpuKernels(), "tpu_custom_call")]
)
@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_the_real_steps_lower_with_their_caches_in_place(tiny, monkeypatch, platform, kernels, call, quant):
    monkeypatch.setattr(
        fused_attention_stablehlo, "cuda_versions", types.SimpleNamespace(cudnn_get_version=lambda: 91000)
    )
    checkpoint, devices = open_checkpoint(tiny.folder), jax.devices()[:1]
    made = plan.make_plan(checkpoint, Options(quant=quant, **SIZES), 10**10, kernels)
    shards = place_weights(checkpoint.read_tensors(), made.shard, made.formats, devices, pack_floats=False, threads=1)
    runner = DecoderRunner(made, shards, Peers(devices), choices=300)
    for program in (runner.programs[0], runner.programs[-1]):
        checks = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
        export = jax.export.export(program.function, platforms=[platform], disabled_checks=checks)
        arguments = jax.eval_shape(runner.arguments, np.zeros(program.length, np.int32))
        with jax.sharding.use_abstract_mesh(
            AbstractMesh((1,), ("only",), abstract_device=AbstractDevice("TPU v5 lite", 1, platform))
        ):
            text = export(*arguments).mlir_module()
        main = re.search(r"func\.func public @main.*", text)[0]
        assert len(re.findall(r"xbf16> {[^%]*tf\.aliasing_output", main)) == len(made.spec.layers)
        assert ("xui8>" in main) == bool(quant)
        targets = set(re.findall(r'custom_call @"?([\w$]+)', text))
        assert targets
        assert all(target.startswith(call) for target in targets), targets


def test_a_device_that_is_not_here_is_refused(tiny):
    with pytest.raises(InputError, match=r"no cuda device was found.*extra"):
        Engine(tiny.folder, device="cuda")
