"""The number formats that weights are held in, and GGML's quantised blocks taken apart into fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np

from hloserve.model.weights.rounding import to_q4_0, to_q8_0

BLOCK = 32
EACH_BYTE = 0x01010101  # Times a byte, it is that byte in each place of a uint32.
_ROUNDINGS = {"q8_0": to_q8_0, "q4_0": to_q4_0}
_GGML_FLOATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Format:
    """A float type, or one of GGML's quantised types.

    A quantised weight is scale * subscale * (code - zero_point) - minimum * subminimum.
    """

    name: str
    bits: int
    zero_point: int = 0
    blocks: int = 1  # Of 32 columns, under one float16 scale.
    subscales: int = 0  # In each block.
    has_minimums: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.bits <= 8

    @property
    def columns(self) -> int:
        """The weights that are stored together, as one of GGML's blocks or super-blocks."""
        return self.blocks * BLOCK

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type of a float format."""
        return np.dtype(ml_dtypes.bfloat16 if self.name == "bfloat16" else self.name)

    @property
    def ggml_type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[_GGML_FLOATS.get(self.name, self.name.upper())]

    @property
    def code(self) -> int:
        """The value of `Format` in kernels/native/formats.h."""
        return list(FORMATS).index(self.name)


FORMATS = {
    format.name: format
    for format in (
        Format("float32", 32),
        Format("bfloat16", 16),
        Format("float16", 16),
        Format("q8_0", 8),
        Format("q4_0", 4, zero_point=8),
        Format("q5_0", 5, zero_point=16),
        Format("q4_k", 4, blocks=8, subscales=1, has_minimums=True),
        Format("q5_k", 5, blocks=8, subscales=1, has_minimums=True),
        Format("q6_k", 6, zero_point=32, blocks=8, subscales=2),
        Format("q4_1", 4, has_minimums=True),
        Format("q5_1", 5, has_minimums=True),
    )
}


class Factors(NamedTuple):
    """The scales, or the minimums, of some blocks: one for each block, and in a K-quant one for each of its parts."""

    whole: np.ndarray  # [..., 2], the bytes of a float16
    parts: np.ndarray  # [..., blocks * subscales], the bytes of int8s


class Fields(NamedTuple):
    """GGML blocks with their bit fields separated.

    A quad is four adjacent codes, a byte each, as one uint32. The quads' axis comes first because NumPy is quick only
    along long axes.
    """

    quads: np.ndarray  # [columns / 4, ...]
    factors: list[Factors]  # The scales, then the minimums if the format has them.

    def codes(self) -> np.ndarray:
        """[..., columns], a byte each."""
        return np.ascontiguousarray(np.moveaxis(self.quads, 0, -1)).view(np.uint8)


def split_fields(format: Format, raw: np.ndarray) -> Fields:
    """Takes apart GGML blocks, [..., bytes]. The layouts are those of ggml-common.h."""
    match format.name:
        case "q8_0":
            quads, factors = _words(raw[..., 2:]), [Factors(raw[..., :2], raw[..., :0])]
        case "q4_0" | "q4_1" | "q5_0" | "q5_1":
            quads, factors = _bit_fields(raw[..., -16:], bits=4, run=16), [Factors(raw[..., :2], raw[..., :0])]
            if format.bits == 5:
                quads |= _words(np.unpackbits(raw[..., -20:-16], axis=-1, bitorder="little")) << 4
            if format.has_minimums:  # These add theirs, so its sign bit is flipped.
                factors.append(Factors(raw[..., 2:4] ^ np.array([0, 0x80], np.uint8), raw[..., :0]))
        case "q4_k":
            quads, factors = _bit_fields(raw[..., 16:], bits=4, run=32), _six_bit_factors(raw)
        case "q5_k":
            high = _bit_fields(raw[..., 16:48], bits=1, run=32)
            quads, factors = _bit_fields(raw[..., 48:], bits=4, run=32) | high << 4, _six_bit_factors(raw)
        case _:
            high = _bit_fields(raw[..., 128:192], bits=2, run=32)
            quads = _bit_fields(raw[..., :128], bits=4, run=64) | high << 4
            factors = [Factors(raw[..., 208:], raw[..., 192:208])]
    return Fields(quads, factors)


def _words(raw: np.ndarray) -> np.ndarray:
    """Bytes, [..., 4 * words], as uint32 [words, ...]."""
    return np.moveaxis(raw.view(np.uint32), -1, 0).copy()


def _bit_fields(raw: np.ndarray, bits: int, run: int) -> np.ndarray:
    """The quads of codes of `bits` bits. Each `run` bytes hold several runs of codes, the first in the lowest bits."""
    runs = _words(raw).reshape(raw.shape[-1] // run, 1, -1)
    quads = runs >> np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    quads &= (2**bits - 1) * EACH_BYTE
    return quads.reshape(-1, *raw.shape[:-1])


def _six_bit_factors(raw: np.ndarray) -> list[Factors]:
    """The scales and minimums of q4_k and q5_k. Four of each have a byte; the others borrow those bytes' top bits."""
    scales, minimums, rest = _words(raw[..., 4:16])

    def parts(own: np.ndarray, low: np.ndarray) -> np.ndarray:
        others = low & 0x0F * EACH_BYTE | own >> 2 & 0x30 * EACH_BYTE
        return np.stack([own & 0x3F * EACH_BYTE, others], axis=-1).view(np.uint8)

    return [Factors(raw[..., 0:2], parts(scales, rest)), Factors(raw[..., 2:4], parts(minimums, rest >> 4))]


@dataclass(frozen=True)
class Tensor:
    """A weight on the host, a row at a time as files hold it: floats, or the bytes of GGML blocks."""

    format: Format
    data: np.ndarray

    @classmethod
    def of_floats(cls, data: np.ndarray) -> "Tensor":
        return cls(FORMATS[data.dtype.name], data)

    def floats(self) -> np.ndarray:
        return gguf.dequantize(self.data, self.format.ggml_type) if self.format.is_quantised else self.data

    def trimmed(self, columns: int) -> "Tensor":
        """The tensor without the columns that quantising added. A quantised one keeps them, as blocks are whole."""
        return self if self.format.is_quantised else Tensor(self.format, self.data[..., :columns])

    def convert(self, format: Format) -> "Tensor":
        """The tensor in a float format, q8_0 or q4_0. Quantising pads its rows with zeros to whole blocks."""
        if format == self.format:
            return self
        if not format.is_quantised:
            return Tensor(format, self.floats().astype(format.dtype))
        return self.rounded(format, _ROUNDINGS[format.name])

    def rounded(self, format: Format, rounding: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """The tensor in a quantised format, by one of the functions of rounding.py."""
        floats = np.ascontiguousarray(self.floats(), np.float32)
        if missing := -floats.shape[-1] % BLOCK:
            floats = np.pad(floats, [(0, 0)] * (floats.ndim - 1) + [(0, missing)])
        blocks = rounding(floats.reshape(-1, BLOCK))
        return Tensor(format, blocks.reshape(gguf.quant_shape_to_byte_shape(floats.shape, format.ggml_type)))
