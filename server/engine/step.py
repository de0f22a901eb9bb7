"""One step of a decoder as a JAX program, and the array of integers that describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from model import sharding
from model.kernels.interface import Attend
from model.paging import PAGE, Step, StepShape, pages_for, window_span
from model.rope import rope_table
from model.spec import LayerSpec
from model.weights.adapters import SUFFIX, Selection, lay_out
from model.weights.packed import Matrix
from server.engine.plan import Plan
from server.engine.scheduler import Chunk

Part = TypeVar("Part")


class _Fields(NamedTuple, Generic[Part]):
    """The parts of a step's description. Those that a model has no use for are empty."""

    counts: Part  # Of the tokens, and of the rows that need logits.
    tokens: Part
    positions: Part
    sequences: Part
    logit_rows: Part
    page_table: Part
    window_positions: Part  # Counted from the first page that the window still holds.
    window_table: Part
    rope_rows: Part  # In the tables of `rope_tables`.
    adapters: Part  # Each token's.


class Parameters(NamedTuple):
    """The arrays that every step reads and none changes."""

    weights: Mapping[str, Matrix]  # As `with_norm_offset` gives them.
    rope_tables: list[jax.Array]
    adapter_table: jax.Array | None


def rope_tables(plan: Plan) -> list[np.ndarray]:
    """A table for each of the model's RoPEs. With LongRoPE, the rows for long texts follow those for short ones."""
    long_after = plan.limits.long_after
    lengths = [long_after, plan.max_context] if long_after else [plan.max_context]
    return [np.concatenate([rope_table(rope, length) for length in lengths]) for rope in plan.spec.ropes]


def with_norm_offset(weights: Mapping[str, Any], offset: float) -> dict[str, Matrix]:
    """One device's weights with the model's offset added to each norm's, so that no step has to add it."""
    return {
        name: jax.device_put(np.asarray(weight) + np.float32(offset), weight.device)
        if offset and name.endswith("_norm")
        else weight
        for name, weight in weights.items()
    }


