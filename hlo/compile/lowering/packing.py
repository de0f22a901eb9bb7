"""Packs a resident matrix in the form that suits the kernels, and passes it to them as arguments of the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlo.compile.digest import digest
from hlo.compile.lowering.arguments import Arguments, Held, Hold, Parts
from hlo.compile.lowering.compressed import pack_losslessly
from hlo.compile.lowering.footprint import Footprints
from hlo.compile.lowering.residents import Residents
from hlo.ir.graph import Value
from hlo.ir.tensors import TensorType
from hloserve.model.weights.coded import CodedMatrix
from hloserve.model.weights.formats import BLOCK, FORMATS, Format
from hloserve.model.weights.packed import PackedMatrix, pack_matrix
from hloserve.model.weights.winograd import PATCH_POINTS, transform_filters

Packed = PackedMatrix | CodedMatrix
_CODED_ARRAYS = ("words", "tables", "scales", "zeros")
_FLOAT32 = FORMATS["float32"]


@dataclass(frozen=True)
class Packer:
    """Gives packed matrices whose arrays are arguments. One is packed only if `hold` does not have it yet."""

    residents: Residents
    footprints: Footprints
    hold: Hold
    arguments: Arguments
    storage: str | None  # The format to round matrices to, if the user asked for one.

    def matrix(self, matrix: Value, outputs: int) -> Packed:
        """For a stack of experts, `outputs` are those of one."""
        shape = outputs, matrix.type.size // matrix.shape[0]
        format = self._format_for(matrix)
        if format is _FLOAT32 and self.footprints.is_compressed(matrix):
            return self._held(matrix, "codes", shape, lambda: pack_losslessly(self.residents, matrix))
        return self._held(matrix, format.name, shape, lambda: pack_matrix(self.residents.array(matrix), format))

    def winograd_matrix(self, filters: Value) -> Packed:
        """A convolution's filters, transformed for Winograd's algorithm."""

        def pack() -> PackedMatrix:
            return pack_matrix(transform_filters(self.residents.array(filters)), _FLOAT32)

        outputs, inputs = filters.shape[0], filters.shape[-1]
        return self._held(filters, "winograd", (outputs, PATCH_POINTS * inputs), pack)

    def must_stay_small(self, matrix: Value) -> bool:
        """Whether the user or the module has chosen fewer bits for it."""
        return bool(self.storage) or self.footprints.is_compressed(matrix)

    def _format_for(self, matrix: Value) -> Format:
        """The format that was asked for, or float32 where rounding would save nothing."""
        asked = FORMATS[self.storage] if self.storage else _FLOAT32
        is_smaller_already = self.footprints.bits(matrix) < asked.bits
        would_be_mostly_padding = asked.is_quantised and matrix.shape[-1] < BLOCK
        return _FLOAT32 if is_smaller_already or would_be_mostly_padding else asked

    def _held(self, matrix: Value, packing: str, shape: tuple[int, int], pack: Callable[[], Packed]) -> Packed:
        """`packing` names what `pack` does, since one matrix may be held in several ways."""
        key = digest("packed", packing, self.residents.key(matrix))
        parts = self.hold(key, lambda: _to_parts(pack()))

        def argument(part: str) -> Value:
            return self.arguments.get(Held(key, part), TensorType(parts[part].shape, parts[part].dtype))

        return _from_parts(parts, shape, argument)


def _to_parts(matrix: Packed) -> Parts:
    """The arrays that a packed matrix is held as. One of them has the numbers that describe the others."""
    if isinstance(matrix, PackedMatrix):
        return {"tiles": matrix.tiles, "format": np.array([matrix.format.code], np.int32)}
    arrays = {name: array for name in _CODED_ARRAYS if (array := getattr(matrix, name)) is not None}
    return arrays | {"coding": np.array([matrix.bits, matrix.block], np.int32)}


def _from_parts(parts: Parts, shape: tuple[int, int], argument: Callable[[str], Any]) -> Packed:
    """The reverse of `_to_parts`, with an argument in the place of each array."""
    if "tiles" in parts:
        code = np.asarray(parts["format"]).item()
        format = next(each for each in FORMATS.values() if each.code == code)
        return PackedMatrix(argument("tiles"), format, *shape)
    bits, block = np.asarray(parts["coding"]).tolist()
    arrays = {name: argument(name) for name in _CODED_ARRAYS if name in parts}
    return CodedMatrix(*shape, bits, block, **arrays)
