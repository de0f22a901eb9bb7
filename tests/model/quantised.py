"""Random matrices in every format, with the `gguf` package as the reference for their values."""

import gguf
import jax.numpy as jnp
import numpy as np

from hloserve.model.weights.formats import FORMATS, Tensor
from hloserve.model.weights.packed import PackedMatrix, pack_tiles

# Where each GGML block keeps its float16 factors; every other byte may hold anything.
FLOAT16_OFFSETS = {"q8_0": [0], "q4_0": [0], "q5_0": [0], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208]}
FLOAT16_OFFSETS |= {"q4_1": [0, 2], "q5_1": [0, 2]}


def random_tensor(rng, name, rows, columns):
    """A tensor, and its values in float32."""
    format = FORMATS[name]
    if not format.is_quantised:
        data = (rng.standard_normal((rows, columns)) / columns**0.5).astype(format.dtype)
        return Tensor(format, data), data.astype(np.float32)
    block, size = gguf.GGML_QUANT_SIZES[format.ggml_type]
    raw = rng.integers(0, 256, (rows, -(-columns // block), size), dtype=np.uint8)
    typical = 2 ** (1 - format.bits) / columns**0.5 / (32 if format.subscales else 1)
    for offset in FLOAT16_OFFSETS[name]:
        factors = rng.standard_normal((*raw.shape[:2], 1)) * typical
        raw[..., offset : offset + 2] = factors.astype(np.float16).view(np.uint8)
    raw = raw.reshape(rows, -1)
    return Tensor(format, raw), gguf.dequantize(raw, format.ggml_type)[:, :columns]


def packed(tensor, rows, columns):
    return PackedMatrix(jnp.asarray(pack_tiles(tensor)), tensor.format, rows, columns)


def random_matrix(rng, name, rows, columns):
    tensor, values = random_tensor(rng, name, rows, columns)
    return packed(tensor, rows, columns), values


def largest_code(name, isa):
    """The largest integer to which an activation is rounded, for weights in this format."""
    return {4: 120, 5: 112}.get(FORMATS[name].bits, 127) if isa == "avx512_bf16" else 127


def product_error(name, isa):
    """A bound on the relative error of a product's row, most of which comes from rounding the activations."""
    if FORMATS[name].is_quantised:
        return 0.03 if largest_code(name, isa) == 127 else 0.04
    if name == "float16" and isa == "amx":
        return 3e-5  # An activation is the sum of two bfloat16.
    return 0.01 if name == "bfloat16" and (isa == "amx" or isa.endswith("bf16")) else 2e-6


def through_q8_0(x, scale_type=np.float16):
    """What is left of x in blocks of 32 codes with a scale of this type, as float64."""
    blocks = x.astype(np.float32).reshape(-1, 32)
    raw = gguf.quantize(blocks, gguf.GGMLQuantizationType.Q8_0)
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype(scale_type)
    return (raw[:, 2:].view(np.int8) * scales.astype(float)).reshape(x.shape)