class StepProgram:
    """A step of one padded shape. `function` is `run`, jitted for the devices, with the caches donated."""

    def __init__(self, plan: Plan, shape: StepShape, devices: Sequence[jax.Device]) -> None:
        self.shape, self._plan = shape, plan
        self._limits = limits = plan.limits
        self.logit_rows = min(shape.tokens, limits.step_logits)
        window_pages = min(shape.pages, window_span(limits.window, limits.step_tokens)) if limits.window else 0
        self._lengths = _Fields(
            counts=2,
            tokens=shape.tokens,
            positions=shape.tokens,
            sequences=shape.tokens,
            logit_rows=self.logit_rows,
            page_table=shape.sequences * shape.pages,
            window_positions=shape.tokens if limits.window else 0,
            window_table=shape.sequences * window_pages,
            rope_rows=shape.tokens if limits.long_after else 0,
            adapters=shape.tokens if limits.adapters else 0,
        )
        self._slices = [slice(*ends) for ends in pairwise([0, *accumulate(self._lengths)])]
        self.length = sum(self._lengths)
        self.function = jax.jit(self.run, donate_argnums=1)
        if len(devices) > 1:
            mesh, own, shared = sharding.mesh_of(devices), PartitionSpec(sharding.AXIS), PartitionSpec()
            specs = (own, own, shared, shared)
            run = jax.shard_map(self.run, mesh=mesh, in_specs=specs, out_specs=(shared, own), check_vma=False)
            self.function = jax.jit(run, in_shardings=tuple(map(partial(NamedSharding, mesh), specs)), donate_argnums=1)

    def describe(self, chunks: Sequence[Chunk], description: np.ndarray) -> None:
        """Writes the chunks into an array of zeros. It is one array because each transfer has a fixed cost."""
        limits = self._limits
        fields: _Fields[list[int]] = _Fields(*([] for _ in _Fields._fields))
        places = _Fields(*(description[part] for part in self._slices))
        table, window_table = (
            each.reshape(self.shape.sequences, -1) for each in (places.page_table, places.window_table)
        )
        for index, (sequence, start, tokens, logits) in enumerate(chunks):
            end = start + len(tokens)
            fields.tokens.extend(tokens)
            fields.positions.extend(range(start, end))
            fields.sequences.extend([index] * len(tokens))
            fields.logit_rows.extend(range(len(fields.tokens) - logits, len(fields.tokens)))
            _write_pages(table[index], sequence.pages, pages_for(end), limits.pages)
            if limits.window:
                first = sequence.window.dropped * PAGE
                fields.window_positions.extend(range(start - first, end - first))
                _write_pages(window_table[index], sequence.window.pages, pages_for(end - first), limits.window_pages)
            if limits.long_after:
                offset = limits.long_after if sequence.is_long else 0
                fields.rope_rows.extend(range(offset + start, offset + end))
            if limits.adapters:
                fields.adapters.extend([sequence.adapter] * len(tokens))
        fields.counts.extend([len(fields.tokens), len(fields.logit_rows)])
        for place, values in zip(places, fields, strict=True):
            if values:
                place[: len(values)] = values

    def argument_shapes(self, weights: Mapping[str, Matrix]) -> tuple[Any, ...]:
        """Abstract arguments for `function` on one device. The weights may be abstract too."""
        plan = self._plan
        adapter_size = lay_out(plan.adapters, plan.shard)[1]
        adapter_table = jax.ShapeDtypeStruct((adapter_size,), plan.adapter_dtype) if plan.adapters else None
        parameters = jax.eval_shape(Parameters, weights, rope_tables(plan), adapter_table)
        caches = jax.eval_shape(
            lambda: [plan.kernels.empty_cache(plan.shard, pages, plan.cache_dtype) for pages in plan.layer_pages]
        )
        chosen = jax.ShapeDtypeStruct((plan.step_logits,), np.int32) if plan.kernels.is_accelerated else None
        return parameters, caches, chosen, jax.ShapeDtypeStruct((self.length,), np.int32)

    def run(
        self, parameters: Parameters, caches: list[jax.Array], chosen: jax.Array | None, description: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The logits and the updated caches. `chosen` has the ids that the step before chose on the device."""
        from model.decoder import Decoder  # It brings Flax, which a start from cached programs does without.

        plan = self._plan
        low_ranks, _ = lay_out(plan.adapters, plan.shard)
        weights: dict[str, Any] = {name + SUFFIX: low_rank for name, low_rank in low_ranks.items()}
        model = Decoder(replace(plan.shard, norm_offset=0.0), weights | dict(parameters.weights))
        fields = _Fields(*jax.lax.split(description, self._lengths))
        tokens = fields.tokens
        if chosen is not None:
            tokens = jnp.where(tokens < 0, chosen[jnp.maximum(~tokens, 0)], tokens)
        adapter_table = parameters.adapter_table
        adapters = None if adapter_table is None else Selection(adapter_table, fields.adapters)
        linear = plan.kernels.linear(fields.counts[0], adapters)
        if plan.shards == 1:
            x = model.embedding(tokens)
        else:
            x, linear = sharding.embed(model, tokens, plan.shard.vocab_size), sharding.ShardedLinear(linear)
        if adapters and (low_rank := low_ranks.get("embedding")):
            x += low_rank.look_up(tokens, adapters) * plan.spec.embedding_scale
        hidden, caches = model.layers(x, caches, linear, self._attends(fields, parameters.rope_tables))
        adapters = adapters._replace(chosen=adapters.chosen[fields.logit_rows]) if adapters else None
        logits = model.head(hidden[fields.logit_rows], plan.kernels.linear(fields.counts[1], adapters))
        return logits if plan.shards == 1 else sharding.whole_logits(logits, plan.spec.vocab_size), caches

    def _attends(self, fields: _Fields[jax.Array], tables: list[jax.Array]) -> list[Attend[jax.Array]]:
        """Each layer's attention. Layers that are alike share what it works out from the step."""
        plan, live = self._plan, fields.counts[0]
        rows = fields.rope_rows if self._limits.long_after else fields.positions
        rotations = {rope: table[rows] for rope, table in zip(plan.spec.ropes, tables, strict=True)}

        @cache
        def attend(layer: LayerSpec) -> Attend[jax.Array]:
            positions, table = fields.positions, fields.page_table
            if plan.has_window_pages(layer):
                positions, table = fields.window_positions, fields.window_table
            step = Step(live, positions, fields.sequences, table.reshape(self.shape.sequences, -1))
            return plan.kernels.attention(step, layer, rotations[layer.rope] if layer.rope else None)

        return list(map(attend, plan.spec.layers))


def _write_pages(row: np.ndarray, pages: list[int], needed: int, existing: int) -> None:
    # JAX clamps a bad index silently, which would corrupt another request's cache.
    if len(pages) < needed or max(pages) >= existing:
        raise IndexError("a step was scheduled outside its pages")
    row[:needed] = pages[:needed]
