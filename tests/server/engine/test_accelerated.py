"""The accelerators' path, without one: the engine's logic, on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.sampling import Sampling
from server import Engine
from server.engine import plan
from server.engine.request import Request
from server.engine.speculation.lookup import PromptLookup
from server.engine.startup import start as startup
from tests.families import save_random
from tests.server.engine.test_draft import demanding_requests, run, set_times
from tests.server.engine.test_engine import PROMPT, assert_follows_transformers, metric

SIZES = {"max_batch": 3, "max_context": 320}


def start(source, kernels, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "choose_kernels", lambda *_: kernels)
        patch.setattr(plan, "_ACCELERATED_PREFILL_TOKENS", 40)
        return Engine(source, **SIZES | options)


@pytest.fixture(scope="module")
def engine(tiny):
    with start(tiny.folder, XlaKernels(is_accelerated=True), dtype="float32") as engine:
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
    with start(tmp_path, XlaKernels(is_accelerated=True), dtype="float32", max_batch=1, max_context=200) as engine:
        assert engine.limits.window == 9
        assert engine.generate(PROMPT[:50], max_new_tokens=40, ignore_eos=True).token_ids == saved.greedy(
            PROMPT[:50], 40
        )


@pytest.fixture
def launches(engine, monkeypatch):
    """Each step, and whether the one before it was still unread when it was launched."""
    runner, steps, were_ahead = engine.loop._runner, [], []
    launch = runner.launch

    def watched(chunks):
        were_ahead.append(bool(steps) and "choices" not in vars(steps[-1]))
        steps.append(launch(chunks))
        return steps[-1]

    monkeypatch.setattr(runner, "launch", watched)
    return steps, were_ahead


@pytest.mark.parametrize("name", ["penalties", "bias and least length", "grammar", "triggered grammar"])
def test_a_decode_starts_before_the_last_is_read_and_no_logits_reach_the_host(
    engine, tiny_engine, launches, monkeypatch, name
):
    """The requests are made greedy, so that the host's sampler must give the same tokens."""
    monkeypatch.setattr(PromptLookup, "guess", lambda *_: [])

    def token_ids(engine):
        request = demanding_requests(engine)[name]
        (tokens,) = run(engine, [replace(request, sampling=replace(request.sampling, temperature=0))])
        return [token.id for token in tokens]

    assert token_ids(engine) == token_ids(tiny_engine)
    steps, were_ahead = launches
    assert len(steps) > 20
    assert all(were_ahead[1:])
    assert not any("logits" in vars(step) for step in steps)


def token_ids_of(engine, batch):
    return [[token.id for token in tokens] for tokens in run(engine, batch)]


def test_looked_up_drafts_are_verified_on_the_device_and_change_nothing(engine, monkeypatch):
    batch = list(demanding_requests(engine).values())
    monkeypatch.setattr(PromptLookup, "guess", lambda *_: [])
    expected = token_ids_of(engine, batch)
    texts = [request.prompt + ids for request, ids in zip(batch, expected, strict=True)]

    def look_up(self, tokens):
        """Three right tokens, and one that is wrong and in no grammar."""
        text = next(each for each in texts if each[: len(tokens)] == tokens)
        return [*text[len(tokens) :][:3], 0]

    monkeypatch.setattr(PromptLookup, "guess", look_up)
    assert token_ids_of(engine, batch) == expected
    assert metric(engine, "accepted_tokens_total", source="lookup") > 50


@pytest.mark.slow
def test_a_draft_model_shares_the_devices_random_numbers(tiny, engine):
    batch = list(demanding_requests(engine).values())
    with start(tiny.folder, XlaKernels(is_accelerated=True), dtype="float32", draft=tiny.folder) as drafting:
        set_times(drafting)
        assert token_ids_of(drafting, batch) == token_ids_of(engine, batch)
        drafted, accepted = (
            metric(drafting, f"{each}_tokens_total", source="model") for each in ("drafted", "accepted")
        )
        assert accepted > max(50, 0.85 * drafted)


def test_a_request_that_stops_early_leaves_the_cache_right_for_the_next(tiny, engine):
    expected = tiny.greedy(PROMPT, 12)
    stream = engine.stream(PROMPT, max_new_tokens=100, ignore_eos=True)
    assert [next(stream).id for _ in range(5)] == expected[:5]
    stream.close()
    assert engine.generate(PROMPT + expected[:4], max_new_tokens=8, ignore_eos=True).token_ids == expected[4:]


def test_a_seed_gives_the_same_text_alone_and_beside_a_request_that_the_host_samples(tiny, engine):
    settings = {"max_new_tokens": 30, "temperature": 1.5, "top_k": 50, "seed": 2**63 + 5, "ignore_eos": True}
    alone, others = engine.generate([9], **settings).token_ids, []
    biased = Request(
        prompt=[7],
        max_new_tokens=25,
        sampling=Sampling(logit_bias={33: 100}, temperature=1, typical_p=0.5),
        ignore_eos=True,
    )
    engine.submit([biased], [others.append])
    assert engine.generate([9], **settings).token_ids == alone
    assert engine.generate([9], **settings | {"seed": 5}).token_ids != alone
    assert [token.id for token in others] == [33] * 25


def test_a_device_that_is_not_here_is_refused(tiny):
    with pytest.raises(InputError, match=r"no cuda device was found.*extra"):
        Engine(tiny.folder, device="cuda")
