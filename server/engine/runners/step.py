"""One step of a model as a JAX program, and the array of integers that describes it."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hloserve.model import sharding
from hloserve.model.paging import PAGE, StateSlots, Step, StepShape, pages_for, window_span
from hloserve.model.step import Batch, Caches, Parameters
from hloserve.model.weights.adapters import Selection
from hloserve.model.weights.packed import Matrix
from server.engine.plan import Plan
from server.engine.scheduling.scheduler import Chunk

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
    table_rows: Part
    adapters: Part  # Each token's.
    slots_before: Part  # These two are the `StateSlots`.
    slots_after: Part


class StepProgram:
    """A step of one padded shape."""

    def __init__(self, plan: Plan, shape: StepShape, devices: Sequence[jax.Device]) -> None:
        self.shape, self._plan, self._devices = shape, plan, devices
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
            table_rows=shape.tokens if limits.long_after else 0,
            adapters=shape.tokens if limits.adapters else 0,
            slots_before=shape.tokens if limits.state_slots else 0,
            slots_after=shape.tokens if limits.state_slots else 0,
        )
        self._slices = [slice(*ends) for ends in pairwise([0, *accumulate(self._lengths)])]
        self.length = sum(self._lengths)

    def jitted(self, structure: Any) -> Any:
        """`run` for the devices, with the caches donated. It takes the leaves of parameters of this `structure`.

        Flattening them for each call would take a good part of a fast step.
        """

        def run(leaves: list[jax.Array], *others: Any) -> tuple[jax.Array, Caches]:
            return self.run(jax.tree.unflatten(structure, leaves), *others)

        if len(self._devices) == 1:
            return jax.jit(run, donate_argnums=1)
        mesh, own, shared = sharding.mesh_of(self._devices), PartitionSpec(sharding.AXIS), PartitionSpec()
        specs = (own, own, shared, shared)
        mapped = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=(shared, own), check_vma=False)
        return jax.jit(mapped, in_shardings=tuple(map(partial(NamedSharding, mesh), specs)), donate_argnums=1)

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
                fields.table_rows.extend(range(offset + start, offset + end))
            if limits.adapters:
                fields.adapters.extend([sequence.adapter] * len(tokens))
            if limits.state_slots:
                slots = sequence.states.slots_from(start, end)
                fields.slots_before.extend(slots[:-1])
                fields.slots_after.extend(slots[1:])
        fields.counts.extend([len(fields.tokens), len(fields.logit_rows)])
        for place, values in zip(places, fields, strict=True):
            if values:
                place[: len(values)] = values

    def argument_shapes(self, weights: Mapping[str, Matrix]) -> tuple[Any, ...]:
        """Abstract arguments for `run` on one device. The weights may be abstract too."""
        plan = self._plan
        adapter_table = jax.ShapeDtypeStruct((plan.adapter_layout[1],), plan.adapter_dtype) if plan.adapters else None
        parameters = jax.eval_shape(Parameters, weights, plan.shard.tables(plan.max_context), adapter_table)
        chosen = jax.ShapeDtypeStruct((plan.step_logits,), np.int32) if plan.kernels.is_accelerated else None
        return parameters, jax.eval_shape(plan.empty_caches), chosen, jax.ShapeDtypeStruct((self.length,), np.int32)

    def run(
        self, parameters: Parameters, caches: Caches, chosen: jax.Array | None, description: jax.Array
    ) -> tuple[jax.Array, Caches]:
        """The logits and the updated caches. `chosen` has the ids that the step before chose on the device."""
        plan, fields = self._plan, _Fields(*jax.lax.split(description, self._lengths))
        tokens, live, rows = fields.tokens, fields.counts[0], self.shape.sequences
        if chosen is not None:
            tokens = jnp.where(tokens < 0, chosen[jnp.maximum(~tokens, 0)], tokens)
        whole = Step(live, fields.positions, fields.sequences, fields.page_table.reshape(rows, -1))
        windowed = Step(live, fields.window_positions, fields.sequences, fields.window_table.reshape(rows, -1))
        batch = Batch(
            tokens=tokens,
            whole=whole,
            steps=[windowed if plan.has_window_pages(each) else whole for each in plan.spec.attentions],
            table_rows=fields.table_rows if self._limits.long_after else fields.positions,
            slots=StateSlots(fields.slots_before, fields.slots_after),
            logit_rows=fields.logit_rows,
            logit_count=fields.counts[1],
            adapters=None if parameters.adapter_table is None else Selection(parameters.adapter_table, fields.adapters),
            low_ranks=plan.adapter_layout[0],
        )
        return plan.shard.run(plan.kernels, parameters, caches, batch)


def _write_pages(row: np.ndarray, pages: list[int], needed: int, existing: int) -> None:
    # JAX clamps a bad index silently, which would corrupt another request's cache.
    if len(pages) < needed or max(pages) >= existing:
        raise IndexError("a step was scheduled outside its pages")
    row[:needed] = pages[:needed]
