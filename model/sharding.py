"""Tensor parallelism. Each device runs a narrower Llama with its share of the heads, the feed-forward and the
vocabulary, on any kernels, and the devices add up what each block writes to the residual stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from model.config import LlamaConfig, Shape, split_name
from model.errors import InputError
from model.formats import FORMATS, Format, Tensor
from model.kernels.interface import Linear, Norm
from model.llama import Llama
from model.packed import Matrix

AXIS = "shards"
_BY_COLUMNS = ("wo", "w_down")  # Norms are on every device, and the rest is split by rows.


def shard_config(config: LlamaConfig, shards: int) -> LlamaConfig:
    """A feed-forward or a vocabulary that does not divide is padded with zeros."""
    if config.kv_heads % shards:
        valid = ", ".join(str(count) for count in range(1, config.kv_heads + 1) if not config.kv_heads % count)
        raise InputError(
            f"tensor_parallel is {shards}, which does not divide the model's {config.heads} heads and "
            f"{config.kv_heads} KV heads; it can be {valid}"
        )
    return replace(
        config,
        heads=config.heads // shards,
        kv_heads=config.kv_heads // shards,
        ffn_size=-(-config.ffn_size // shards),
        vocab_size=-(-config.vocab_size // shards),
    )


def shard_format(name: str, stored: Format, shape: Shape) -> Format:
    """A cut through a quantised block means quantising again, and q8_0 then loses next to nothing."""
    is_cut = split_name(name)[0] in _BY_COLUMNS and shape[1] % stored.columns
    return FORMATS["q8_0"] if stored.is_quantised and is_cut else stored


def shard_tensor(name: str, tensor: Tensor, shape: Shape, index: int) -> Tensor:
    """`shape` is that of one shard."""
    role = split_name(name)[0]
    if role.endswith("norm"):
        return tensor
    axis = int(role in _BY_COLUMNS)
    size = shape[axis]
    if axis and tensor.format.is_quantised:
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


def embed(model: Llama, tokens: jax.Array, rows: int) -> jax.Array:
    """Each shard has `rows` of the table."""
    own = tokens - jax.lax.axis_index(AXIS) * rows
    is_own = (own >= 0) & (own < rows)
    return jax.lax.psum(jnp.where(is_own[:, None], model.embedding(own * is_own), 0), AXIS)


def whole_logits(logits: jax.Array, vocabulary: int) -> jax.Array:
    return jax.lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, :vocabulary]


@dataclass(frozen=True)
class ShardedLinear:
    own: Linear

    def project(self, x: jax.Array, norm: Norm, matrices: Sequence[Matrix]) -> list[jax.Array]:
        return self.own.project(x, norm, matrices)

    def gated(self, x: jax.Array, norm: Norm, gate: Matrix, up: Matrix) -> jax.Array:
        return self.own.gated(x, norm, gate, up)

    def accumulate(self, residual: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
        return residual + jax.lax.psum(self.own.accumulate(jnp.zeros_like(residual), x, matrix), AXIS)
