"""A quick comparison of tuned kernels with plain XLA, on the device and in the formats about to be served."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from model.kernels.interface import Experts, Kernels, Linear, Norm, Projection, Residual
from model.kernels.xla import XlaKernels
from model.paging import Step
from model.rope import rope_table
from model.spec import ModelSpec
from model.weights.packed import PANEL, Matrix, PackedMatrix

_TOKENS = 21  # More than a page, and no whole number of any kernel's groups.
_TABLE_PAGES = 16
_WINDOW = 5
# The check runs once, so compiling it quickly matters more than running it quickly.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
_TOLERANCE = 0.05  # Of a result's norm. Rounding activations to 8 bits accounts for about 0.01.


def kernels_agree(
    kernels: Kernels, spec: ModelSpec, weights: Iterable[Matrix], cache: np.dtype, device: jax.Device
) -> bool:
    """Tries each kind of layer that the model has, on a panel of its own weights in each packed format."""
    rng = np.random.default_rng(0)
    by_format = {matrix.format: matrix for matrix in weights if isinstance(matrix, PackedMatrix)}
    matrices = [_first_panel(matrix, device) for matrix in by_format.values()]
    inputs = [rng.standard_normal((_TOKENS, matrix.columns), np.float32) for matrix in matrices]
    steps = _steps(3 if kernels.is_accelerated else 1)
    qkvs = [
        [
            rng.standard_normal((len(step.positions), heads, spec.head_dim), np.float32)
            for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
        ]
        for step in steps
    ]
    # A window is shortened until it matters among so few tokens, and a scale until scores are of the usual size.
    layers = dict.fromkeys(
        replace(layer, window=layer.window and min(layer.window, _WINDOW), score_scale=spec.head_dim**-0.5)
        for layer in spec.layers
    )

    def run(kernels: Kernels, steps: list[Step], matrices: list[PackedMatrix], inputs: list, qkvs: list) -> list:
        results = []
        for layer in layers:
            table = jnp.asarray(rope_table(layer.rope, 2 * _TOKENS)) if layer.rope else None
            pages = kernels.empty_cache(spec, 2 * _TABLE_PAGES, cache)
            for step, (q, k, v) in zip(steps, qkvs, strict=True):
                attend = kernels.attention(step, layer, None if table is None else table[step.positions])
                mixed, pages = attend(q, k, v, pages)
                results.append(mixed)
        for matrix, x in zip(matrices, inputs, strict=True):
            results += _products(kernels.linear(steps[0].live), spec, matrix, x)
        return results

    both = jax.jit(lambda *arguments: [run(each, *arguments) for each in (kernels, XlaKernels())])
    arguments = jax.device_put((steps, matrices, inputs, qkvs), device)
    tuned, plain = both.lower(*arguments).compile(_QUICKLY)(*arguments)
    return all(
        np.linalg.norm(np.subtract(a, b)) <= _TOLERANCE * np.linalg.norm(b) for a, b in zip(tuned, plain, strict=True)
    )


def _first_panel(matrix: PackedMatrix, device: jax.Device) -> PackedMatrix:
    panel = np.asarray(matrix.tiles).reshape(-1, *matrix.tiles.shape[-2:])[:1]
    return replace(matrix, tiles=jax.device_put(panel, device), rows=min(matrix.rows, PANEL))


def _products(linear: Linear, spec: ModelSpec, matrix: PackedMatrix, x: jax.Array) -> list[jax.Array]:
    norm, projection, layer = Norm(x[0], spec.norm_eps), Projection(matrix), spec.layers[-1]
    (projected,) = linear.project(x, norm, [projection], spec.logit_scale, spec.logit_cap)
    results = [
        projected,
        linear.gated(x, norm, projection, projection, layer.activation),
        linear.accumulate(x, projection, Residual(projected, layer.residual_scale)),
    ]
    if layer.qk_norm or layer.norm_after:
        results.append(linear.normalise(x, norm, Residual(x)))
    if routing := next((each.routing for each in spec.layers if each.routing), None):
        # Two square experts, cut from the panel's first and last tiles.
        size = matrix.format.columns
        tiles = jnp.repeat(jnp.stack([matrix.tiles[:, :1], matrix.tiles[:, -1:]]), size // PANEL, axis=1)
        stack, rows = PackedMatrix(tiles, matrix.format, size, size), jnp.resize(x, (len(x), size))
        experts, pair = Experts(stack, stack, stack), replace(routing, experts=2, chosen=1)
        results.append(linear.routed(rows, None, rows[:, :2], experts, pair, layer.activation, None))
    return results


def _steps(count: int) -> list[Step]:
    """A prompt; more of it beside a second one; then a token of each."""
    table = np.arange(2 * _TABLE_PAGES, dtype=np.int32)[::-1].reshape(2, -1)
    steps = []
    for spans in ([range(_TOKENS)], [range(_TOKENS, _TOKENS + 8), range(13)], [[_TOKENS + 8], [13]])[:count]:
        positions = np.concatenate(spans, dtype=np.int32)
        sequences = np.repeat(np.arange(len(spans), dtype=np.int32), list(map(len, spans)))
        steps.append(Step._make((np.int32(len(positions)), positions, sequences, table)))
    return steps
