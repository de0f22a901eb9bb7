"""How the kernels read and write tensors by their strides, which spares XLA the transposes around them."""

from hlo.compile.kernel import Kernel
from hlo.ir.editor import Editor
from hlo.ir.graph import Node, Value
from hlo.ir.views import Step, View, places, view_of
from hloserve.model.kernels.calls import Matrices, PlainMatrix


def tensors_read(node: Node) -> list[Value]:
    """A node's operands, or for a kernel the tensors behind them where it can follow their strides."""
    if node.name == "flash":
        return [head_matrices(operand).tensor for operand in node.operands]
    operands = list(node.operands)
    if (kernel := Kernel.of(node)) and kernel.matrix:
        operands[operands.index(kernel.matrix)] = plain_matrix(kernel.matrix).data
    return operands


def plain_matrix(matrix: Value) -> PlainMatrix:
    """Where a product reads a matrix that is not packed: in the tensor behind it, if it is that one's transpose."""
    outputs = matrix.shape[0]
    inputs = matrix.type.size // outputs
    view = view_of(matrix)
    transposed = Step(size=outputs, stride=1), Step(size=inputs, stride=outputs)
    if view.is_permutation and view.steps == transposed:
        return PlainMatrix(view.base, outputs, inputs, is_transposed=True)
    return PlainMatrix(matrix, outputs, inputs)


def head_matrices(value: Value) -> Matrices:
    """Where attention reads a value of [heads, rows, columns]: in the tensor behind it, if strides can describe it."""
    matrices = _as_matrices(view_of(value), value.shape) or _as_matrices(View.whole(value), value.shape)
    assert matrices
    return matrices


def attention_output(editor: Editor, result: Value) -> tuple[Value, Matrices]:
    """The last of the reshapes and transposes after an attention that its kernel can write directly, and where."""
    written, matrices = result, head_matrices(result)
    value = result
    while (user := editor.sole_user(value)) and user.name in ("reshape", "transpose"):
        value = user.result
        view = view_of(value)
        if view.base is not result:
            continue
        moved = _as_matrices(view.inverse(value), result.shape)
        if moved and _has_contiguous_rows(moved):
            written, matrices = value, moved
    return written, matrices


def _has_contiguous_rows(matrices: Matrices) -> bool:
    _, column_stride = matrices.strides
    return column_stride <= 1


def _as_matrices(view: View, shape: tuple[int, ...]) -> Matrices | None:
    """None unless the rows and the columns each have one stride. The heads may lie anywhere."""
    axes = view.axes(shape)
    if not axes:
        return None
    head_steps, *inner_axes = axes
    if any(len(steps) > 1 for steps in inner_axes):
        return None
    starts = view.offset + places(head_steps)
    strides = tuple(steps[0].stride if steps else 0 for steps in inner_axes)  # An axis of size 1 has no step.
    return Matrices(view.base, starts.tolist(), strides)
