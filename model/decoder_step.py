"""The Flax decoder as the engine takes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from hloserve.model import sharding
from hloserve.model.kernels.interface import Attend, Kernels, Linear
from hloserve.model.paging import AttentionSpec
from hloserve.model.rope import rope_table
from hloserve.model.spec import LayerSpec, ModelSpec
from hloserve.model.step import Batch, Caches, Parameters, StepSpec
from hloserve.model.weights.adapters import SUFFIX, Selection
from hloserve.model.weights.shards import shard_spec


@dataclass(frozen=True)
class DecoderStep:
    """The `StepModel` of a `ModelSpec`, or of one device's part if there are several."""

    whole: ModelSpec
    devices: int = 1

    @cached_property
    def own(self) -> ModelSpec:
        return shard_spec(self.whole, self.devices)

    @cached_property
    def spec(self) -> StepSpec:
        own = self.own
        feed_forward = max(
            (2 * each.ffn_size + own.hidden_size) * each.routing.chosen if each.routing else 2 * each.ffn_size
            for each in own.layers
        )
        return StepSpec(
            vocabulary=self.whole.vocab_size,
            max_positions=own.max_positions,
            weights=own.weights,
            attentions=tuple(attention_of(own, layer) for layer in own.layers),
            token_floats=feed_forward + 8 * own.hidden_size,
            position_floats=sum(each.dims for each in own.ropes),
            sparsity=max(each.routing.experts // each.routing.chosen if each.routing else 1 for each in own.layers),
            long_after=own.long_after,
            runs_on_kernels=True,
        )

    def shard(self, devices: int) -> "DecoderStep":
        return DecoderStep(self.whole, devices)

    def tables(self, context: int) -> list[np.ndarray]:
        """A table for each RoPE. With LongRoPE, the rows for long texts follow those for short ones."""
        long_after = self.whole.long_after
        lengths = [long_after, context] if long_after and long_after < context else [context]
        return [np.concatenate([rope_table(rope, length) for length in lengths]) for rope in self.whole.ropes]

    def prepare(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the model's offset to each norm's weight, so that no step has to."""
        offset = np.float32(self.whole.norm_offset)
        norms = {name: each for name, each in weights.items() if offset and name.endswith("_norm")}
        return {**weights, **{name: jax.device_put(np.asarray(x) + offset, x.device) for name, x in norms.items()}}

    def run(self, kernels: Kernels, parameters: Parameters, caches: Caches, batch: Batch) -> tuple[jax.Array, Caches]:
        from hloserve.model.decoder import Decoder, Rows  # Flax, which a start from cached programs does without.

        def linear(live: jax.Array, adapters: Selection | None) -> Linear:
            own = kernels.linear(live, adapters)
            return own if self.devices == 1 else sharding.ShardedLinear(own)

        low_ranks: dict[str, Any] = {name + SUFFIX: low_rank for name, low_rank in batch.low_ranks.items()}
        model = Decoder(replace(self.own, norm_offset=0.0), low_ranks | dict(parameters.weights))
        tokens, adapters, rows = batch.tokens, batch.adapters, batch.logit_rows
        x = model.embedding(tokens) if self.devices == 1 else sharding.embed(model, tokens, self.own.vocab_size)
        if adapters and (low_rank := batch.low_ranks.get("embedding")):
            x += low_rank.look_up(tokens, adapters) * self.whole.embedding_scale
        wanted = Rows(rows, linear(batch.logit_count, adapters and adapters._replace(chosen=adapters.chosen[rows])))
        attends = self._attends(kernels, parameters.tables, batch)
        logits, pages = model.logits(x, caches.pages, linear(batch.whole.live, adapters), attends, wanted)
        return logits if self.devices == 1 else sharding.whole_logits(logits, self.whole.vocab_size), Caches(pages, [])

    def _attends(self, kernels: Kernels, tables: list[jax.Array], batch: Batch) -> list[Attend[jax.Array]]:
        """Each layer's attention. Layers that are alike share what it works out from the step."""
        rotations = {rope: table[batch.table_rows] for rope, table in zip(self.own.ropes, tables, strict=True)}
        attends = {
            layer: kernels.attention(step, attention_of(self.own, layer), rotations[layer.rope] if layer.rope else None)
            for layer, step in dict(zip(self.own.layers, batch.steps, strict=True)).items()
        }
        return [attends[layer] for layer in self.own.layers]


def attention_of(spec: ModelSpec, layer: LayerSpec) -> AttentionSpec:
    return AttentionSpec(spec.heads, spec.kv_heads, spec.head_dim, layer.score_scale, layer.score_cap, layer.window)
