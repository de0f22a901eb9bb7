"""Tensor parallelism. Each device runs a narrower model with its share of the heads, the feed-forward and the
vocabulary, on any kernels, and the devices add up what each block writes to the residual stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from model.decoder import Decoder
from model.errors import InputError
from model.kernels.interface import Experts, Linear, Norm, Projection, Residual
from model.kernels.xla import add_residual
from model.spec import Activation, ModelSpec, Routing, WeightSpec
from model.weights.formats import FORMATS, Format, Tensor

AXIS = "shards"


def shard_spec(spec: ModelSpec, shards: int) -> ModelSpec:
    """What one device runs. A feed-forward or a vocabulary that does not divide is padded with zeros."""
    if spec.kv_heads % shards:
        valid = ", ".join(str(count) for count in range(1, spec.kv_heads + 1) if not spec.kv_heads % count)
        raise InputError(
            f"tensor_parallel is {shards}, which does not divide the model's {spec.heads} heads and "
            f"{spec.kv_heads} KV heads; it can be {valid}"
        )
    return replace(
        spec,
        heads=spec.heads // shards,
        kv_heads=spec.kv_heads // shards,
        vocab_size=-(-spec.vocab_size // shards),
        layers=tuple(replace(layer, ffn_size=-(-layer.ffn_size // shards)) for layer in spec.layers),
    )


def shard_format(stored: Format, shard: WeightSpec) -> Format:
    """A cut through a quantised block means quantising again, and q8_0 then loses next to nothing."""
    is_cut = shard.sharded_axis == len(shard.shape) - 1 and shard.shape[-1] % stored.columns
    return FORMATS["q8_0"] if stored.is_quantised and is_cut else stored


def shard_tensor(tensor: Tensor, shard: WeightSpec, index: int) -> Tensor:
    """One device's part of a whole weight."""
    if (axis := shard.sharded_axis) is None:
        return tensor
    size = shard.shape[axis]
    if axis == len(shard.shape) - 1 and tensor.format.is_quantised:
        if size % tensor.format.columns:
            tensor = tensor.convert(FORMATS["float32"])
        else:
            size = size // tensor.format.columns * gguf.GGML_QUANT_SIZES[tensor.format.ggml_type][1]
    part = tensor.data[(slice(None),) * axis + (slice(index * size, (index + 1) * size),)]
    if missing := size - part.shape[axis]:
        part = np.pad(part, [(0, missing * (each == axis)) for each in range(part.ndim)])
    return Tensor(tensor.format, np.ascontiguousarray(part))


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def join(devices: Sequence[jax.Device], *parts: jax.Array) -> jax.Array:
    """One array that gives each device its own part. `parts` are those of this process, and are not copied."""
    if len(devices) == 1:
        return parts[0]
    shape = (len(devices) * len(parts[0]), *parts[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh_of(devices), PartitionSpec(AXIS)), parts)


def embed(model: Decoder, tokens: jax.Array, rows: int) -> jax.Array:
    """Each shard has `rows` of the table."""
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
    ) -> list[jax.Array]:
        return self.own.project(x, norm, projections, scale, cap)

    def gated(
        self, x: jax.Array, norm: Norm | None, gate: Projection, up: Projection, activation: Activation
    ) -> jax.Array:
        return self.own.gated(x, norm, gate, up, activation)

    def accumulate(self, x: jax.Array, projection: Projection, residual: Residual | None) -> jax.Array:
        total = jax.lax.psum(self.own.accumulate(x, projection._replace(bias=None), None), AXIS)
        return add_residual(total if projection.bias is None else total + projection.bias, residual)

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: Activation,
        residual: Residual | None,
    ) -> jax.Array:
        """Each device has a slice of every expert, so all do the same amount of work whichever are chosen."""
        part = self.own.routed(x, norm, scores, experts, routing, activation, None)
        return add_residual(jax.lax.psum(part, AXIS), residual)

    def normalise(self, x: jax.Array, norm: Norm, residual: Residual | None = None) -> jax.Array:
        if not norm.is_sharded:
            return self.own.normalise(x, norm, residual)
        row, weight = (jax.lax.all_gather(part, AXIS, axis=part.ndim - 1, tiled=True) for part in (x, norm.weight))
        whole, width = self.own.normalise(row, Norm(weight, norm.eps)), x.shape[-1]
        return add_residual(jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(AXIS) * width, width, -1), residual)
