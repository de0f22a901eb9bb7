"""Runs the self-check of each tuned kernel, in every number format that it takes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax

from hloserve.model import machine
from hloserve.model.kernels import selfcheck
from hloserve.model.kernels.interface import Kernels
from hloserve.model.kernels.selfcheck import Check
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.paging import Q8_0_CACHE, AttentionSpec, cache_name
from hloserve.model.weights.formats import FORMATS
from server.encoders.plan import encoder_kernels

# Llama 3's heads, in a plain layer and in others with all that a kernel can add.
_PLAIN = AttentionSpec(heads=32, kv_heads=8, head_dim=128, score_scale=1.0)
_LAYERS = _PLAIN, _PLAIN._replace(window=64, score_cap=2.0, has_sinks=True), _PLAIN._replace(changes_scores=True)
_EXPERT_FORMATS = ("bfloat16", "q4_0")  # Experts share the code for each format with the other products.
_ENCODER_FORMATS = ("float32", "bfloat16", "float16", "q8_0")


class Case(NamedTuple):
    kernel: str
    format: str
    run: Callable[[], Check]


def check_every_kernel(kernels: Kernels, device: jax.Device) -> list[tuple[Case, Check]]:
    cases = list(_cases(kernels, device))
    # An accelerator's checks are mostly compiling. A processor's kernels have threads of their own.
    with ThreadPoolExecutor(machine.usable_threads() if kernels.is_accelerated else 1) as pool:
        return list(zip(cases, pool.map(lambda case: case.run(), cases), strict=True))


def _cases(kernels: Kernels, device: jax.Device) -> Iterator[Case]:
    caches = [FORMATS[name].dtype for name in (["bfloat16"] if kernels.is_accelerated else ["float32", "float16"])]
    if kernels.quantises_cache:
        caches.append(Q8_0_CACHE)
    for cache in caches:
        yield Case("attention", cache_name(cache), partial(selfcheck.check_attention, kernels, _LAYERS, cache, device))

    for name, format in FORMATS.items():
        if format.bits < 32 or kernels.packs_floats:  # Any other is plain XLA's anyway.
            yield Case("products", name, partial(selfcheck.check_products, kernels, [format], [], device))

    for name in _EXPERT_FORMATS:
        yield Case("experts", name, partial(selfcheck.check_products, kernels, [], [FORMATS[name]], device))

    if not kernels.is_accelerated and not isinstance(encoder := encoder_kernels(), XlaKernels):
        for name in _ENCODER_FORMATS:
            yield Case("encoder", name, partial(selfcheck.check_encoder, encoder, FORMATS[name], device))
