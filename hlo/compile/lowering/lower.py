"""Lowering: turns a rewritten graph into the one that XLA compiles.

Each `Kernel` node becomes a custom call. A resident value, which is the same in every call, becomes an argument if it
is worth computing at load. Every other node is copied.
"""

from typing import Any, NamedTuple

from hlo.compile.digest import digest
from hlo.compile.kernel import Kernel
from hlo.compile.lowering.arguments import Arguments, Held, Hold
from hlo.compile.lowering.custom_call import add_custom_call
from hlo.compile.lowering.footprint import Footprints
from hlo.compile.lowering.packing import Packer
from hlo.compile.lowering.residents import Residents
from hlo.compile.lowering.strides import attention_output, head_matrices, plain_matrix, tensors_read
from hlo.ir.builder import Builder
from hlo.ir.editor import Editor, Scope
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.views import view_of
from hloserve.model.kernels import calls
from hloserve.model.kernels.calls import Call, CpuMatrix, Epilogue, Layer, Matrices
from hloserve.model.kernels.cpu import CpuKernels
from hloserve.model.kernels.interface import Norm


class Lowered(NamedTuple):
    graph: Graph
    arguments: list[int | Held]  # Each is one of the original's, by its index, or an array that was computed at load.


def lower(
    graph: Graph, scope: Scope, residents: Residents, hold: Hold, kernels: CpuKernels | None, storage: str | None
) -> Lowered:
    """The graph for XLA. The kernels' matrices are rounded to `storage`."""
    return _Lowering(Editor(graph, scope), residents, hold, kernels, storage).run()


