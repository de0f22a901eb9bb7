"""A quick comparison of tuned kernels with plain XLA, on the device and in the formats about to be served."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from model.config import LlamaConfig
from model.kernels.interface import Kernels, Norm
from model.kernels.xla import XlaKernels
from model.packed import PANEL, Matrix, PackedMatrix
from model.paging import Step
from model.rope import rope_table

_TOKENS = 21  # More than a page, and no whole number of any kernel's groups.
_TABLE_PAGES = 16
# The check runs once, so compiling it quickly matters more than running it quickly.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}
_TOLERANCE = 0.05  # Of a result's norm. Rounding activations to 8 bits accounts for about 0.01.


def kernels_agree(
    kernels: Kernels, config: LlamaConfig, weights: Iterable[Matrix], cache: np.dtype, device: jax.Device
) -> bool:
    """Tries attention at the model's head sizes, and a panel of its own weights in each packed format."""
    rng = np.random.default_rng(0)
    by_format = {matrix.format: matrix for matrix in weights if isinstance(matrix, PackedMatrix)}
    matrices = [
        replace(matrix, tiles=jax.device_put(np.asarray(matrix.tiles)[:1], device), rows=min(matrix.rows, PANEL))
        for matrix in by_format.values()
    ]
    inputs = [rng.standard_normal((_TOKENS, matrix.columns), np.float32) for matrix in matrices]
    heads = (config.heads, config.kv_heads, config.kv_heads)
    steps = _steps(3 if kernels.is_accelerated else 1)
    qkvs = [
        [rng.standard_normal((len(step.positions), n, config.head_dim), np.float32) for n in heads] for step in steps
    ]

    def run(kernels: Kernels, steps: list[Step], matrices: list[PackedMatrix], inputs: list, qkvs: list) -> list:
        table, results = jax.numpy.asarray(rope_table(config, 2 * _TOKENS)), []
        pages = kernels.empty_cache(config, 2 * _TABLE_PAGES, cache)
        for step, (q, k, v) in zip(steps, qkvs, strict=True):
            mixed, pages = kernels.attention(step, table)(q, k, v, pages)
            results.append(mixed)
        linear = kernels.linear(steps[0].live)
        for matrix, x in zip(matrices, inputs, strict=True):
            norm = Norm(x[0], config.norm_eps)
            (projected,) = linear.project(x, norm, [matrix])
            results += [projected, linear.gated(x, norm, matrix, matrix), linear.accumulate(projected, x, matrix)]
        return results

    both = jax.jit(lambda *arguments: [run(each, *arguments) for each in (kernels, XlaKernels())])
    arguments = jax.device_put((steps, matrices, inputs, qkvs), device)
    tuned, plain = both.lower(*arguments).compile(_QUICKLY)(*arguments)
    return all(
        np.linalg.norm(np.subtract(a, b)) <= _TOLERANCE * np.linalg.norm(b) for a, b in zip(tuned, plain, strict=True)
    )


def _steps(count: int) -> list[Step]:
    """A prompt; more of it beside a second one; then a token of each."""
    table = np.arange(2 * _TABLE_PAGES, dtype=np.int32)[::-1].reshape(2, -1)
    steps = []
    for spans in ([range(_TOKENS)], [range(_TOKENS, _TOKENS + 8), range(13)], [[_TOKENS + 8], [13]])[:count]:
        positions = np.concatenate(spans, dtype=np.int32)
        sequences = np.repeat(np.arange(len(spans), dtype=np.int32), list(map(len, spans)))
        steps.append(Step._make((np.int32(len(positions)), positions, sequences, table)))
    return steps
