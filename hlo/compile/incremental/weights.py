"""The weights of a derived step: the values of its graph that depend on no input, as the engine loads them."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from hlo.compile.lowering.residents import Residents
from hlo.formats.program import Weight
from hlo.ir.graph import LAYOUT, Value, ancestors
from hlo.ir.views import View, view_of
from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.spec import WeightSpec
from hloserve.model.weights.formats import FORMATS, Tensor

Fetch = Callable[[Mapping[str, jax.Array]], jax.Array | np.ndarray]  # Finds an array among a step's weights.


class Weights:
    """`given` has the weights of the graph's arguments, by their indices."""

    def __init__(self, residents: Residents, given: Mapping[int, Weight]) -> None:
        self.specs: dict[str, WeightSpec] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self._residents, self._given = residents, given
        self._names: dict[object, str] = {}

    def matrix(self, value: Value, shape: tuple[int, ...] | None = None, *, is_exact: bool = False) -> str:
        """The name of a matrix, or of a stack whose matrices are the first rows of equal parts of the value."""
        shape = shape or value.shape
        if (key := (view_of(value), shape, is_exact)) not in self._names:
            format = FORMATS["float32" if is_exact else _stored_type(value).name]

            def read() -> Tensor:
                rows = self._residents.array(value).reshape(*shape[:-2], -1, shape[-1])[..., : shape[-2], :]
                return Tensor(format, np.ascontiguousarray(rows, format.dtype))

            stored = None if is_exact else self._blocks(value, shape)
            self._add(key, WeightSpec(shape, is_exact=is_exact), stored or StoredTensor("", format, shape, read))
        return self._names[key]

    def table(self, value: Value) -> str:
        """The name of a table of embeddings. Exporters often store it twice if it is the head's matrix too."""
        alike = [name for name, spec in self.specs.items() if spec == WeightSpec(value.shape)]
        array = self._residents.array(value) if alike else None
        tied = (name for name in alike if np.array_equal(self.tensors[name].floats(), array))  # type: ignore[arg-type]
        return next(tied, None) or self.matrix(value)

    def vector(self, value: Value) -> str:
        """The name of any other tensor of floats, which is kept flat and in float32."""
        if (key := view_of(value)) not in self._names:
            is_complex = value.type.dtype.kind == "c"
            shape = (value.type.size * (1 + is_complex),)

            def read() -> Tensor:
                array = np.ascontiguousarray(self._residents.array(value), np.complex64 if is_complex else np.float32)
                return Tensor.of_floats(array.reshape(-1).view(np.float32))

            self._add(key, WeightSpec(shape, is_exact=True), StoredTensor("", FORMATS["float32"], shape, read))
        return self._names[key]

    def any(self, value: Value) -> Fetch:
        """A weight for XLA's own operations. Integers and single numbers are compiled in."""
        type = value.type
        if not type.is_inexact or type.size == 1 or type.dtype.name in ("float64", "complex128"):
            array = self._residents.array(value)
            return lambda _: array
        name = self.vector(value)
        if type.is_float:
            return lambda weights: weights[name].reshape(type.shape).astype(type.dtype)
        return lambda weights: weights[name].view(np.complex64).reshape(type.shape)

    def _add(self, key: object, spec: WeightSpec, tensor: StoredTensor) -> None:
        name = self._names[key] = f"weight {len(self._names)}"
        self.specs[name], self.tensors[name] = spec, tensor

    def _blocks(self, value: Value, shape: tuple[int, ...]) -> StoredTensor | None:
        """The matrix as it was quantised, if the module has it so."""
        while value.node and value.node.name == "convert":
            value = value.node.operands[0]
        view = view_of(value)
        blocks = None if view.base.node or view != View.whole(view.base) else self._given[view.base.index].blocks
        return blocks if blocks and blocks.shape == shape else None


def _stored_type(value: Value) -> np.dtype:
    """The 16-bit type that holds a matrix exactly, or else float32."""
    nodes = ancestors([value])
    types = {value.type.dtype, *(each.type.dtype for node in nodes for each in node.operands)} - {np.dtype(np.float32)}
    sources = {each.type.dtype for node in nodes for each in node.operands if not each.node} or {value.type.dtype}
    is_moved = all(node.name in LAYOUT or node.name == "convert" for node in nodes)
    if is_moved and len(types) == 1 and types == sources and next(iter(types)).name in FORMATS:
        return types.pop()
    return np.dtype(np.float32)
