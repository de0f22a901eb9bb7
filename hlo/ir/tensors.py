"""The types of a module's values."""

import math
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from hloserve.model.errors import InputError

ANY = -1  # The size of a dynamic dimension.
_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    "f4E2M1FN": "float4_e2m1fn",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{short}i{bits}": f"{short}int{bits}" for short in ("", "u") for bits in (2, 4, 8, 16, 32, 64)},
    **{
        f"f8{name}": f"float8_{name.lower()}"
        for name in ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU")
    },
}
_ELEMENTS = {dtype: element for element, dtype in _DTYPES.items()}


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, type: ir.Type) -> "TensorType":
        if not isinstance(type, ir.RankedTensorType) or str(type.element_type) not in _DTYPES:
            raise InputError(f"values of type {type} are not supported")
        return cls(tuple(max(size, ANY) for size in type.shape), jnp.dtype(_DTYPES[str(type.element_type)]))

    @classmethod
    def or_opaque(cls, type: ir.Type) -> "TensorType":
        return cls.of(type) if isinstance(type, ir.RankedTensorType) and str(type.element_type) in _DTYPES else OPAQUE

    def to_ir(self, context: ir.Context) -> ir.Type:
        sizes = "".join("?x" if size == ANY else f"{size}x" for size in self.shape)
        return ir.Type.parse(f"tensor<{sizes}{_ELEMENTS[self.dtype.name]}>", context)

    @property
    def is_static(self) -> bool:
        return ANY not in self.shape

    @property
    def size(self) -> int:
        """The number of elements, with a dynamic dimension counted as 1."""
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return _is_kind(self.dtype, jnp.floating)

    @property
    def is_inexact(self) -> bool:
        """Whether it is floating-point, real or complex."""
        return self.is_float or self.dtype.kind == "c"

    @property
    def is_integer(self) -> bool:
        return _is_kind(self.dtype, jnp.integer)

    @property
    def plain_dtype(self) -> np.dtype:
        """A type of NumPy's own that holds every value, for files and protocols that know no others."""
        if self.dtype.isbuiltin != 2:  # Which marks a type that another library added.
            return self.dtype
        return np.dtype(np.float32 if self.is_float else np.uint8 if self.dtype.name[0] == "u" else np.int8)

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape fits, given that a dynamic dimension takes any size."""
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (ANY, size) for own, size in sizes)

    def with_size(self, axis: int, size: int) -> "TensorType":
        return self._replace(shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join('?' if size == ANY else str(size) for size in self.shape)}]"


OPAQUE = TensorType((), np.dtype(object))  # Stands for any type that is not a tensor of numbers.


@cache
def _is_kind(dtype: np.dtype, kind: type) -> bool:
    return bool(jnp.issubdtype(dtype, kind))


def leaf_types(type: ir.Type) -> list[ir.Type]:
    """The tensors in a type. Callers see those of a tuple one by one, and no tokens."""
    if isinstance(type, ir.TupleType):
        return [leaf for index in range(type.num_types) for leaf in leaf_types(type.get_type(index))]
    return [] if str(type) == "!stablehlo.token" else [type]
