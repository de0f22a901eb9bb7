"""Compares tuned kernels with plain XLA, on the device and in the formats that are about to be served."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.kernels.interface import Experts, KernelName, Kernels, Norm, Projection, Residual
from hloserve.model.kernels.scores import PackedSpec, ScoreChange
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.paging import Q8_0_CACHE, AttentionSpec, Step, pages_for
from hloserve.model.rope import rope_table
from hloserve.model.spec import Rope, Routing, Shape, WeightSpec
from hloserve.model.weights.formats import Format, Tensor
from hloserve.model.weights.packed import Matrix, PackedMatrix, pack_matrix, pack_tiles
from hloserve.model.weights.synthetic import random_tensor
from hloserve.model.weights.tiled import is_tiled, tile_matrix

TOLERANCE = 0.05  # Of a result's norm. Rounding activations to 8 bits accounts for about 0.01.

_TOKENS = 21  # More than a page, and no whole number of any kernel's groups.
_LONG_PROMPT = 150  # Enough for an accelerator to take its largest blocks, and to cut the context into pieces.
_TABLE_PAGES = pages_for(_LONG_PROMPT + _TOKENS)
_WINDOW = 5
_MATRIX, _EXPERTS = (512, 768), (4, 256, 256)  # More than one tile each way, and a square for each expert.
# By platform. These leave the kernels as they are, and compile the rest more quickly.
_COMPILE_QUICKLY: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0},
}


@dataclass(frozen=True)
class Check:
    """The outcome of comparing one kernel with plain XLA."""

    kernel: KernelName
    error: float | None  # The largest of any result, as a share of that result's norm. None if the kernel did not run.
    failure: str = ""  # Why it did not.

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= TOLERANCE

    @property
    def problem(self) -> str:
        """A phrase to follow the kernel's name."""
        if self.error is None:
            return f"fails on this device ({self.failure})"
        return "" if self.passed else f"differs from plain XLA by {self.error:.2g} of its result"


def check_kernels(
    kernels: Kernels,
    attentions: Iterable[AttentionSpec],
    weights: Mapping[str, WeightSpec],
    formats: Mapping[str, Format],
    cache: np.dtype,
    device: jax.Device,
) -> list[Check]:
    """Tries each kind of layer that the model has. `formats` gives that of each weight, whose values are made up."""
    ranks = {name: len(weight.shape) for name, weight in weights.items()}
    matrices, stacks = ([formats[name] for name in ranks if ranks[name] == rank] for rank in (2, 3))
    return [check_attention(kernels, attentions, cache, device), check_products(kernels, matrices, stacks, device)]


