"""Tensor parallelism. Each device runs a narrower model with its share of the heads, the feed-forward and the
vocabulary, on any kernels, and the devices add up what each block writes to the residual stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from hloserve.model.kernels.activations import ActivationLike
from hloserve.model.kernels.interface import Experts, Linear, Norm, Projection, Residual
from hloserve.model.kernels.xla import add_residual
from hloserve.model.spec import Routing

if TYPE_CHECKING:
    from hloserve.model.decoder import Decoder

AXIS = "shards"


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def replicated(devices: Sequence[jax.Device]) -> Sharding:
    """The sharding of an array that each device has whole."""
    if len(devices) == 1:
        return make_single_device_sharding(devices[0])
    return NamedSharding(mesh_of(devices), PartitionSpec())


def join(devices: Sequence[jax.Device], *parts: jax.Array) -> jax.Array:
    """One array that gives each device its own part. `parts` are those of this process, and are not copied."""
    if len(devices) == 1:
        return parts[0]
    shape = (len(devices) * len(parts[0]), *parts[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh_of(devices), PartitionSpec(AXIS)), parts)


def embed(model: "Decoder", tokens: jax.Array, rows: int) -> jax.Array:
    """The tokens' embeddings, from a table of which each device has `rows`."""
    own = tokens - jax.lax.axis_index(AXIS) * rows
    is_own = (own >= 0) & (own < rows)
    return jax.lax.psum(jnp.where(is_own[:, None], model.embedding(own * is_own), 0), AXIS)


def whole_logits(logits: jax.Array, vocabulary: int) -> jax.Array:
    return jax.lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, :vocabulary]


@dataclass(frozen=True)
class ShardedLinear:
    """One device's linear layers, with the collectives that join them to the others'."""

    own: Linear

    def project(
        self,
        x: jax.Array,
        norm: Norm | None,
        projections: Sequence[Projection],
        scale: float = 1.0,
        cap: float | None = None,
        *,
        activation: ActivationLike = None,
    ) -> list[jax.Array]:
        return self.own.project(x, norm, projections, scale, cap, activation=activation)

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: ActivationLike
    ) -> jax.Array:
        return self.own.gated(x, norm, gate, up, activation)

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        total = jax.lax.psum(self.own.accumulate(x, projection._replace(bias=None), None), AXIS)
        return add_residual(total if projection.bias is None else total + projection.bias, residual)

    def experts(self, x: jax.Array, choices: jax.Array, projection: Projection) -> jax.Array:
        return self.own.experts(x, choices, projection)

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        """The experts' sum. Each device has a slice of every expert, so all work equally whichever are chosen."""
        part = self.own.routed(x, norm, scores, experts, routing, activation, None)
        return add_residual(jax.lax.psum(part, AXIS), residual)

    def normalise(self, x: jax.Array, norm: Norm, residual: Residual | None = None) -> jax.Array:
        if not norm.is_sharded:
            return self.own.normalise(x, norm, residual)
        parts = x, norm.weight, norm.bias
        row, weight, bias = jax.tree.map(
            lambda part: jax.lax.all_gather(part, AXIS, axis=part.ndim - 1, tiled=True), parts
        )
        whole, width = self.own.normalise(row, norm._replace(weight=weight, bias=bias)), x.shape[-1]
        return add_residual(jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(AXIS) * width, width, -1), residual)
