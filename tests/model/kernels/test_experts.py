"""Routed feed-forwards, against the definition written out in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Experts, Norm, Residual
from hloserve.model.kernels.xla import XlaLinear
from hloserve.model.spec import Routing
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import PackedMatrix
from tests.model.kernels.test_cpu_linear import row_errors
from tests.model.quantised import product_error, random_matrix

EXPERTS, TOKENS = 7, 45
every_isa = pytest.mark.parametrize("isa", instruction_sets())


def random_layer(names, hidden=75, width=50):
    """The inputs of `routed`, and the experts' values."""
    rng, stacks, values = np.random.default_rng(0), [], []
    for name, shape in zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
        matrices, floats = zip(*(random_matrix(rng, name, *shape) for _ in range(EXPERTS)), strict=True)
        stacks.append(PackedMatrix(jnp.stack([each.tiles for each in matrices]), FORMATS[name], *shape))
        values.append(np.stack(floats).astype(float))
    x, scores = (rng.standard_normal((TOKENS, columns), np.float32) for columns in (hidden, EXPERTS))
    scores[:, 2] += 2  # One expert is far more popular than its share, and one is never chosen.
    scores[:, 5] -= 20
    return (x, scores, rng.uniform(0.5, 1.5, hidden).astype(np.float32), Experts(*stacks)), values


def routed(make_linear, routing):
    @jax.jit
    def run(live, x, scores, weight, experts):
        return make_linear(live).routed(x, Norm(weight, 1e-5), scores, experts, routing, "silu", Residual(x, 0.5))

    return run


def definition(routing, x, scores, weight, values):
    normed = x / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + 1e-5) * weight
    gates, ups = (np.einsum("th,ewh->tew", normed, each) for each in values[:2])
    results = np.einsum("tew,ehw->teh", gates / (1 + np.exp(-gates)) * ups, values[2])
    chosen = np.exp(scores) * (scores >= np.sort(scores)[:, [-routing.chosen]])
    weights = chosen / (chosen if routing.renormalise else np.exp(scores)).sum(axis=1, keepdims=True)
    return 0.5 * np.einsum("te,teh->th", weights, results)


@pytest.mark.parametrize("isa", [*instruction_sets(), "xla_linear"])
@pytest.mark.parametrize(
    ("names", "chosen", "renormalise"),
    [
        (["float32"] * 3, 3, False),
        (["bfloat16"] * 3, 1, True),
        (["q4_0"] * 3, 2, True),
        (["q8_0", "float16", "q5_1"], 7, True),
    ],
)
def test_agrees_with_the_definition(isa, names, chosen, renormalise):
    (x, scores, weight, experts), values = random_layer(names)
    routing = Routing(experts=EXPERTS, chosen=chosen, renormalise=renormalise)
    run = routed(CpuKernels(isa, 2).linear if isa in instruction_sets() else lambda _: XlaLinear(), routing)
    added = run(TOKENS, x, scores, weight, experts) - x
    tolerance = max(1e-5, product_error(names[0], isa) + 0.01 * FORMATS[names[0]].is_quantised)
    assert row_errors(added, definition(routing, x, scores, weight, values)).max() < tolerance


@every_isa
@pytest.mark.parametrize("name", ["bfloat16", "q4_0"])
def test_a_token_does_not_depend_on_its_batch_or_the_threads(isa, name):
    (x, scores, *weights), _ = random_layer([name] * 3)
    routing = Routing(experts=EXPERTS, chosen=3)
    together = np.asarray(routed(CpuKernels(isa, 1).linear, routing)(TOKENS, x, scores, *weights))
    run = routed(CpuKernels(isa, 3).linear, routing)
    for live in (1, 2, 5, 11, 22):
        part = run(live, np.roll(x, -live, axis=0), np.roll(scores, -live, axis=0), *weights)
        np.testing.assert_array_equal(np.asarray(part)[:live], together[live : 2 * live])


@every_isa
def test_a_router_that_gives_nan_spoils_its_own_token_only(isa):
    (x, scores, *weights), _ = random_layer(["q4_0"] * 3)
    scores[3] = np.nan
    result = routed(CpuKernels(isa, 2).linear, Routing(experts=EXPERTS, chosen=2))(TOKENS, x, scores, *weights)
    assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [3]