class _Lowering:
    """Writes the lowered graph in the original's order. A resident value is written when it is first read."""

    def __init__(
        self, original: Editor, residents: Residents, hold: Hold, kernels: CpuKernels | None, storage: str | None
    ) -> None:
        self._original, self._residents, self._hold, self._kernels = original, residents, hold, kernels
        self._builder = Builder(original.graph.module)
        self._arguments = Arguments(self._builder)
        self._footprints = Footprints(original.graph, original.resident)
        self._packer = Packer(residents, self._footprints, hold, self._arguments, storage)
        self._read_by_strides = {
            tensor for node in original.graph.nodes for tensor in tensors_read(node) if tensor not in node.operands
        }
        self._lowered: dict[Value, Value] = {}  # What each of the original's values has become.

    def run(self) -> Lowered:
        for node in self._needed_nodes():
            if node.results and node.result in self._lowered:  # The attention before it has written it.
                continue
            kernel = Kernel.of(node)
            if not kernel:
                self._copy(node)
            elif kernel.name == "flash":
                self._write_attention(node, kernel)
            else:
                results = self._write_call(node, self._call_of(kernel))
                self._lowered.update(zip(node.results, results, strict=True))
        graph = self._original.graph
        results = [self._value(result) for result in graph.results]
        return Lowered(self._builder.finish(results, graph.line), self._arguments.names)

    def _needed_nodes(self) -> list[Node]:
        """The nodes that run in each call, without the views that kernels read through."""
        wanted = set(self._original.graph.results)
        needed = []
        for node in self._original.nodes(backwards=True):
            if wanted.intersection(node.results):
                needed.append(node)
                wanted.update(tensors_read(node))
        return needed[::-1]

    def _copy(self, node: Node) -> None:
        operands = [self._value(operand) for operand in node.operands]
        self._builder.origin = node.origin
        self._lowered.update(zip(node.results, self._builder.copy(node, operands), strict=True))

    def _value(self, value: Value) -> Value:
        """The lowered graph's value for one of the original's."""
        if value in self._lowered:
            return self._lowered[value]
        if not value.node:
            self._lowered[value] = self._arguments.get(value.index, value.type)
        elif value.node.name != "constant" and self._is_worth_folding(value):
            key = digest("folded", self._residents.key(value))
            self._hold(key, lambda: {"value": self._residents.array(value)})
            self._lowered[value] = self._arguments.get(Held(key, "value"), value.type)
        else:
            self._copy(value.node)
        return self._lowered[value]

    def _optional(self, value: Value | None) -> Any:
        """The same for an operand that a kernel may lack. The kernels' types are written for arrays."""
        return self._value(value) if value else None

    def _is_worth_folding(self, value: Value) -> bool:
        """Whether to compute a resident value at load. A weight that is only reshaped is passed as it is."""
        view = view_of(value)
        is_only_reshaped = view.is_reshape and view.base is not value
        return not is_only_reshaped and self._footprints.is_worth_folding(value)

    def _call_of(self, kernel: Kernel) -> Call:
        """The call for any kernel but attention."""
        x, weights = self._value(kernel.x), self._optional(kernel.weights)
        before, after = self._prologue(kernel), self._epilogue(kernel)
        if not kernel.matrix:
            if kernel.window:
                return calls.slide(x, kernel.window, weights, after, kernel.shape)
            return calls.map_rows(x, before, after)

        outputs = kernel.shape[-1]
        if kernel.choices:
            return calls.experts(x, self._value(kernel.choices), self._matrix(kernel.matrix, outputs))
        if not kernel.window:
            layer = Layer(self._matrix(kernel.matrix, outputs), after)
            return calls.project(x, before, [layer], gives_normed=bool(before))
        if self._may_enlarge(kernel.matrix) and calls.suits_winograd(kernel.window, kernel.x.shape[-1], kernel.shape):
            return calls.winograd(x, kernel.window, self._packer.winograd_matrix(kernel.matrix), after, kernel.shape)
        return calls.convolve(x, kernel.window, self._matrix(kernel.matrix, outputs), after, kernel.shape)

    def _prologue(self, kernel: Kernel) -> Any:
        """What the kernel first does to each row: a `Norm`, a function by its name, or None."""
        if kernel.function not in ("layer_norm", "rms_norm"):
            return kernel.function
        gain, shift = self._optional(kernel.gain), self._optional(kernel.shift)
        return Norm(gain, kernel.epsilon, centred=kernel.function == "layer_norm", bias=shift)

    def _epilogue(self, kernel: Kernel) -> Epilogue:
        return Epilogue(
            bias=self._optional(kernel.bias),
            addend=self._optional(kernel.addend),
            factor=self._optional(kernel.factor),
            residual=self._optional(kernel.residual),
            activation=kernel.activation,
        )

    def _matrix(self, matrix: Value, outputs: int) -> CpuMatrix:
        """The matrix as a kernel takes it: packed at load if it is resident, and else as it lies."""
        if matrix in self._original.resident:
            return self._packer.matrix(matrix, outputs)
        plain = plain_matrix(matrix)
        return plain._replace(data=self._value(plain.data))

    def _may_enlarge(self, filters: Value) -> bool:
        """Whether they may be transformed at load for Winograd's algorithm, which makes them larger."""
        return filters in self._original.resident and not self._packer.must_stay_small(filters)

    def _write_attention(self, node: Node, kernel: Kernel) -> None:
        """Its kernel also does the transposes that follow, unless another kernel reads through those."""
        assert kernel.keys
        if node.result in self._read_by_strides:
            written, output = node.result, head_matrices(node.result)
        else:
            written, output = attention_output(self._original, node.result)
        operands = [self._head_matrices(each) for each in (kernel.x, kernel.keys, kernel.values, kernel.sinks)]
        changes = [change._replace(tensor=self._head_matrices(change.tensor)) for change in kernel.changes]
        _, queries, value_columns = kernel.shape
        _, keys, key_columns = kernel.keys.shape
        sizes = queries, keys, key_columns, value_columns
        is_safe = kernel.function == "safe_softmax"
        call = calls.flash(operands, changes, output, sizes, kernel.scale, zeroes_empty_rows=is_safe)
        (result,) = self._write_call(node, call)

        # Nothing else reads the values on the way to the written one. They are entered so that `run` skips them.
        value = written
        self._lowered[value] = result
        while value is not node.result and value.node:
            value = value.node.operands[0]
            self._lowered[value] = result

    def _head_matrices(self, value: Value | None) -> Matrices | None:
        if not value:
            return None
        matrices = head_matrices(value)
        return matrices._replace(tensor=self._value(matrices.tensor))

    def _write_call(self, node: Node, call: Call) -> list[Value]:
        assert self._kernels
        self._builder.origin = node.origin
        return add_custom_call(self._builder, self._kernels, call)
