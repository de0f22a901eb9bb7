"""Sampling on the device, against the distributions of transformers' own warpers."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from model.device_sampling import choose, describe_draw
from model.sampling import Sampling

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
DRAWS, CHOICES = 3000, 36


def draw(**settings):
    draws = np.stack([describe_draw(Sampling(seed=1, **settings), position) for position in range(DRAWS)])
    return map(np.asarray, choose(np.tile(LOGITS, (DRAWS, 1)), draws, choices=CHOICES, samples=True))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, None, 1), (0.7, 5, 1), (2.0, None, 0.6), (1.5, 12, 0.8)]
)
def test_the_distribution(temperature, top_k, top_p):
    scores = torch.tensor(LOGITS[None, :CHOICES])
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or CHOICES), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0).numpy() * DRAWS
    ids, logprobs = draw(temperature=temperature, top_k=top_k, top_p=top_p)
    counts = np.bincount(ids, minlength=CHOICES)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    np.testing.assert_allclose(logprobs, torch.tensor(LOGITS).log_softmax(0)[ids.copy()], atol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1e-300}, {"temperature": 9, "top_k": 1}, {"temperature": 9, "top_p": 1e-300}]
)
def test_the_ways_to_be_greedy(settings):
    assert set(next(draw(**settings))) == {LOGITS[:CHOICES].argmax()}
