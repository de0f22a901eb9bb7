"""Decides, without reading any weights, how memory will be spent."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from rich.filesize import decimal

from hloserve.checkpoints.checkpoint import LanguageModel
from hloserve.model.errors import InputError
from hloserve.model.kernels.interface import Kernels
from hloserve.model.paging import PAGE, Q8_0_CACHE, AttentionSpec, Limits, cache_name, pages_for, window_span
from hloserve.model.step import Caches, StepModel, StepSpec
from hloserve.model.weights.adapters import Adapter, LowRank, lay_out
from hloserve.model.weights.formats import FORMATS, Format
from hloserve.model.weights.placement import placed_bytes
from hloserve.model.weights.shards import shard_format
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.scheduling.states import least_slots
from server.engine.speculation.lookup import MAX_DRAFT

# Requests rarely all fill their context, so by default they share a cache of at most this many tokens of the host's.
_DEFAULT_CACHE_TOKENS = 32768
_ACCELERATED_PREFILL_TOKENS = 512  # In a step. No CPU takes more.
_LONG_STEP_TOKENS = 256  # Of prompts, on a CPU. More gain nothing.
# Tokens times weights. Those take two cores about a tenth of a second, for which a new request may have to wait.
_BRIEF_STEP_MULTIPLICATIONS = 40 * 10**9
_SHORT_CONTEXT = 1024
_SNAPSHOT_BYTES = 2**27
_MOST_PAGES = 2**31 // PAGE - 1  # A slot's index is an int32.
PROCESS_BYTES = 500_000_000  # Python, JAX and the tokenizer; on an accelerator, compiled code and workspaces.


@dataclass(frozen=True)
class Plan:
    """A model's formats and sizes. Sizes in bytes are those of one device, and include the draft model's."""

    shard: StepModel  # One device's part of the model.
    kernels: Kernels
    formats: Mapping[str, Format]
    cache_dtype: np.dtype
    max_batch: int
    max_context: int
    memory: int
    adapters: Sequence[Adapter] = ()
    pages: int = 0  # In each layer that attends to the whole text.
    window_pages: int = 0  # In each that attends to a sliding window.
    draft_weights: "Plan | None" = None  # The draft model's plan, before its cache is sized.

    @cached_property
    def draft(self) -> "Plan | None":
        """The plan of the draft model, which caches as many tokens as this one."""
        if not (draft := self.draft_weights):
            return None
        context = min(self.max_context, draft.spec.max_positions, max(self.pages, 1) * PAGE)
        return replace(draft, max_context=context).with_pages(self.pages, contexts=1)

    @property
    def without_draft(self) -> "Plan":
        return replace(self, draft_weights=None)

    @property
    def spec(self) -> StepSpec:
        return self.shard.spec

    @property
    def limits(self) -> Limits:
        long_after = self.spec.long_after
        return Limits(
            vocabulary=self.spec.vocabulary,
            max_batch=self.max_batch,
            max_context=self.max_context,
            pages=self.pages,
            step_tokens=self.step_tokens,
            step_logits=self.step_logits,
            window=self.window,
            window_pages=self.window_pages,
            long_after=long_after if long_after and long_after < self.max_context else None,
            adapters=tuple(each.name for each in self.adapters),
            state_slots=self.state_slots,
            mixed_step_tokens=self.mixed_step_tokens,
        )

    @property
    def step_logits(self) -> int:
        """A row for each request, and spare ones for drafts. An accelerator gains from drafts in a full batch too."""
        drafted = 2 * self.max_batch if self.draft_weights and self.kernels.is_accelerated else 0
        return self.max_batch + MAX_DRAFT + 1 + drafted

    @property
    def mixed_step_tokens(self) -> int:
        """The most tokens in a step that holds decodes, which wait for the prompts beside them."""
        if self.kernels.is_accelerated:
            return self.step_logits + _ACCELERATED_PREFILL_TOKENS
        # An expert sees only its share of a step, so a mixture takes more tokens to be bound by arithmetic.
        enough = max(map(self.kernels.saturating_tokens, set(self.formats.values())), default=PAGE)
        return self.step_logits + min(enough * self.spec.sparsity, _ACCELERATED_PREFILL_TOKENS)

    @cached_property
    def step_tokens(self) -> int:
        """The most tokens in any step. A small model reads prompts faster in longer steps, which are still brief."""
        if not (self.spec.runs_on_kernels and self.kernels.skips_padding):  # Mixed steps are padded to it too.
            return self.mixed_step_tokens
        weights = sum(math.prod(each.shape) for each in self.spec.weights.values())
        brief = min(_BRIEF_STEP_MULTIPLICATIONS // max(1, weights), _LONG_STEP_TOKENS)
        return max(self.mixed_step_tokens, self.step_logits + brief)

    @cached_property
    def window(self) -> int | None:
        """The widest of the sliding windows that need fewer pages than a whole context."""
        windows = {layer.window for layer in self.spec.attentions if layer.window}
        narrow = [each for each in windows if window_span(each, self.step_tokens) < pages_for(self.max_context)]
        return max(narrow, default=None)

    def has_window_pages(self, layer: AttentionSpec) -> bool:
        return bool(layer.window and self.window and layer.window <= self.window)

    @property
    def layer_pages(self) -> list[int]:
        return [self.window_pages if self.has_window_pages(layer) else self.pages for layer in self.spec.attentions]

    @property
    def state_slots(self) -> int:
        """Those that sequences may be using, and as many more for the prefix cache as fit in a little memory."""
        if not (size := self.spec.state_bytes):
            return 0
        return least_slots(self.max_batch, self.step_logits) + min(self.pages, _SNAPSHOT_BYTES // size)

    def empty_caches(self) -> Caches:
        layers = zip(self.spec.attentions, self.layer_pages, strict=True)
        pages = [self.kernels.empty_cache(attention, count, self.cache_dtype) for attention, count in layers]
        return Caches(pages, [jnp.zeros((self.state_slots, *each.shape), each.dtype) for each in self.spec.states])

    def with_pages(self, pages: int, contexts: int = 0) -> "Plan":
        """A cache of `pages`, or of `contexts` if that is more. The window layers take only what they can use."""
        least = contexts * pages_for(self.max_context)
        span = window_span(self.window, self.step_tokens) if self.window else 0
        window_pages = min(max(pages, contexts * span), self.max_batch * span)
        return replace(self, pages=max(pages, least), window_pages=window_pages)

    def bytes_of(self, weight: str) -> int:
        return placed_bytes(self.formats[weight], self.spec.weights[weight].shape, tile=self.kernels.tiles_weights)

    @property
    def weight_bytes(self) -> Counter[str]:
        """The size of the weights, by the name of the format."""
        sizes: Counter[str] = Counter()
        for name, format in self.formats.items():
            sizes[format.name] += self.bytes_of(name)
        if self.adapters:
            sizes[self.adapter_dtype.name] += self.adapter_layout[1] * self.adapter_dtype.itemsize
        return sizes + self.draft.weight_bytes if self.draft else sizes

    @property
    def main_format(self) -> str:
        """The name of the format that holds most of the weights' bytes."""
        sizes = self.without_draft.weight_bytes
        return max(sizes, key=sizes.__getitem__, default="float32")

    @cached_property
    def adapter_layout(self) -> tuple[dict[str, LowRank], int]:
        return lay_out(self.adapters, self.spec.weights)

    @property
    def adapter_dtype(self) -> np.dtype:
        return FORMATS["float32" if self.cache_dtype == np.float32 else "bfloat16"].dtype

    @property
    def cache_bytes(self) -> int:
        layers = Counter(zip(self.spec.attentions, self.layer_pages, strict=True))
        own = sum(count * pages * self.kernels.page_bytes(x, self.cache_dtype) for (x, pages), count in layers.items())
        own += self.state_slots * self.spec.state_bytes
        return own + self.draft.cache_bytes if self.draft else own

    @property
    def scratch_bytes(self) -> int:
        spec, limits = self.spec, self.limits
        floats = limits.step_tokens * spec.token_floats + 2 * limits.step_logits * limits.vocabulary
        floats += self.max_context * spec.position_floats
        quantised = [
            math.prod(each.shape[-2:]) for name, each in spec.weights.items() if self.formats[name].is_quantised
        ]
        reads_quantised = self.kernels.packs_floats or self.kernels.tiles_weights
        unpacked = 0 if reads_quantised else max(quantised, default=0)  # XLA expands one at a time.
        own = 4 * (floats + unpacked)
        return own + self.draft.scratch_bytes if self.draft else own

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes.total() + self.cache_bytes + self.scratch_bytes

    @property
    def spare_bytes(self) -> int:
        return self.memory - PROCESS_BYTES - self.total_bytes

    def summary(self) -> dict[str, Any]:
        return {
            "weights": dict(self.weight_bytes.most_common()),
            "cache": self.cache_bytes,
            "scratch": self.scratch_bytes,
            "total": self.total_bytes,
            "max_batch": self.max_batch,
            "max_context": self.max_context,
            "cache_tokens": self.pages * PAGE,
            **({"draft": self.draft.summary()} if self.draft else {}),
        }

    def rows(self) -> list[tuple[str, int, str]]:
        """A label, bytes and a note for each line of the printed plan."""
        if draft := self.draft:
            note = f"{draft.main_format} weights, and a cache of {decimal(draft.cache_bytes)}"
            return [*self.without_draft.rows(), ("Draft model", draft.total_bytes, note)]
        cache = f"{self.pages * PAGE:,} tokens of {cache_name(self.cache_dtype)}"
        if self.window:
            cache += f" ({self.window_pages * PAGE:,} in the window layers)"
        if self.state_slots:
            cache += f" and {self.state_slots:,} recurrent states"
        return [
            *((f"Weights, {name}", size, "") for name, size in self.weight_bytes.most_common()),
            ("Cache", self.cache_bytes, f"{cache}, for up to {self.max_batch} requests of {self.max_context:,}"),
            ("Scratch", self.scratch_bytes, ""),
        ]

    @property
    def shortfall(self) -> str | None:
        """What does not fit, and what to change."""
        if self.spare_bytes >= 0:
            return None
        if room := _pages_within(self, self.spare_bytes + self.cache_bytes, self.pages) * PAGE:
            cure = f"there is room to cache {room:,} tokens in all, so lower --max-context or --max-batch"
        else:
            is_smallest = max(self.weight_bytes, key=self.weight_bytes.__getitem__) == "q4_0"
            cure = "use a smaller model" if is_smallest else "quantise the weights with --quant q8_0 or q4_0"
            if self.kernels.is_accelerated:
                cure += ", or spread them over more devices with --tensor-parallel"
        return (
            f"the weights ({decimal(self.weight_bytes.total())}) and the cache ({decimal(self.cache_bytes)}) "
            f"do not fit in {decimal(self.memory)} of memory: {cure}"
        )


