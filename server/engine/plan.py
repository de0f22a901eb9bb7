"""Decides, from a checkpoint's headers alone, how memory will be spent."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from rich.filesize import decimal

from checkpoints.checkpoint import Checkpoint
from model.config import LlamaConfig
from model.errors import InputError
from model.formats import FORMATS, Format
from model.kernels.interface import Kernels
from model.paging import PAGE, Limits, pages_for
from model.placement import placed_bytes
from model.sharding import shard_config, shard_format
from server.engine.lookup import MAX_DRAFT
from server.engine.options import DEFAULT_BATCH, Options

# Requests rarely all fill their context, so by default they share a cache of at most this many tokens of the host's.
_DEFAULT_CACHE_TOKENS = 32768
# This many are already bound by arithmetic, so more would only hold up the decodes beside them.
_PREFILL_TOKENS, _ACCELERATED_PREFILL_TOKENS = 64, 512
_SHORT_CONTEXT = 1024
_PROCESS_BYTES = 500_000_000  # Python, JAX and the tokenizer; on an accelerator, compiled code and workspaces.


@dataclass(frozen=True)
class Plan:
    """Sizes in bytes are those of one device."""

    config: LlamaConfig
    kernels: Kernels
    shards: int
    formats: Mapping[str, Format]
    cache_dtype: np.dtype
    max_batch: int
    max_context: int
    pages: int
    memory: int

    @property
    def shard(self) -> LlamaConfig:
        return shard_config(self.config, self.shards)

    @property
    def limits(self) -> Limits:
        logits = self.max_batch + MAX_DRAFT + 1
        tokens = _ACCELERATED_PREFILL_TOKENS if self.kernels.is_accelerated else _PREFILL_TOKENS
        return Limits(self.config.vocab_size, self.max_batch, self.max_context, self.pages, logits + tokens, logits)

    @property
    def weight_bytes(self) -> Counter[str]:
        """By the name of the format."""
        sizes: Counter[str] = Counter()
        for name, shape in self.shard.weight_shapes().items():
            sizes[self.formats[name].name] += placed_bytes(self.formats[name], shape)
        return sizes

    @property
    def page_bytes(self) -> int:
        return self.config.layers * math.prod(self.kernels.cache_shape(self.shard, 1)) * self.cache_dtype.itemsize

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes

    @property
    def scratch_bytes(self) -> int:
        shard, limits = self.shard, self.limits
        activations = limits.step_tokens * (2 * shard.ffn_size + 8 * shard.hidden_size)
        floats = activations + 2 * limits.step_logits * limits.vocabulary + self.max_context * shard.head_dim
        quantised = [
            math.prod(shape) for name, shape in shard.weight_shapes().items() if self.formats[name].is_quantised
        ]
        unpacked = 0 if self.kernels.packs_floats else max(quantised, default=0)  # XLA expands one at a time.
        return 4 * (floats + unpacked) + self.kernels.attention_bytes(shard, limits)

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes.total() + self.cache_bytes + self.scratch_bytes

    @property
    def spare_bytes(self) -> int:
        return self.memory - _PROCESS_BYTES - self.total_bytes

    def summary(self) -> dict[str, Any]:
        return {
            "weights": dict(self.weight_bytes.most_common()),
            "cache": self.cache_bytes,
            "scratch": self.scratch_bytes,
            "total": self.total_bytes,
            "memory": self.memory,
            "fits": self.spare_bytes >= 0,
            "devices": self.shards,
            "max_batch": self.max_batch,
            "max_context": self.max_context,
            "cache_tokens": self.pages * PAGE,
        }

    def describe(self) -> str:
        cache = f"{self.pages * PAGE:,} tokens of {self.cache_dtype.name}"
        rows = [
            *((f"Weights, {name}", size, "") for name, size in self.weight_bytes.most_common()),
            ("Cache", self.cache_bytes, f"{cache}, for up to {self.max_batch} requests of {self.max_context:,}"),
            ("Scratch", self.scratch_bytes, ""),
            ("Total", self.total_bytes, f"beside about {decimal(_PROCESS_BYTES)} for the process itself"),
            (
                "The device" if self.kernels.is_accelerated or self.shards > 1 else "This machine",
                self.memory,
                "it fits" if self.spare_bytes >= 0 else "it does not fit",
            ),
        ]
        lines = [f"{label:<20}{decimal(size, precision=2):>10}  {note}".rstrip() for label, size, note in rows]
        return "\n".join([f"On each of {self.shards} devices:"] * (self.shards > 1) + lines)

    @property
    def shortfall(self) -> str | None:
        """What does not fit, and what to change."""
        if self.spare_bytes >= 0:
            return None
        if self.spare_bytes + self.cache_bytes > self.page_bytes:
            room = (self.spare_bytes + self.cache_bytes) // self.page_bytes * PAGE
            cure = f"there is room to cache {room:,} tokens in all, so lower --max-context or --max-batch"
        else:
            is_smallest = max(self.weight_bytes, key=self.weight_bytes.__getitem__) == "q4_0"
            cure = "use a smaller model" if is_smallest else "quantise the weights with --quant q8_0 or q4_0"
            cure += ", or spread them over more devices with --tensor-parallel" * self.kernels.is_accelerated
        return (
            f"the weights ({decimal(self.weight_bytes.total())}) and the cache ({decimal(self.cache_bytes)}) "
            f"do not fit in {decimal(self.memory)} of memory: {cure}"
        )


def make_plan(checkpoint: Checkpoint, options: Options, memory: int, kernels: Kernels) -> Plan:
    config, float32 = checkpoint.config, FORMATS["float32"]
    if (options.max_context or 0) > config.max_positions:
        raise InputError(f"max_context is {options.max_context}, but the model has {config.max_positions} positions")
    asked = FORMATS.get(options.quant or options.dtype or "")
    shapes = shard_config(config, options.tensor_parallel).weight_shapes()

    def format_of(name: str, stored: Format) -> Format:
        if len(shapes[name]) == 1 or asked:
            return asked if asked and len(shapes[name]) == 2 else float32
        if not stored.is_quantised:
            return FORMATS["bfloat16"] if kernels.is_accelerated else stored
        return shard_format(name, stored, shapes[name]) if options.tensor_parallel > 1 else stored

    formats = {name: format_of(name, stored.format) for name, stored in checkpoint.tensors.items()}
    is_exact = options.dtype == "float32" or (not options.dtype and set(formats.values()) == {float32})
    narrow = (options.dtype or "bfloat16") if kernels.is_accelerated else "float16"
    plan = Plan(
        config=config,
        kernels=kernels,
        shards=options.tensor_parallel,
        formats=formats,
        cache_dtype=FORMATS["float32" if is_exact else narrow].dtype,
        max_batch=options.max_batch or DEFAULT_BATCH,
        max_context=options.max_context or config.max_positions,
        pages=0,
        memory=memory,
    )
    wide = replace(plan, formats=dict.fromkeys(formats, float32))
    is_plain_cpu = not kernels.is_accelerated and not kernels.packs_floats  # Which is slow on less than float32.
    if is_plain_cpu and not asked and wide.weight_bytes.total() <= memory // 2:
        plan = wide
    return _size_cache(plan, options)


def _size_cache(plan: Plan, options: Options) -> Plan:
    """What the operator asked for is kept even if it does not fit; what they left open shrinks."""
    # Scratch grows with the context too, and must leave room to cache one.
    while (
        not options.max_context
        and plan.max_context > _SHORT_CONTEXT
        and plan.scratch_bytes > (plan.spare_bytes + plan.scratch_bytes) // 2
    ):
        plan = replace(plan, max_context=plan.max_context // 2)
    one_context = pages_for(plan.max_context)
    pages = plan.max_batch * one_context
    if options.max_batch and options.max_context:
        return replace(plan, pages=pages)
    affordable = plan.spare_bytes * 3 // 4 // plan.page_bytes
    if plan.kernels.is_accelerated:  # Nothing else wants its memory, and pages beyond the batch's keep prefixes.
        pages = affordable
    elif not options.max_batch:
        pages = min(pages, max(one_context, pages_for(_DEFAULT_CACHE_TOKENS)), plan.memory // 4 // plan.page_bytes)
    else:
        pages = min(pages, plan.memory // 4 // plan.page_bytes)
    pages = max(min(pages, affordable), one_context if options.max_context else 1)
    return replace(plan, pages=pages, max_context=min(plan.max_context, pages * PAGE))
