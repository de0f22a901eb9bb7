"""The custom calls of the CPU kernels, as data.

`CpuKernels` hands them to jax.ffi, and the module tuner writes them into a graph. So a tensor here is anything with a
shape, and None stands for one that is left out. Activations are float32, and their channels come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hloserve.model.kernels.activations import CURVES, Activation
from hloserve.model.kernels.interface import Norm, Recurrence, Residual
from hloserve.model.kernels.scores import SCORE_CHANGES, PackedSpec, ScoreChange
from hloserve.model.paging import StateSlots, Step
from hloserve.model.spec import Routing
from hloserve.model.weights.adapters import Selection
from hloserve.model.weights.coded import CodedMatrix
from hloserve.model.weights.packed import PackedMatrix

# In the order of RowFunction in native/rows.h and Storage in native/formats.h.
_ROW_FUNCTIONS = (None, "layer_norm", "rms_norm", "softmax", "safe_softmax")
_STORAGES = ("packed", "codes", "by_output", "by_input")

Shape = tuple[int, ...]
RowMap = Norm | Literal["softmax", "safe_softmax"] | None  # A safe softmax gives zeros for a row of -inf, and not NaN.


class PlainMatrix(NamedTuple):
    """A float32 matrix that changes from call to call. The kernels pack it as they go."""

    data: Any  # [rows, columns], or [columns, rows] if it is transposed.
    rows: int
    columns: int
    is_transposed: bool = False


CpuMatrix = PackedMatrix | CodedMatrix | PlainMatrix


class Epilogue(NamedTuple):
    """What follows the sums: activation((x + bias) * scale + addend) * factor + residual. The bias is one row."""

    bias: Any = None
    addend: Any = None
    factor: Any = None
    residual: Any = None
    activation: Activation = Activation()
    scale: float = 1.0


class Layer(NamedTuple):
    """A matrix, and what becomes of its products."""

    matrix: CpuMatrix
    after: Epilogue = Epilogue()
    places: Sequence[tuple[int, int]] = ()  # For each adapter, the start and the rank of its factors for this matrix.


class Window(NamedTuple):
    """The geometry of a convolution or a pooling, with a number for the rows and one for the columns in each field."""

    size: Shape
    strides: Shape
    dilations: Shape
    padding: Shape  # Before the image.


class Matrices(NamedTuple):
    """One matrix for each head, anywhere inside a tensor. Places and strides count elements."""

    tensor: Any
    starts: Sequence[int]
    strides: Shape  # Of a row and of a column.


@dataclass
class Call:
    """A custom call as four lists, which its handler reads in the order of their writing (native/arguments.h)."""

    handler: str
    results: list[Shape]
    operands: list[Any] = field(default_factory=list)
    integers: list[int] = field(default_factory=list)
    floats: list[float] = field(default_factory=list)

    def add_operands(self, *tensors: Any) -> None:
        self.integers += [each is not None for each in tensors]
        self.operands += [each for each in tensors if each is not None]

    def add_list(self, integers: Sequence[int]) -> None:
        self.integers += [len(integers), *integers]

    def add_row_map(self, row_map: RowMap) -> None:
        if isinstance(row_map, Norm):
            self.integers.append(_ROW_FUNCTIONS.index("layer_norm" if row_map.centred else "rms_norm"))
            self.floats.append(row_map.eps)
            self.add_operands(row_map.weight, row_map.bias)
        else:
            self.integers.append(_ROW_FUNCTIONS.index(row_map))

    def add_activation(self, activation: Activation) -> None:
        self.integers.append(list(CURVES).index(activation.name))
        self.floats += [activation.a, activation.b]

    def add_epilogue(self, after: Epilogue) -> None:
        self.add_operands(after.bias, after.addend, after.factor, after.residual)
        self.floats.append(after.scale)
        self.add_activation(after.activation)

    def add_matrix(self, matrix: CpuMatrix) -> None:
        self.integers += [matrix.rows, matrix.columns]
        match matrix:
            case PackedMatrix():
                self.integers += [_STORAGES.index("packed"), matrix.format.code]
                self.add_operands(matrix.tiles)
            case CodedMatrix():
                self.integers += [_STORAGES.index("codes"), matrix.bits, matrix.block]
                self.add_operands(matrix.words, matrix.tables, matrix.scales, matrix.zeros)
            case PlainMatrix():
                self.integers.append(_STORAGES.index("by_input" if matrix.is_transposed else "by_output"))
                self.add_operands(matrix.data)

    def add_input(self, x: Any, norm: Norm | None, live: Any, adapters: Selection | None) -> None:
        self.add_operands(x, live)
        self.add_row_map(norm)
        self.add_operands(*((adapters.chosen, adapters.table) if adapters else (None, None)))

    def add_layer(self, layer: Layer) -> None:
        self.add_matrix(layer.matrix)
        self.add_epilogue(layer.after)
        self.add_list([number for place in layer.places for number in place])


# Where a function takes `live`, that is an int32 with the number of rows that matter. Without it, all do.
def project(
    x: Any,
    norm: Norm | None,
    layers: Sequence[Layer],
    live: Any = None,
    adapters: Selection | None = None,
    *,
    gives_normed: bool = False,
) -> Call:
    """Each layer's result for norm(x), and then norm(x) itself if that is asked for."""
    call = Call("project", [(*x.shape[:-1], each.matrix.rows) for each in layers] + [x.shape] * gives_normed)
    call.add_input(x, norm, live, adapters)
    call.integers += [len(layers), gives_normed]
    for layer in layers:
        call.add_layer(layer)
    return call


