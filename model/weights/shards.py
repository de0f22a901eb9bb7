"""One device's share of a model and of each weight, under tensor parallelism."""

from dataclasses import replace

import gguf
import numpy as np

from hloserve.model.errors import InputError
from hloserve.model.spec import ModelSpec, WeightSpec
from hloserve.model.weights.formats import FORMATS, Format, Tensor


def shard_spec(spec: ModelSpec, shards: int) -> ModelSpec:
    """The narrower model that one device runs. A feed-forward or a vocabulary that does not divide is padded."""
    if shards == 1:
        return spec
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
    """The format of a shard. A cut through a block means quantising again, and q8_0 then loses next to nothing."""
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
    part = np.split(tensor.data, [index * size, (index + 1) * size], axis)[1]
    if missing := size - part.shape[axis]:
        part = np.pad(part, [(0, missing if each == axis else 0) for each in range(part.ndim)])
    return Tensor(tensor.format, np.ascontiguousarray(part))
