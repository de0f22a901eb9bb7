import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
import torch
import transformers

from hlo.verify.source import open_source
from hloserve.model.errors import InputError
from hloserve.model.kernels import cpu
from server import Engine
from server.engine.request import GenerationError
from server.engine.startup import start as startup
from tests import models

PROMPT = random.Random(0).choices(range(2, 300), k=170)


def requests(count, seed=0):
    rng = random.Random(seed)
    prompts = [PROMPT[: rng.randrange(1, 150)] + rng.choices(range(2, 300), k=rng.randrange(20)) for _ in range(count)]
    return [
        {
            "prompt": prompt,
            "max_new_tokens": 60,
            "temperature": index % 2,
            "top_k": 20,
            "seed": index,
            "ignore_eos": True,
        }
        for index, prompt in enumerate(prompts)
    ]


def together(engine, settings):
    with ThreadPoolExecutor(len(settings)) as pool:
        return list(pool.map(lambda each: engine.generate(**each), settings))


def metric(engine, name, **labels):
    """Once the engine has let go of every request."""
    deadline = time.monotonic() + 30
    while engine.loop._generations or engine.loop._arrivals:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return engine.loop.metrics.registry.get_sample_value(f"hloserve_{name}", labels)


def assert_follows_transformers(engine, saved, tolerance):
    tokens = engine.generate(PROMPT, max_new_tokens=20, temperature=1, seed=1, ignore_eos=True).tokens
    ids = [token.id for token in tokens]
    expected = torch.tensor(saved.logits(PROMPT + ids)[len(PROMPT) - 1 : -1]).log_softmax(-1)[range(20), ids]
    np.testing.assert_allclose([token.logprob for token in tokens], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-4), ({"dtype": "float16"}, 0.02), ({"quant": "q8_0"}, 0.3), ({"kv_cache": "q8_0"}, 0.15)],
)
def test_the_tuned_path_follows_transformers(tiny, options, tolerance):
    with Engine(tiny.folder, **options) as engine:
        assert engine.facts.kernels.startswith(cpu.instruction_sets()[0])
        assert_follows_transformers(engine, tiny, tolerance)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-4), ({"quant": "q8_0"}, 0.3)])
def test_without_the_kernels_plain_xla_serves_and_says_so(tiny, monkeypatch, caplog, options, tolerance):
    monkeypatch.setattr(startup, "instruction_sets", tuple)
    with Engine(tiny.folder, **options) as engine:
        assert (engine.facts.kernels, "C++ compiler" in caplog.text) == ("plain XLA", True)
        assert_follows_transformers(engine, tiny, tolerance)


def test_kernels_that_fail_the_self_check_are_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setenv("HLOSERVE_CACHE", "")
    monkeypatch.setattr(cpu.CpuKernels, "fallback", lambda *_: None)
    right = cpu._CpuLinear.accumulate
    monkeypatch.setattr(cpu._CpuLinear, "accumulate", lambda self, x, *rest: right(self, x * 1.2, *rest))
    with Engine(tiny.folder) as engine:
        assert "the kernel for products differs from plain XLA" in caplog.text
        assert engine.facts.kernels == "plain XLA"
        assert_follows_transformers(engine, tiny, 1e-4)


def test_an_instruction_set_that_fails_gives_way_to_the_next(tiny, monkeypatch, caplog):
    monkeypatch.setenv("HLOSERVE_CACHE", "")
    first, second = cpu.instruction_sets()[:2]
    right = cpu._CpuLinear.accumulate

    def wrong_in_the_first(self, x, *rest):
        return right(self, x * 1.2 if self.kernels.instruction_set == first else x, *rest)

    monkeypatch.setattr(cpu._CpuLinear, "accumulate", wrong_in_the_first)
    with Engine(tiny.folder) as engine:
        assert f"Falling back to {second} kernels" in caplog.text
        assert_follows_transformers(engine, tiny, 1e-4)


def test_the_real_model_writes_what_transformers_does(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM)
    reference = transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM, dtype=torch.float32)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = tokenizer.decode(reference.generate(**prompt, max_new_tokens=24, do_sample=False)[0, 5:])
    assert smollm.generate("The capital of France is", max_new_tokens=24).text == expected
    assert smollm.facts.dtype == "bfloat16"


@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_tokens_are_the_same_alone_batched_cached_preempted_or_drafted(tiny, quant):
    settings = requests(10)
    with Engine(tiny.folder, quant=quant, max_batch=1, speculate=False, threads=1) as engine:
        alone = []
        for each in settings:
            engine.loop.scheduler.pool.__init__(engine.limits.pages)  # Forget every prefix.
            alone.append(engine.generate(**each))
            assert metric(engine, "prefix_hit_tokens_total") == 0
    with Engine(tiny.folder, quant=quant, max_batch=6, max_context=256) as engine:
        engine.loop.scheduler.pool.__init__(18)
        assert together(engine, settings) == alone  # The log-probabilities too, to the last bit.
        assert metric(engine, "prefix_hit_tokens_total") > 0
        assert metric(engine, "preemptions_total") > 0
        assert metric(engine, "pages_free") == 18


def test_drafts_save_steps_on_a_copy_and_change_nothing(smollm, monkeypatch):
    prompt = (" ".join(models.CORPUS[:1]) + "\n") * 4
    steps, run = [], smollm.loop._runner.launch
    monkeypatch.setattr(smollm.loop._runner, "launch", lambda chunks: steps.append(chunks) or run(chunks))
    drafted = smollm.generate(prompt, max_new_tokens=60, ignore_eos=True)
    assert len(steps) < 30
    monkeypatch.setattr("server.engine.speculation.lookup.PromptLookup.guess", lambda self, tokens: [])
    assert smollm.generate(prompt, max_new_tokens=60, ignore_eos=True) == drafted