def describe_rows(rows: Sequence[tuple[str, int, str]]) -> list[str]:
    return [f"{label:<20}{decimal(size, precision=2):>10}  {note}".rstrip() for label, size, note in rows]


def make_plan(
    source: LanguageModel,
    options: Options,
    memory: int,
    kernels: Kernels,
    adapters: Sequence[Adapter] = (),
    draft: LanguageModel | None = None,
) -> Plan:
    plan = _plan_weights(source, options, memory, kernels, adapters)
    if draft:
        alone = replace(options, tensor_parallel=1, max_context=None)
        plan = replace(plan, draft_weights=_plan_weights(draft, alone, memory, kernels, ()))
    return _size_cache(plan, options)


def _plan_weights(
    source: LanguageModel, options: Options, memory: int, kernels: Kernels, adapters: Sequence[Adapter]
) -> Plan:
    """A plan with its formats chosen, and no pages yet."""
    shard, float32 = source.step.shard(options.tensor_parallel), FORMATS["float32"]
    spec = shard.spec
    if (options.max_context or 0) > spec.max_positions:
        raise InputError(f"max_context is {options.max_context}, but the model has {spec.max_positions} positions")
    asked = FORMATS.get(options.quant or options.dtype or "")
    weights = spec.weights

    def format_of(name: str, stored: Format) -> Format:
        if weights[name].is_exact:
            return float32
        if asked:
            return asked
        if not stored.is_quantised:
            return FORMATS["bfloat16"] if kernels.is_accelerated else stored
        return shard_format(stored, weights[name]) if options.tensor_parallel > 1 else stored

    formats = {name: format_of(name, stored.format) for name, stored in source.tensors.items()}
    plan = Plan(
        shard=shard,
        kernels=kernels,
        formats=formats,
        cache_dtype=_cache_dtype(options, kernels, formats),
        max_batch=options.max_batch or DEFAULT_BATCH,
        max_context=options.max_context or spec.max_positions,
        memory=memory,
        adapters=adapters,
    )
    wide = replace(plan, formats=dict.fromkeys(formats, float32))
    is_plain_cpu = not kernels.is_accelerated and not kernels.packs_floats  # Which is slow on less than float32.
    if is_plain_cpu and not asked and wide.weight_bytes.total() <= memory // 2:
        return wide
    return plan


