"""Sampling on the device, against the distributions of transformers' own warpers."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hloserve.model.device_sampling import Draw, Layout, Mode, choose
from hloserve.model.sampling import Sampling

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
DRAWS, CHOICES = 3000, 36


CHOOSE = jax.jit(choose, static_argnums=(0, 1))


def run(mode, draws):
    layout = Layout(mode, CHOICES, max_context=12)
    descriptions = np.zeros((len(draws), layout.width), np.int32)
    for each, description in zip(draws, descriptions, strict=True):
        layout.write(each, description)
    return map(np.asarray, CHOOSE(layout, len(draws), np.tile(LOGITS, (len(draws), 1)), descriptions))


def draw(**settings):
    return run(Mode.SAMPLED, [Draw(Sampling(seed=1, **settings), range(position)) for position in range(DRAWS)])


def assert_follows(ids, scores):
    expected, counts = scores[0].double().softmax(0).numpy() * DRAWS, np.bincount(ids, minlength=CHOICES)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, None, 1, 0), (0.7, 5, 1, 0), (2.0, None, 0.6, 0), (1.5, 12, 0.8, 0), (2.0, None, 1, 0.3)],
)
def test_the_distribution(temperature, top_k, top_p, min_p):
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(LOGITS[None, :CHOICES]))
    for warper in (TopKLogitsWarper(top_k or CHOICES), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    ids, logprobs = draw(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    assert_follows(ids, scores)
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(0)[ids.copy()], atol=1e-5)


def test_penalties_biases_and_a_mask():
    first, second, third, fourth, *_, last = np.argsort(-LOGITS[:CHOICES]).tolist()
    prompt, output, allowed = [first, last, CHOICES + 1], [second, second, second, third], np.arange(CHOICES) != fourth
    settings = partial(Sampling, temperature=2, repetition_penalty=2, frequency_penalty=0.6, presence_penalty=-1)
    draws = [Draw(settings(seed=seed, logit_bias={last: 14}), prompt + output, 3, allowed) for seed in range(DRAWS)]

    scores = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([prompt + output]), torch.tensor(LOGITS[None]))
    scores[0, second] -= 3 * 0.6 - 1  # By OpenAI's formula.
    scores[0, third] -= 0.6 - 1
    scores[0, last] += 14
    scores[0, fourth] = -torch.inf
    assert_follows(next(run(Mode.ADJUSTED, draws)), scores[:, :CHOICES] / 2)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1e-300}, {"temperature": 9, "top_k": 1}, {"temperature": 9, "top_p": 1e-300}]
)
def test_the_ways_to_be_greedy(settings):
    assert set(next(draw(**settings))) == {LOGITS[:CHOICES].argmax()}
