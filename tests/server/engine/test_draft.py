"""A draft model: it saves steps, and never changes a token."""

import logging
import queue
from dataclasses import replace

import numpy as np
import pytest
import torch

from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.sampling import Sampling
from server import Engine
from server.engine.request import Request, Token
from server.engine.speculation import drafter
from server.engine.speculation.draft_policy import StepTime
from server.engine.startup import start as startup
from tests import models
from tests.families import save_random
from tests.server.engine.test_engine import PROMPT, metric, requests, together


class FixedTime(StepTime):
    """The tiny models take the same time, so the drafter is told of a large model and a small one."""

    def __init__(self, reading, per_token):
        self._reading, self._per_token = reading, per_token

    def record(self, tokens, seconds):
        pass

    fade = staticmethod(lambda: None)


def set_times(engine, *, per_token=0.001, draft=0.02):
    engine.loop._drafter._step_time = FixedTime(1, per_token)
    engine.loop._drafter._draft_time = FixedTime(draft, per_token * draft)


def save_similar(folder, saved, noise=0.04):
    """A model that often agrees with the saved one, in a folder that holds one of the same shape."""
    model = type(saved.reference).from_pretrained(saved.folder)
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += noise * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(folder)
    models.train_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    return save_similar(tmp_path_factory.mktemp("draft"), tiny)


@pytest.fixture(scope="module")
def module_engine(tiny, similar):
    with Engine(tiny.folder, draft=similar, max_batch=4) as engine:
        yield engine


@pytest.fixture
def engine(module_engine):
    module_engine.loop._drafter = drafter.Drafter(module_engine.loop._runner.draft, module_engine.limits)
    set_times(module_engine)
    yield module_engine
    assert module_engine.loop._drafter, "the draft model failed"


def drafts(engine):
    """The draft model's tokens so far: those verified, and those accepted."""
    return np.array([metric(engine, f"{each}_tokens_total", source="model") or 0 for each in ("drafted", "accepted")])


def run(engine, batch):
    """Each request's tokens."""
    events = [queue.SimpleQueue() for _ in batch]
    engine.submit(batch, [each.put for each in events])
    replies = [[] for _ in batch]
    for reply, each in zip(replies, events, strict=True):
        while not reply or not reply[-1].finish_reason:
            reply.append(event := each.get(timeout=300))
            assert isinstance(event, Token), event
    return replies


def demanding_requests(engine):
    """One for each thing that has a say in the choice of a token."""
    base = Request(prompt=PROMPT[:40], max_new_tokens=50, ignore_eos=True, logprobs=0)
    letters = "start: /([a-m]{1,4} [n-z]{1,4} ){30}/"
    sampled = Sampling(temperature=0.7, seed=3)
    return {
        "penalties": replace(base, sampling=replace(sampled, repetition_penalty=1.5, frequency_penalty=0.4)),
        "bias and least length": replace(
            base, sampling=Sampling(logit_bias={1: 30}), ignore_eos=False, min_new_tokens=25
        ),
        "grammar": replace(base, sampling=sampled, grammar=engine.grammars.from_lark(letters)),
        "triggered grammar": replace(base, grammar=engine.grammars.from_lark(letters, trigger_after_nine_pieces)),
        "stop": replace(base, sampling=sampled, stop=("e",), min_new_tokens=10),
        "typical": replace(base, sampling=replace(sampled, typical_p=0.9, min_p=0.01)),
    }


def trigger_after_nine_pieces():
    pieces = []
    return lambda piece: pieces.append(piece) or ("a" if len(pieces) == 9 else None)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_similar_model_is_mostly_accepted(tiny, tiny_engine, engine, temperature):
    settings = {"max_new_tokens": 100, "temperature": temperature, "seed": 1, "ignore_eos": True}
    before, reply = drafts(engine), engine.generate(PROMPT, **settings)
    assert reply == tiny_engine.generate(PROMPT, **settings)
    assert temperature or reply.token_ids == tiny.greedy(PROMPT, 100)
    drafted, accepted = drafts(engine) - before
    assert drafted > accepted > 50
    assert engine.facts.draft.endswith("draft0")


def test_tokens_are_the_same_under_penalties_grammars_and_stop_strings(tiny_engine, engine):
    batch = demanding_requests(engine)
    expected = run(tiny_engine, list(demanding_requests(tiny_engine).values()))
    for (name, request), tokens in zip(batch.items(), expected, strict=True):
        before = drafts(engine)
        assert run(engine, [request]) == [tokens], name
        assert (drafts(engine) - before)[1] > len(tokens) / 3, name
    assert run(engine, list(batch.values())) == expected


def test_tokens_are_the_same_when_both_models_run_out_of_pages(tiny, similar, tiny_engine):
    with Engine(tiny.folder, draft=similar, max_batch=4) as engine:
        set_times(engine)
        draft_pool = engine.loop._drafter._scheduler.pool
        engine.loop.scheduler.pool.__init__(18)
        draft_pool.__init__(16)
        assert together(engine, requests(10)) == together(tiny_engine, requests(10))
        assert metric(engine, "preemptions_total") > 0
        assert drafts(engine)[1] > 0
        engine.loop._drafter.forget_requests()
        assert (metric(engine, "pages_free"), draft_pool.free) == (18, 16)