def gated(x: Any, norm: Norm | None, gate: Layer, up: Layer, live: Any, adapters: Selection | None) -> Call:
    """The product of two layers' results for norm(x)."""
    call = Call("gated", [(*x.shape[:-1], gate.matrix.rows)])
    call.add_input(x, norm, live, adapters)
    call.add_layer(gate)
    call.add_layer(up)
    return call


def experts(x: Any, choices: Any, stack: CpuMatrix, bias: Any = None, live: Any = None) -> Call:
    """See `Linear.experts`. In the stack's arrays the experts follow each other, each in whole panels."""
    call = Call("experts", [(*choices.shape, stack.rows)])
    call.add_operands(x, choices, live)
    call.add_matrix(stack)
    call.add_operands(bias)
    return call


def routed(
    x: Any,
    norm: Norm | None,
    scores: Any,
    stacks: Sequence[CpuMatrix],
    routing: Routing,
    activation: Activation,
    residual: Residual | None,
    live: Any,
) -> Call:
    """See `Linear.routed`. The stacks are those of the gate, the up and the down projection."""
    call = Call("routed", [x.shape])
    call.add_operands(x, live)
    call.add_row_map(norm)
    call.add_operands(scores)
    call.integers += [routing.chosen, routing.renormalise, stacks[0].rows]
    for stack in stacks:
        call.add_matrix(stack)
    call.add_activation(activation)
    call.add_operands(residual and residual.stream)
    call.floats.append(residual.scale if residual else 1)
    return call


def map_rows(x: Any, row_map: RowMap, after: Epilogue, live: Any = None) -> Call:
    """A norm or a softmax along the last axis, if any, and then the epilogue."""
    call = Call("map_rows", [x.shape])
    call.add_operands(x, live)
    call.integers.append(row_map.width(x.shape[-1]) if isinstance(row_map, Norm) else x.shape[-1])
    call.add_row_map(row_map)
    call.add_epilogue(after)
    return call


def convolve(x: Any, window: Window, matrix: CpuMatrix, after: Epilogue, shape: Shape) -> Call:
    """A convolution, whose matrix has a column for each channel of each pixel of the window."""
    call = _sliding("convolve", x, window, after, shape)
    call.add_matrix(matrix)
    return call


def winograd(x: Any, window: Window, matrix: CpuMatrix, after: Epilogue, shape: Shape) -> Call:
    """A convolution whose float32 matrix has the filters as model/weights/winograd.py transforms them."""
    call = _sliding("winograd", x, window, after, shape)
    call.add_matrix(matrix)
    return call


def suits_winograd(window: Window, channels: int, shape: Shape) -> bool:
    """Whether `winograd` can do a convolution with a result of this shape, and is faster at it.

    Its transforms outweigh the saving for few channels, and its larger weights for a small image.
    """
    _, height, width, outputs = shape
    is_plain = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    return is_plain and min(channels, outputs) >= 32 and min(height, width) >= 10


def slide(x: Any, window: Window, weights: Any, after: Epilogue, shape: Shape) -> Call:
    """A depthwise convolution with weights [rows, columns, channels], or without them a max pooling."""
    call = _sliding("slide", x, window, after, shape)
    call.add_operands(weights)
    return call


def flash(
    operands: Sequence[Matrices | None],
    changes: Sequence[ScoreChange],
    out: Matrices,
    sizes: Shape,
    scale: float,
    *,
    zeroes_empty_rows: bool,
) -> Call:
    """softmax(changes(scale * q k^T)) v. `operands` has q, k, v, and None or each query's sink: one more score.

    `sizes` has the queries, the keys, and the columns of k and of v. The tensor of `out` only gives the result's shape.
    """
    heads = len(out.starts)
    call = Call("flash", [out.tensor.shape], integers=[heads, *sizes, zeroes_empty_rows], floats=[scale])

    def add_places(matrices: Matrices) -> None:
        call.integers += matrices.strides
        call.add_list(matrices.starts)

    def add_matrices(matrices: Matrices | None) -> None:
        call.add_operands(matrices and matrices.tensor)
        add_places(matrices or Matrices(None, [0] * heads, (0, 0)))

    for operand in operands:
        add_matrices(operand)
    call.integers.append(len(changes))
    for change in changes:
        call.integers.append(list(SCORE_CHANGES).index(change.name))
        call.floats.append(change.number)
        add_matrices(change.tensor)
    add_places(out)
    return call


def flash_packed(q: Any, k: Any, v: Any, starts: Any, spec: PackedSpec, changes: Sequence[ScoreChange] = ()) -> Call:
    """See `Kernels.packed_attention`."""
    reach = [2**31 - 1 if each is None else each for each in (spec.before, spec.after)]
    shape = len(q), v.shape[1] // spec.kv_heads * spec.heads
    call = Call("flash_packed", [shape], integers=[spec.heads, spec.kv_heads, *reach], floats=[spec.scale])
    call.add_operands(q, k, v, starts)
    call.integers.append(len(changes))
    for name, table, number in changes:
        call.integers += [list(SCORE_CHANGES).index(name), table is not None and table.ndim == 2]
        call.floats.append(number)
        call.add_operands(table)
    return call


def recur(operands: Recurrence, step: Step, slots: StateSlots, states: Any) -> Call:
    """See `Kernels.recur`. The first result must be in the memory of the first operand."""
    call = Call("recur", [states.shape, operands.value.shape])
    call.add_operands(states, *operands, step.positions, *slots, step.live)
    call.integers.append(operands.value.shape[1])
    return call


def _sliding(handler: str, x: Any, window: Window, after: Epilogue, shape: Shape) -> Call:
    call = Call(handler, [shape])
    call.add_operands(x)
    call.add_list([number for pair in window for number in pair])
    call.add_epilogue(after)
    return call
