"""One step of a Llama as a JAX program, and the array of integers that describes it."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from model import sharding
from model.paging import Step, StepShape, pages_for
from server.engine.plan import Plan
from server.engine.scheduler import Chunk


class StepProgram:
    """`function` takes the flattened model, the RoPE table, the caches, the last choices and a description."""

    def __init__(self, plan: Plan, shape: StepShape, structure: Any, devices: Sequence[jax.Device]) -> None:
        self.shape, self._plan, self._structure = shape, plan, structure
        self.logit_rows = min(shape.tokens, plan.limits.step_logits)
        # Two counts, tokens, positions, sequences, logit rows, and the page table.
        self._lengths = [2, *[shape.tokens] * 3, self.logit_rows, shape.sequences * shape.pages]
        *self._starts, self.length = accumulate(self._lengths)
        self.function = jax.jit(self._run, donate_argnums=2)
        if len(devices) > 1:
            mesh, own, shared = sharding.mesh_of(devices), PartitionSpec(sharding.AXIS), PartitionSpec()
            specs = (own, own, own, shared, shared)
            run = jax.shard_map(self._run, mesh=mesh, in_specs=specs, out_specs=(shared, own), check_vma=False)
            self.function = jax.jit(run, in_shardings=tuple(map(partial(NamedSharding, mesh), specs)), donate_argnums=2)

    def describe(self, chunks: Sequence[Chunk], description: np.ndarray) -> None:
        """Fills in zeros. It is one array because each transfer has a fixed cost."""
        table = description[self._starts[-1] :].reshape(self.shape.sequences, self.shape.pages)
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        logit_rows: list[int] = []
        for index, (sequence, start, chunk_tokens, logits) in enumerate(chunks):
            pages = sequence.pages[: (needed := pages_for(start + len(chunk_tokens)))]
            # JAX clamps a bad index silently, which would corrupt another request's cache.
            if len(pages) < needed or max(pages) >= self._plan.pages:
                raise IndexError("a step was scheduled outside its pages")
            tokens += chunk_tokens
            positions += range(start, start + len(chunk_tokens))
            sequences += [index] * len(chunk_tokens)
            logit_rows += range(len(tokens) - logits, len(tokens))
            table[index, :needed] = pages
        description[:2] = len(tokens), len(logit_rows)
        for start, part in zip(self._starts, (tokens, positions, sequences, logit_rows), strict=False):
            description[start : start + len(part)] = part

    def _run(
        self,
        weights: list[jax.Array],
        table: jax.Array,
        caches: list[jax.Array],
        chosen: jax.Array | None,
        description: jax.Array,
    ) -> tuple[jax.Array, list[jax.Array]]:
        plan, model = self._plan, jax.tree.unflatten(self._structure, weights)
        counts, tokens, positions, sequences, logit_rows, pages = jax.lax.split(description, self._lengths)
        if chosen is not None:
            tokens = jnp.where(tokens < 0, chosen[jnp.maximum(~tokens, 0)], tokens)
        step = Step(counts[0], positions, sequences, pages.reshape(self.shape.sequences, self.shape.pages))
        linear, attend = plan.kernels.linear(step.live), plan.kernels.attention(step, table)
        if plan.shards == 1:
            hidden, caches = model(tokens, caches, linear, attend)
        else:
            x = sharding.embed(model, tokens, plan.shard.vocab_size)
            hidden, caches = model.layers(x, caches, sharding.ShardedLinear(linear), attend)
        logits = model.head(hidden[logit_rows], plan.kernels.linear(counts[1]))
        return logits if plan.shards == 1 else sharding.whole_logits(logits, plan.config.vocab_size), caches