def _cache_dtype(options: Options, kernels: Kernels, formats: Mapping[str, Format]) -> np.dtype:
    if options.kv_cache:
        if not kernels.quantises_cache:
            raise InputError(f"a {options.kv_cache} KV cache needs the CPU kernels, and this runs on {kernels.name}")
        return Q8_0_CACHE
    if options.dtype == "float32" or (not options.dtype and set(formats.values()) == {FORMATS["float32"]}):
        return np.dtype(np.float32)
    return FORMATS[(options.dtype or "bfloat16") if kernels.is_accelerated else "float16"].dtype


def _size_cache(plan: Plan, options: Options) -> Plan:
    """Chooses the pages and the context. Sizes that the operator asked for are kept even if they do not fit."""
    # Scratch grows with the context too, and must leave room to cache one.
    while (
        not options.max_context
        and plan.max_context > _SHORT_CONTEXT
        and plan.scratch_bytes > (plan.spare_bytes + plan.scratch_bytes) // 2
    ):
        plan = replace(plan, max_context=plan.max_context // 2)
    one_context = pages_for(plan.max_context)
    wanted = plan.max_batch * one_context
    if options.max_batch and options.max_context:
        return plan.with_pages(wanted)
    budget = plan.spare_bytes * 3 // 4
    if plan.kernels.is_accelerated:  # Nothing else wants its memory, and pages beyond the batch's keep prefixes.
        wanted = _MOST_PAGES
    else:
        budget = min(budget, plan.memory // 4)
        wanted = wanted if options.max_batch else min(wanted, max(one_context, pages_for(_DEFAULT_CACHE_TOKENS)))
    holds_a_context = options.max_context or plan.with_pages(0, contexts=1).cache_bytes <= budget
    contexts = 1 if holds_a_context else 0
    plan = plan.with_pages(max(1, _pages_within(plan, budget, wanted, contexts)), contexts)
    return replace(plan, max_context=min(plan.max_context, plan.pages * PAGE))


def _pages_within(plan: Plan, budget: int, most: int, contexts: int = 0) -> int:
    """The most pages whose cache takes no more than `budget` bytes."""
    if all(map(plan.has_window_pages, plan.spec.attentions)):  # More would take no memory, and be of no use.
        most = min(most, plan.max_batch * pages_for(plan.max_context))
    return bisect_right(range(1, most + 1), budget, key=lambda pages: plan.with_pages(pages, contexts).cache_bytes)
