"""Turns a rewritten graph into what XLA compiles: kernels as custom calls, and what is resident as arguments."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from jaxlib.mlir import ir

from hlo.compile.digest import digest
from hlo.compile.kernel import FLOAT32, Kernel
from hlo.compile.lowering.compressed import pack_losslessly
from hlo.compile.lowering.footprint import Footprints
from hlo.compile.lowering.residents import Residents
from hlo.ir.builder import Builder
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.tensors import TensorType
from hlo.ir.views import Step, View, places, view_of
from hloserve.model.kernels import calls
from hloserve.model.kernels.calls import Call, CpuMatrix, Epilogue, Layer, Matrices, PlainMatrix
from hloserve.model.kernels.cpu import CpuKernels
from hloserve.model.kernels.interface import Norm
from hloserve.model.weights.coded import CodedMatrix
from hloserve.model.weights.formats import BLOCK, FORMATS
from hloserve.model.weights.packed import PackedMatrix, pack_matrix
from hloserve.model.weights.winograd import PATCH_POINTS, transform_filters

Parts = Mapping[str, Any]  # The arrays that one resident value is held as, by name.
Hold = Callable[[str, Callable[[], Parts]], Parts]  # Gives those with a key, and makes them if they are new.
_CODED_ARRAYS = ("words", "tables", "scales", "zeros")


class Held(NamedTuple):
    """An array that was computed at load."""

    key: str
    part: str


class Lowered(NamedTuple):
    graph: Graph
    arguments: list[int | Held]  # Each is one of the old graph's, or a new one.


def lower(
    graph: Graph, scope: Scope, residents: Residents, hold: Hold, kernels: CpuKernels | None, storage: str | None
) -> Lowered:
    """The graph for XLA. The kernels' matrices are rounded to `storage`."""
    return _Lowering(graph, scope, residents, hold, kernels, storage).run()


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        scope: Scope,
        residents: Residents,
        hold: Hold,
        kernels: CpuKernels | None,
        storage: str | None,
    ) -> None:
        self._editor, self._builder = Editor(graph, scope), Builder(graph.module)
        self._footprints = Footprints(graph, self._editor.resident)
        self._residents, self._hold, self._kernels, self._storage = residents, hold, kernels, storage
        self._read_by_strides = {each for node in graph.nodes for each in _sources(node) if each not in node.operands}
        self._copies: dict[Value, Value] = {}
        self._arguments: dict[int | Held, Value] = {}

    def run(self) -> Lowered:
        graph = self._editor.graph
        for node in self._needed():
            if node.results and node.result in self._copies:
                continue
            if kernel := Kernel.of(node):
                self._write_kernel(node, kernel)
            else:
                self._write(node)
        lowered = self._builder.finish(list(map(self._copy, graph.results)), graph.line)
        return Lowered(lowered, list(self._arguments))

    def _needed(self) -> list[Node]:
        """The nodes that run in each call, without the views that kernels read through."""
        editor = self._editor
        wanted, needed = set(editor.graph.results), []
        for node in editor.nodes(backwards=True):
            if wanted.intersection(node.results):
                needed.append(node)
                wanted.update(_sources(node))
        return needed[::-1]

    def _write(self, node: Node) -> None:
        operands = list(map(self._copy, node.operands))
        self._builder.origin = node.origin
        self._copies.update(zip(node.results, self._builder.copy(node, operands), strict=True))

    def _copy(self, value: Value) -> Value:
        if value not in self._copies:
            if not (node := value.node):
                self._copies[value] = self._argument(value.index, value.type)
            elif node.name != "constant" and self._is_folded(value):
                key = digest("folded", self._residents.key(value))
                self._hold(key, lambda: {"value": self._residents.array(value)})
                self._copies[value] = self._argument(Held(key, "value"), value.type)
            else:
                self._write(node)
        return self._copies[value]

    def _is_folded(self, value: Value) -> bool:
        """Whether a resident value is computed at load. A weight that is only reshaped is passed as it is."""
        view = view_of(value)
        return not (view.is_reshape and view.base is not value) and self._footprints.is_worth_folding(value)

    def _argument(self, name: int | Held, type: TensorType) -> Value:
        if name not in self._arguments:
            self._arguments[name] = self._builder.argument(type)
        return self._arguments[name]

    def _write_kernel(self, node: Node, kernel: Kernel) -> None:
        if kernel.name == "flash":
            self._write_attention(node, kernel)
            return

        def copy(value: Value | None) -> Value | None:
            return value and self._copy(value)

        x, weights = copy(kernel.x), copy(kernel.weights)
        before: Any = kernel.function
        if before in ("layer_norm", "rms_norm"):
            gain, shift = cast(Any, (copy(kernel.gain), copy(kernel.shift)))
            before = Norm(gain, kernel.epsilon, centred=before == "layer_norm", bias=shift)
        after = Epilogue(
            copy(kernel.bias), copy(kernel.addend), copy(kernel.factor), copy(kernel.residual), kernel.activation
        )
        if kernel.matrix and kernel.choices:
            call = calls.experts(x, copy(kernel.choices), self._matrix(kernel.matrix, kernel.shape[-1]))
        elif kernel.matrix and kernel.window and self._takes_winograd(kernel):
            call = calls.winograd(x, kernel.window, self._winograd_matrix(kernel.matrix), after, kernel.shape)
        elif kernel.matrix and kernel.window:
            call = calls.convolve(x, kernel.window, self._matrix(kernel.matrix, kernel.shape[-1]), after, kernel.shape)
        elif kernel.matrix:
            call = calls.project(
                x, before, [Layer(self._matrix(kernel.matrix, kernel.shape[-1]), after)], gives_normed=bool(before)
            )
        elif kernel.window:
            call = calls.slide(x, kernel.window, weights, after, kernel.shape)
        else:
            call = calls.map_rows(x, before, after)
        self._copies.update(zip(node.results, self._custom_call(node, call), strict=True))

    def _write_attention(self, node: Node, kernel: Kernel) -> None:
        assert kernel.keys
        # The kernel writes its result in the order that the following transposes would bring it to.
        value = last = node.result
        out = _matrices(last)
        can_move = node.result not in self._read_by_strides
        while can_move and (user := self._editor.sole_user(value)) and user.name in ("reshape", "transpose"):
            value, view = user.result, view_of(user.result)
            found = _strided(view.inverse(value), kernel.shape) if view.base is node.result else None
            if found and found.strides[1] <= 1:
                last, out = value, found

        def matrices(value: Value | None) -> Matrices | None:
            return (found := _matrices(value))._replace(tensor=self._copy(found.tensor)) if value else None

        operands = list(map(matrices, (kernel.x, kernel.keys, kernel.values, kernel.sinks)))
        changes = [each._replace(tensor=matrices(each.tensor)) for each in kernel.changes]
        sizes = kernel.shape[1], *kernel.keys.shape[1:], kernel.shape[2]
        is_safe = kernel.function == "safe_softmax"
        call = calls.flash(operands, changes, out, sizes, kernel.scale, zeroes_empty_rows=is_safe)
        (self._copies[last],) = self._custom_call(node, call)
        value = last
        while value is not node.result and value.node:  # Nothing else reads the values between.
            value = value.node.operands[0]
            self._copies[value] = self._copies[last]

    def _takes_winograd(self, kernel: Kernel) -> bool:
        """Whether to convolve by Winograd. Its filters are larger, so not where the weights are meant to be small."""
        assert kernel.matrix
        assert kernel.window
        if self._storage or kernel.matrix not in self._editor.resident or self._footprints.is_compressed(kernel.matrix):
            return False
        return calls.suits_winograd(kernel.window, kernel.x.shape[-1], kernel.shape)

    def _winograd_matrix(self, filters: Value) -> CpuMatrix:
        def pack() -> PackedMatrix:
            return pack_matrix(transform_filters(self._residents.array(filters)), FORMATS["float32"])

        return self._held_matrix(filters, "winograd", pack, (filters.shape[0], PATCH_POINTS * filters.shape[-1]))

    def _matrix(self, matrix: Value, outputs: int) -> CpuMatrix:
        """The matrix as a kernel takes it. For a stack of experts, `outputs` are those of one."""
        if matrix not in self._editor.resident:
            found = _plain_matrix(matrix)
            return found._replace(data=self._copy(found.data))
        footprints, residents = self._footprints, self._residents
        format, shape = FORMATS[self._storage or "float32"], (outputs, matrix.type.size // matrix.shape[0])
        # With few channels, blocks of quantised weights would be mostly padding.
        if footprints.bits(matrix) < format.bits or (format.is_quantised and matrix.shape[-1] < BLOCK):
            format = FORMATS["float32"]
        if format.name == "float32" and footprints.is_compressed(matrix):
            return self._held_matrix(matrix, "codes", lambda: pack_losslessly(residents, matrix), shape)
        return self._held_matrix(matrix, format.name, lambda: pack_matrix(residents.array(matrix), format), shape)

    def _held_matrix(
        self, matrix: Value, form: str, pack: Callable[[], PackedMatrix | CodedMatrix], shape: tuple[int, int]
    ) -> CpuMatrix:
        """The arguments that hold a matrix in a packed form. It is packed unless the store or the cache has it."""
        key = digest("packed", form, self._residents.key(matrix))
        parts = self._hold(key, lambda: _parts_of(pack()))

        def argument(name: str) -> Any:
            return self._argument(Held(key, name), TensorType(parts[name].shape, parts[name].dtype))

        if "tiles" in parts:
            return PackedMatrix(argument("tiles"), list(FORMATS.values())[np.asarray(parts["format"]).item()], *shape)
        bits, block = np.asarray(parts["coding"]).tolist()
        return CodedMatrix(*shape, bits, block, **{name: argument(name) for name in _CODED_ARRAYS if name in parts})

    def _custom_call(self, node: Node, call: Call) -> list[Value]:
        builder = self._builder
        builder.origin = node.origin
        assert self._kernels
        with builder.context, ir.Location.unknown():
            settings = {key: _attribute(each) for key, each in self._kernels.attributes_of(call).items()}
            attributes = {
                "call_target_name": ir.StringAttr.get(f"hloserve_{call.handler}"),
                "api_version": _attribute(np.int32(4)),  # The typed FFI.
                "backend_config": ir.DictAttr.get(settings),
                "operand_layouts": ir.ArrayAttr.get([_row_major(each.shape) for each in call.operands]),
                "result_layouts": ir.ArrayAttr.get(list(map(_row_major, call.results))),
            }
        types = [TensorType(shape, FLOAT32) for shape in call.results]
        return builder.add("stablehlo.custom_call", call.operands, types, attributes)


def _parts_of(matrix: PackedMatrix | CodedMatrix) -> Parts:
    """The arrays that a packed matrix is held as. One of them has the numbers that describe the others."""
    if isinstance(matrix, PackedMatrix):
        return {"tiles": matrix.tiles, "format": np.array([matrix.format.code], np.int32)}
    arrays = {name: array for name in _CODED_ARRAYS if (array := getattr(matrix, name)) is not None}
    return arrays | {"coding": np.array([matrix.bits, matrix.block], np.int32)}


def _sources(node: Node) -> list[Value]:
    """What a node reads: its operands, or for a kernel the tensors behind them where it can follow their strides."""
    if node.name == "flash":
        return [_matrices(each).tensor for each in node.operands]
    if (kernel := Kernel.of(node)) and kernel.matrix:
        operands = list(node.operands)
        operands[operands.index(kernel.matrix)] = _plain_matrix(kernel.matrix).data
        return operands
    return node.operands


def _plain_matrix(matrix: Value) -> PlainMatrix:
    view, outputs, inputs = view_of(matrix), matrix.shape[0], matrix.type.size // matrix.shape[0]
    if view.is_permutation and view.steps == (Step(outputs, 1), Step(inputs, outputs)):
        return PlainMatrix(view.base, outputs, inputs, is_transposed=True)
    return PlainMatrix(matrix, outputs, inputs)


def _matrices(value: Value) -> Matrices:
    """Where the kernel reads a value of [heads, rows, columns]: in the tensor behind it, if strides can describe it."""
    found = _strided(view_of(value), value.shape) or _strided(View.whole(value), value.shape)
    assert found
    return found


def _strided(view: View, shape: tuple[int, ...]) -> Matrices | None:
    axes = view.axes(shape)
    if not axes or any(len(steps) > 1 for steps in axes[1:]):
        return None
    return Matrices(
        view.base,
        (view.offset + places(axes[0])).tolist(),
        tuple(steps[0].stride if steps else 0 for steps in axes[1:]),
    )


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, np.int32):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), int(value))
    return (ir.DenseF32ArrayAttr if value.dtype == FLOAT32 else ir.DenseI64ArrayAttr).get(value.tolist())


def _row_major(shape: tuple[int, ...]) -> ir.Attribute:
    return ir.Attribute.parse(f"dense<{list(range(len(shape)))[::-1] or ''}> : tensor<{len(shape)}xindex>")