def check_attention(kernels: Kernels, layers: Iterable[AttentionSpec], cache: np.dtype, device: jax.Device) -> Check:
    """Compares the kernels' attention with plain XLA's. `cache` is the type of the KV cache."""
    rng = np.random.default_rng(0)
    steps = _accelerator_steps() if kernels.is_accelerated else [_step(range(_TOKENS))]
    # A window is shortened until it matters among so few tokens, and a scale until scores are of the usual size.
    specs = dict.fromkeys(
        each._replace(window=each.window and min(each.window, _WINDOW), score_scale=each.head_dim**-0.5)
        for each in layers
    )
    qkvs = [
        [
            [_normal(rng, len(step.positions), heads, x.head_dim) for heads in (x.heads, x.kv_heads, x.kv_heads)]
            for step in steps
        ]
        for x in specs
    ]

    def attend(kernels: Kernels, cache: np.dtype, steps: list[Step], qkvs: list[Any]) -> list[jax.Array]:
        results = []
        for spec, own in zip(specs, qkvs, strict=True):
            table = jnp.asarray(rope_table(Rope(dims=max(2, spec.head_dim // 2 * 2)), _LONG_PROMPT + _TOKENS))
            pages = kernels.empty_cache(spec, 2 * _TABLE_PAGES, cache)
            for step, (q, k, v) in zip(steps, own, strict=True):
                rotations = table[step.positions] if spec.head_dim > 1 else None
                changes = partial(_bias_by_distance, step) if spec.changes_scores else None
                sinks = q[0, :, 0] if spec.has_sinks else None
                mixed, pages = kernels.attention(step, spec, rotations, changes)(q, k, v, pages, sinks)
                results.append(mixed)
        return results

    def both(*arguments: Any) -> Results:
        plain_cache = np.dtype(np.float32) if cache == Q8_0_CACHE else cache
        return Results(attend(kernels, cache, *arguments), attend(XlaKernels(), plain_cache, *arguments))

    return compare("attention", both, (steps, qkvs), device)


def _bias_by_distance(step: Step, places: jax.Array) -> list[ScoreChange]:
    return [ScoreChange("add", 0.1 * (places - step.positions[:, None, None]))]


def check_products(kernels: Kernels, matrices: Iterable[Format], stacks: Iterable[Format], device: jax.Device) -> Check:
    """Tries a matrix in each of some formats, and a stack of experts in each of some others.

    Plain XLA gets it in float32, as `gguf` decodes it, so the packing is checked too.
    """
    rng = np.random.default_rng(0)
    kinds = dict.fromkeys([*((each, _MATRIX) for each in matrices), *((each, _EXPERTS) for each in stacks)])
    tensors = [random_tensor(rng, format, shape) for format, shape in kinds]
    packed = [_lay_out(kernels, tensor, shape) for tensor, (_, shape) in zip(tensors, kinds, strict=True)]
    floats = [tensor.floats().astype(np.float32) for tensor in tensors]
    token_counts = (8, _TOKENS, _LONG_PROMPT) if kernels.is_accelerated else (_TOKENS,)
    inputs = [_normal(rng, count, _MATRIX[-1]) for count in token_counts]

    def multiply(kernels: Kernels, matrices: list[Matrix], inputs: list[jax.Array]) -> list[jax.Array]:
        results = []
        for matrix, (_, shape) in zip(matrices, kinds, strict=True):
            apply = _routed_layer if shape == _EXPERTS else _dense_layers
            for x in inputs:
                results += apply(kernels, matrix, x)
        return results

    def both(packed: list[Matrix], floats: list[Matrix], inputs: list[jax.Array]) -> Results:
        return Results(multiply(kernels, packed, inputs), multiply(XlaKernels(), floats, inputs))

    return compare("products", both, (packed, floats, inputs), device)


def check_encoder(kernels: Kernels, format: Format, device: jax.Device) -> Check:
    """Tries what encoders and tuned modules add to a decoder's kernels: layer norms, and attention without a cache."""
    rng, width = np.random.default_rng(0), 96
    starts = np.array([0, _TOKENS, _TOKENS + 5], np.int32)  # Two texts.
    x, weight = _normal(rng, starts[-1], width), _normal(rng, 3 * width, width) * width**-0.5

    def layer(kernels: Kernels, matrix: Matrix, x: jax.Array, starts: jax.Array) -> list[jax.Array]:
        linear = kernels.linear(starts[-1])
        normed = linear.normalise(x, Norm(x[0], 1e-5, centred=True, bias=x[1]))
        (qkv,) = linear.project(normed, None, [Projection(matrix)], activation="gelu")
        q, k, v = jnp.split(qkv, 3, axis=1)
        by_distance = ScoreChange("add", x[:3, : 2 * _TOKENS - 1])
        return [normed, qkv, kernels.packed_attention(q, k, v, starts, PackedSpec(3, 3, 0.2), [by_distance])]

    def both(packed: Matrix, floats: jax.Array, *inputs: jax.Array) -> Results:
        return Results(layer(kernels, packed, *inputs), layer(XlaKernels(), floats, *inputs))

    return compare("products", both, (pack_matrix(weight, format), weight, x, starts), device)


class Results(NamedTuple):
    """The results of the same computations, by the tuned kernels and by plain XLA."""

    tuned: list[jax.Array]
    plain: list[jax.Array]


def compare(kernel: KernelName, both: Callable[..., Results], arguments: tuple, device: jax.Device) -> Check:
    """Compiles `both` for the device, and runs it on the arguments."""
    try:
        run = jax.jit(both, compiler_options=_COMPILE_QUICKLY.get(device.platform))
        results = jax.device_get(run(*jax.device_put(arguments, device)))
    except Exception as error:  # A device that the kernels have not met may refuse them in any way.
        return Check(kernel, None, str(error).strip().partition("\n")[0] or type(error).__name__)
    errors = [np.linalg.norm(tuned - plain) / np.linalg.norm(plain) for tuned, plain in zip(*results, strict=True)]
    return Check(kernel, float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)))


def _lay_out(kernels: Kernels, tensor: Tensor, shape: Shape) -> Any:
    """The matrix or stack as these kernels are given it when they serve."""
    if kernels.tiles_weights:
        return tile_matrix(tensor, tensor.format, shape[-1]) if is_tiled(tensor.format, shape) else tensor.data
    tiles = pack_tiles(Tensor(tensor.format, tensor.data.reshape(-1, tensor.data.shape[-1])))
    return PackedMatrix(jnp.asarray(tiles.reshape(*shape[:-2], -1, *tiles.shape[1:])), tensor.format, *shape[-2:])


def _dense_layers(kernels: Kernels, matrix: Matrix, x: jax.Array) -> list[jax.Array]:
    linear, norm, projection = kernels.linear(jnp.int32(len(x))), Norm(x[0], 1e-5), Projection(matrix)
    (projected,) = linear.project(x, norm, [projection])
    return [
        projected,
        *linear.project(x, norm._replace(centred=True), [projection], 0.5, 2.0, activation="gelu_tanh"),
        linear.gated(x, norm, projection, projection, "silu"),
        linear.accumulate(x, projection, Residual(projected)),
        kernels.linear(jnp.int32(1)).accumulate(x, projection, None)[:1],  # One token may take other loops.
        linear.normalise(x, norm, Residual(x, 0.5)),
    ]


def _routed_layer(kernels: Kernels, stack: Matrix, x: jax.Array) -> list[jax.Array]:
    count, _, size = _EXPERTS
    linear, experts, routing = (
        kernels.linear(jnp.int32(len(x))),
        Experts(stack, stack, stack),
        Routing(experts=count, chosen=2),
    )
    return [linear.routed(x[:, :size], None, x[:, -count:], experts, routing, "silu", None)]


def _accelerator_steps() -> list[Step]:
    """A prompt; more of it beside a second one; then a token of each."""
    end = _LONG_PROMPT + 8
    return [_step(range(_LONG_PROMPT)), _step(range(_LONG_PROMPT, end), range(13)), _step([end], [13])]


def _step(*spans: Sequence[int]) -> Step:
    """A step of one or two sequences, whose positions are in `spans`."""
    table = np.arange(2 * _TABLE_PAGES, dtype=np.int32)[::-1].reshape(2, -1)
    positions = np.concatenate(spans, dtype=np.int32)
    sequences = np.repeat(np.arange(len(spans), dtype=np.int32), [len(span) for span in spans])
    return Step._make((np.int32(len(positions)), positions, sequences, table))


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)