@pytest.fixture
def compilations():
    """The names of JAX's events for lowering and compiling, as they happen."""
    events = []

    def listen(event, seconds, **details):
        if not event.endswith("trace_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_nothing_is_compiled_once_ready_or_at_a_second_start(tiny, compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("HLOSERVE_CACHE", str(tmp_path))
    with Engine(tiny.folder) as engine:
        assert any("compile" in event for event in compilations)
        compilations.clear()
        first = together(engine, requests(20))
    with Engine(tiny.folder) as engine:
        assert together(engine, requests(20)) == first
    assert not compilations


def test_cached_programs_serve_other_weights_of_the_same_shape(tiny, tiny_engine, compilations, tmp_path):
    saved = models.save_tiny(tmp_path)
    saved.reference.model.layers[0].mlp.up_proj.weight.data *= -3
    saved.reference.save_pretrained(tmp_path)
    with Engine(tmp_path, max_batch=4) as engine:
        assert not compilations
        assert_follows_transformers(engine, saved, 1e-4)


def test_the_cache_takes_memory_only_as_it_is_written(tiny):
    with Engine(tiny.folder, max_batch=1024, max_context=512) as engine:
        engine.generate(PROMPT, max_new_tokens=3)
        caches = engine.loop._runner._dispatch._pages
        starts = [cache.unsafe_buffer_pointer() for cache in caches]
        resident = 0
        for mapping in psutil.Process().memory_maps(grouped=False):
            low, high = (int(end, 16) for end in mapping.addr.split("-"))
            if any(low < start + caches[0].nbytes and start < high for start in starts):
                resident += mapping.rss
        assert 0 < resident < sum(cache.nbytes for cache in caches) / 4


def test_an_idle_engine_puts_its_threads_to_sleep(tiny_engine):
    tiny_engine.generate(PROMPT, max_new_tokens=3)
    time.sleep(0.5)
    before = sum(psutil.Process().cpu_times()[:2])
    time.sleep(1)
    assert sum(psutil.Process().cpu_times()[:2]) - before < 0.2


def test_padding_in_the_vocabulary_is_never_sampled(tmp_path):
    saved = models.save_tiny(tmp_path, vocab_size=3000)
    with Engine(tmp_path) as engine:
        assert engine.generate(PROMPT, max_new_tokens=9, ignore_eos=True).token_ids == saved.greedy(PROMPT, 9, 300)
        assert max(engine.generate(PROMPT, max_new_tokens=200, temperature=9, ignore_eos=True).token_ids) < 300


def test_each_end_token_ends_the_turn(tiny, tmp_path):
    first, second = (tiny.greedy(prompt, 3)[-1] for prompt in (PROMPT, PROMPT[:9]))
    models.save_tiny(tmp_path, eos_token_id=[first, second])
    with Engine(tmp_path) as engine:
        for prompt in (PROMPT, PROMPT[:9]):
            completion = engine.generate(prompt)
            assert (completion.finish_reason, len(completion.tokens) <= 3) == ("eos_token", True)


def test_leaving_a_stream_frees_its_pages(smollm):
    before = metric(smollm, "generated_tokens_total")
    stream = smollm.stream("Once upon a time", max_new_tokens=2000, ignore_eos=True)
    next(stream)
    stream.close()
    assert metric(smollm, "pages_free") == smollm.limits.pages
    assert metric(smollm, "generated_tokens_total") - before < 500


def test_a_failed_step_fails_only_its_own_requests(tiny, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hloserve"), "disabled", True)
    with Engine(tiny.folder, max_batch=1) as engine:
        run = engine.loop._runner.launch

        def fail_on_sevens(chunks):
            logits = run(chunks)
            if chunks[0].sequence.tokens[0] == 7 and chunks[0].start > 30:
                raise RuntimeError("out of luck")
            return logits

        monkeypatch.setattr(engine.loop._runner, "launch", fail_on_sevens)
        doomed = engine.stream([7], max_new_tokens=99, ignore_eos=True)
        next(doomed)
        assert engine.generate(PROMPT, max_new_tokens=9, ignore_eos=True).token_ids == tiny.greedy(PROMPT, 9)
        with pytest.raises(GenerationError, match="out of luck"):
            list(doomed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [1] * 600}, "600 tokens.*512"),
        ({"prompt": "a" * 10**6}, "at least .* tokens"),
        ({"prompt": [1.5]}, "integer"),
        ({"prompt": "a", "max_new_tokens": 2.5}, "integer"),
        ({"prompt": [300]}, "token id 300"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": "a", "max_new_tokens": 0}, "max_new_tokens"),
        ({"prompt": "a", "stop": [""]}, "stop"),
    ],
)
def test_bad_requests_are_refused_at_once(tiny_engine, settings, message):
    with pytest.raises(InputError, match=message):
        tiny_engine.stream(**settings)


def test_a_closed_engine_refuses_work(tiny):
    engine = Engine(tiny.folder)
    engine.close()
    with pytest.raises(GenerationError, match="stopped"):
        engine.generate("a")


def test_a_bare_tokenizer_keeps_the_checkpoints_end_tokens_and_template(tiny, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((tiny.folder / "tokenizer.json").read_bytes())
    tokenizer = open_source(tiny.folder, None, tmp_path / "tokenizer.json").tokenizer
    assert (tokenizer.end_ids, tokenizer.chat_template) == ({1}, models.TEMPLATE)


def test_weights_that_hold_nan_are_refused_at_start(tmp_path):
    saved = models.save_tiny(tmp_path)
    saved.reference.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    saved.reference.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="NaN"):
        Engine(tmp_path)
