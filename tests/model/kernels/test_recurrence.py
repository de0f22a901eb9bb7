"""Gated linear attention on each instruction set, against its definition in float64."""

import jax
import numpy as np
import pytest

from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Recurrence
from hloserve.model.paging import StateSlots, Step

HEADS, DEPTH, WIDTH, SLOTS = 3, 11, 83, 4
# One text begins in a slot full of NaN and leaves a snapshot, and another goes on from slot 2. The last is padding.
POSITIONS, BEFORE, AFTER = np.int32([[0, 1, 2, 7, 8, 0], [0, 0, 0, 2, 3, 0], [0, 0, 1, 3, 3, 2]])


@pytest.mark.parametrize("has_rate", [False, True])
@pytest.mark.parametrize("name", instruction_sets())
def test_each_token_goes_on_from_its_slot(name, has_rate):
    rng, live = np.random.default_rng(0), len(POSITIONS) - 1
    query, key, decay = rng.uniform(-1, 1, (3, live + 1, HEADS, DEPTH)).astype(np.float32)
    value, rate = rng.uniform(-1, 1, (2, live + 1, HEADS, WIDTH)).astype(np.float32)
    states = rng.normal(size=(SLOTS, HEADS, DEPTH, WIDTH)).astype(np.float32)
    states[0] = np.nan
    operands, recur = (
        Recurrence(query, key, decay, value, rate if has_rate else None),
        jax.jit(CpuKernels(name, 2).recur),
    )
    step = Step(np.int32(live), POSITIONS, POSITIONS, POSITIONS)
    results, updated = recur(operands, step, StateSlots(BEFORE, AFTER), states)

    expected = states.astype(float)
    for token in range(live):
        state = expected[BEFORE[token]] * decay[token, ..., None] if POSITIONS[token] else np.zeros(states.shape[1:])
        stored = (value[token] - np.einsum("hkv,hk->hv", state, key[token])) * rate[token] if has_rate else value[token]
        expected[AFTER[token]] = state = state + np.einsum("hk,hv->hkv", key[token], stored)
        np.testing.assert_allclose(results[token], np.einsum("hkv,hk->hv", state, query[token]), atol=3e-5)
    np.testing.assert_allclose(updated, expected, atol=3e-5)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="do not fit"):
        jax.block_until_ready(recur(operands, step, StateSlots(BEFORE, AFTER + 1), states))
