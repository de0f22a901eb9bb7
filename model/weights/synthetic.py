"""Random weights in any format, for checking and timing kernels without a checkpoint."""

import math

import gguf
import numpy as np

from hloserve.model.spec import Shape
from hloserve.model.weights.formats import BLOCK, Format, Tensor

_BLOCKS = 2048  # A tensor is drawn from at most this many, which is much quicker than drawing each weight.


def random_tensor(rng: np.random.Generator, format: Format, shape: Shape) -> Tensor:
    """Weights of about 1 / sqrt(columns), so that a product keeps the size of its input. Rows are whole blocks."""
    *rows, columns = shape
    size = columns**-0.5
    if format.is_quantised:
        blocks = _quantised_blocks(rng, format, size)
    else:
        blocks = (size * rng.standard_normal((_BLOCKS, BLOCK))).astype(format.dtype)
    drawn = blocks.take(rng.integers(len(blocks), size=math.prod(shape) // format.columns), axis=0)
    return Tensor(format, drawn.reshape(*rows, -1))


def _quantised_blocks(rng: np.random.Generator, format: Format, size: float) -> np.ndarray:
    """Random bytes, of which those are kept that decode to about `size`. `gguf` cannot quantise to every format."""
    block_bytes = gguf.GGML_QUANT_SIZES[format.ggml_type][1]
    blocks = rng.integers(256, size=(_BLOCKS, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(Tensor(format, blocks).floats()).max(axis=1)
    return blocks[largest < 4 * size]