def test_a_useless_draft_is_soon_left_alone(tiny, tmp_path, tiny_engine):
    with Engine(tiny.folder, draft=save_similar(tmp_path, tiny, noise=10), max_batch=4, speculate=False) as engine:
        set_times(engine, draft=0.1)
        steps, runner = [], engine.loop._runner.draft
        launch, runner.launch = runner.launch, lambda chunks: steps.append(chunks) or launch(chunks)
        settings = {"max_new_tokens": 400, "ignore_eos": True}
        assert engine.generate([5], **settings) == tiny_engine.generate([5], **settings)
        assert 0 < len(steps) * 0.1 < 0.03 * 400


def test_a_batch_that_is_bound_by_arithmetic_drafts_nothing(engine):
    set_times(engine, per_token=1, draft=0.1)
    before = drafts(engine)
    run(engine, [Request(prompt=[seed], max_new_tokens=30, ignore_eos=True) for seed in range(4, 8)])
    assert not (drafts(engine) - before).any()


def test_requests_outlive_a_draft_model_that_fails(tiny, similar, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hloserve"), "disabled", True)
    with Engine(tiny.folder, draft=similar, max_batch=4) as engine:
        set_times(engine)
        engine.loop._runner.draft.launch = lambda chunks: 1 / 0
        assert engine.generate(PROMPT, max_new_tokens=9, ignore_eos=True).token_ids == tiny.greedy(PROMPT, 9)
        assert engine.loop._drafter is None


def test_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    models.save_tiny(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"</s>"', '"<end>"'))
    config = tmp_path / "tokenizer_config.json"
    config.write_text(config.read_text().replace('"</s>"', '"<end>"'))
    with pytest.raises(InputError, match=f"{tmp_path} cannot draft for {tiny.folder}.*token 1 is '<end>' in the draft"):
        Engine(tiny.folder, draft=tmp_path)
    with pytest.raises(InputError, match="the draft has 300 tokens and the model 49,152"):
        Engine(models.SMOLLM, draft=tiny.folder)


@pytest.mark.slow
@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("kind", ["phi3", "gemma3_text"])
def test_windows_and_longrope_in_both_models(kind, is_accelerated, tmp_path, monkeypatch):
    saved = save_random(tmp_path / "model", kind, num_hidden_layers=2, sliding_window=9)
    monkeypatch.setattr("server.engine.plan._LONG_STEP_TOKENS", 0)  # A step past the context leaves nothing to slide.
    if is_accelerated:
        monkeypatch.setattr(startup, "choose_kernels", lambda *_: XlaKernels(is_accelerated=True))
        monkeypatch.setattr("server.engine.plan._ACCELERATED_PREFILL_TOKENS", 40)
    draft = save_similar(tmp_path / "draft", saved, 0.02)
    with Engine(saved.folder, draft=draft, dtype="float32", max_batch=2, max_context=200) as engine:
        set_times(engine)
        assert engine.limits.window == engine.loop._runner.draft.limits.window == 9
        for prompt in (PROMPT[:50], PROMPT[:110]):
            assert engine.generate(prompt, max_new_tokens=60, ignore_eos=True).token_ids == saved.greedy(prompt, 60)
        assert drafts(engine)[1] > 20


@pytest.mark.slow
def test_a_shorter_context_and_other_padding_in_the_draft(tmp_path):
    saved = models.save_tiny(tmp_path / "model", vocab_size=320)
    models.save_tiny(tmp_path / "draft", max_position_embeddings=64)
    with Engine(saved.folder, draft=tmp_path / "draft", tensor_parallel=2, speculate=False) as engine:
        set_times(engine, draft=0.001)
        reply = engine.generate(PROMPT[:55], max_new_tokens=30, ignore_eos=True)
        assert reply.token_ids == saved.greedy(PROMPT[:55], 30, 300)
        assert drafts(engine)[0] > 0
        assert engine.loop._drafter


def test_a_draft_model_that_is_long_unused_does_not_come_to_look_free():
    time = StepTime(ridge=10)
    time.record(1, 1.0)
    for _ in range(100_000):
        time.fade()
    assert 0.2 < time.seconds(1) < 0.3


def test_the_draft_model_shares_pages_only_within_a_salt(engine, monkeypatch):
    scheduler, sequences = engine.loop._drafter._scheduler, []
    add = scheduler.add
    monkeypatch.setattr(scheduler, "add", lambda sequence: sequences.append(sequence) or add(sequence))
    for salt in ("ann", "bob", None, "ann"):
        engine.generate(PROMPT[:40], max_new_tokens=12, ignore_eos=True, cache_salt=salt)
    assert [each.reused for each in sequences] == [0, 0, 0, 32]
