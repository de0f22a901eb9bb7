import numpy as np
import pytest
import torch
import transformers

from hloserve.model.errors import InputError
from hloserve.model.sampling import Sampler, Sampling, log_normaliser, most_likely

LOGITS = (np.random.default_rng(0).standard_normal(1500) * 3).astype(np.float32)


def transformers_distribution(settings):
    scores = torch.tensor(LOGITS)[None] / settings.temperature
    if settings.top_k:
        scores = transformers.TopKLogitsWarper(settings.top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
    scores = transformers.MinPLogitsWarper(settings.min_p)(None, scores)
    if settings.typical_p < 1:
        scores = transformers.TypicalLogitsWarper(settings.typical_p)(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        Sampling(temperature=0.7, seed=1),
        Sampling(temperature=1.5, top_k=12, seed=2),
        Sampling(temperature=1.0, top_p=0.6, seed=3),
        Sampling(temperature=2.0, top_k=40, top_p=0.8, seed=4),
        Sampling(temperature=1.5, min_p=0.1, seed=5),
        Sampling(temperature=1.0, typical_p=0.3, seed=6),
        Sampling(temperature=2.0, top_p=0.9, min_p=0.02, typical_p=0.5, seed=7),
    ],
)
def test_draws_follow_the_distribution_of_transformers(settings):
    expected, sampler, draws = transformers_distribution(settings), Sampler(settings), 6000
    seen = np.bincount([sampler.choose(LOGITS, position) for position in range(draws)], minlength=len(LOGITS)) / draws
    assert not seen[expected == 0].any()
    assert seen[expected > 0.005].all()
    assert (np.abs(seen - expected) <= 5 * np.sqrt(expected / draws) + 2 / draws).all()


def test_a_seed_makes_similar_distributions_agree_almost_as_often_as_any_coupling_can():
    """Two distributions at total variation distance d agree at most 1 - d of the time, and with shared Gumbel noise at
    least (1 - d) / (1 + d).
    """
    other = LOGITS + np.random.default_rng(1).normal(0, 0.4, len(LOGITS)).astype(np.float32)
    distance = (torch.tensor(LOGITS).softmax(0) - torch.tensor(other).softmax(0)).abs().sum().item() / 2
    sampler = Sampler(Sampling(temperature=1, seed=0))
    agreed = np.mean([sampler.choose(LOGITS, position) == sampler.choose(other, position) for position in range(2000)])
    assert (1 - distance) / (1 + distance) - 0.02 < agreed < 1 - distance + 0.02


@pytest.mark.parametrize("extreme", [{"temperature": 1e-6}, {"temperature": 5e-324}, {"temperature": 1, "top_p": 1e-6}])
def test_tiny_settings_give_the_best_token(extreme):
    assert Sampler(Sampling(**extreme)).choose(LOGITS, 0) == LOGITS.argmax()


def test_a_huge_temperature_never_draws_a_forbidden_token():
    logits = np.array([-np.inf, 1, -np.inf, 2], np.float32)
    sampler = Sampler(Sampling(temperature=1e300, seed=0))
    assert {sampler.choose(logits, position) for position in range(50)} == {1, 3}


@pytest.mark.parametrize("count", [1, 40, 2048, 2049, 5000, 7000])
def test_most_likely_is_a_stable_sort(count):
    tied = np.random.default_rng(0).normal(size=6000).round(1).astype(np.float32)
    for logits in (tied, np.sort(tied), np.where(np.arange(6000) < 5990, -np.inf, tied), tied[:30]):
        np.testing.assert_array_equal(most_likely(logits, count), np.argsort(-logits, kind="stable")[:count])
    for place in (0, 3000, 5999):
        assert not len(most_likely(np.where(np.arange(6000) == place, np.nan, tied), count))


@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_leaving_out_the_hopeless_tokens_changes_no_draw(spread):
    """A top_k of the whole vocabulary runs the race among all of them."""
    logits = LOGITS / 3 * np.float32(spread)
    plain, whole = (Sampler(Sampling(temperature=1, top_k=top_k, seed=0)) for top_k in (None, len(logits)))
    assert [plain.choose(logits, at) for at in range(1500)] == [whole.choose(logits, at) for at in range(1500)]


@pytest.mark.parametrize("top_k", [None, 8])
def test_top_p_takes_the_first_of_equal_tokens(top_k):
    logits = np.log(np.array([1, 1, 4, 1, 1, 1, 1], np.float32))
    sampler = Sampler(Sampling(temperature=1, top_k=top_k, top_p=0.55, seed=0))
    assert {sampler.choose(logits, position) for position in range(200)} == {2, 0, 1}


@pytest.mark.parametrize("place", [0, 700, 1499])
@pytest.mark.parametrize("top_k", [3, 600])
def test_a_nan_is_an_error_wherever_top_k_meets_it(place, top_k):
    logits = LOGITS.copy()
    logits[place] = np.nan
    with pytest.raises(FloatingPointError):
        Sampler(Sampling(temperature=1, top_k=top_k)).choose(logits, 0)


def test_log_normaliser():
    assert log_normaliser(LOGITS + 1000) == pytest.approx(torch.tensor(LOGITS + 1000).logsumexp(0).item())


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(FloatingPointError):
        Sampler(Sampling()).choose(np.array([1, np.nan], np.float32), 0)


@pytest.mark.parametrize(
    "bad", [{"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}, {"seed": -1}, {"seed": 1.5}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)
