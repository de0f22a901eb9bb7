"""Rounds floats to GGML's q8_0 and q4_0 blocks.

The `gguf` package gives the same bytes in twice the time, which is most of a first start with `--quant`.
Each function takes float32 [blocks, 32], and gives the blocks' bytes.
"""

import numpy as np


def to_q8_0(blocks: np.ndarray) -> np.ndarray:
    scales = _largest_magnitudes(blocks) / 127
    halves = (blocks * (2 * _inverses(scales))).astype(np.int16)
    halves += (halves >> 15) + 1  # GGML rounds a tie away from zero.
    halves >>= 1
    return _joined(scales, halves.astype(np.int8))


def to_q8_0_with_small_weights(blocks: np.ndarray) -> np.ndarray:
    """Unlike GGML's rounding, this keeps weights so small that their scale is a subnormal float16."""
    exact = _largest_magnitudes(blocks) / 127
    scales = exact.astype(np.float16)
    # Rounded down, a subnormal scale could leave the block's largest weight far out of reach.
    scales = np.where(scales < exact, np.nextafter(scales, np.float16(np.inf)), scales)
    return _joined(scales, np.rint(blocks * _inverses(scales.astype(np.float32))).astype(np.int8))


def to_q4_0(blocks: np.ndarray) -> np.ndarray:
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1) / -8
    shifted = blocks * _inverses(scales)
    shifted += 8.5
    codes = shifted.astype(np.uint8)
    codes -= codes >> 4  # A weight opposite to the largest has come to 16.
    words = codes.view(np.uint64)  # Columns 0 to 15 go into the low four bits, and the others into the high ones.
    return _joined(scales, np.stack([words[:, 0] | words[:, 2] << 4, words[:, 1] | words[:, 3] << 4], axis=1))


def _largest_magnitudes(blocks: np.ndarray) -> np.ndarray:
    """[blocks, 1]. Magnitudes are in the order of their bits, with NaN last, and NumPy compares integers faster."""
    bits = np.abs(blocks).view(np.int32).reshape(-1)
    return np.maximum.reduceat(bits, np.arange(0, bits.size, blocks.shape[1])).view(np.float32)[:, None]


def _inverses(scales: np.ndarray) -> np.ndarray:
    """Zero where the inverse could overflow. Such a scale is zero in float16."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) >= np.finfo(np.float32).tiny)


def _joined(scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.concatenate([scales.astype(np.float16).view(np.uint8), codes.view(np.uint8)], axis=1)
