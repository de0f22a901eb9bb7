"""A module's entry function as one flat data-flow graph: calls inlined, repeats merged, dead code dropped."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from jaxlib.mlir import ir

from hlo.formats.read import Module
from hlo.ir.operations import SHARDING_HINTS, callee, is_complex_constant, is_placement, line_of, printed
from hlo.ir.tensors import TensorType
from model.errors import InputError, about

MAX_OPERATIONS = 200_000
# These move or copy elements and compute nothing.
LAYOUT = frozenset({"reshape", "transpose", "broadcast_in_dim", "broadcast", "slice", "concatenate", "reverse", "copy"})
_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
_HINTS = frozenset({"result_layout", "xla_shape", *SHARDING_HINTS})


@dataclass(eq=False)
class Value:
    type: TensorType
    ir_type: ir.Type
    node: "Node | None" = None  # None for an argument.
    index: int = 0  # Among the node's results, or the function's arguments.


@dataclass(eq=False)
class Node:
    name: str  # Without its dialect.
    op: ir.Operation
    operands: list[Value]  # Followed by the outer values that its regions use, in the order of `captured`.
    captured: list[ir.Value]
    form: Hashable  # All that defines it but its operands.
    line: int
    order: int
    results: list[Value] = field(default_factory=list)

    def key(self, operands: Iterable[int]) -> Hashable:
        """Equal for two nodes that compute the same thing, given numbers that stand for their operands."""
        return self.form, tuple(sorted(operands) if self.name in _COMMUTATIVE else operands)


@dataclass(frozen=True)
class Graph:
    module: Module
    arguments: list[Value]
    nodes: list[Node]  # Each after those that it uses.
    results: list[Value]
    line: int


def ancestors(values: Iterable[Value], stop: Iterable[Value] = ()) -> list[Node]:
    """The nodes that compute `values` without going back past `stop`, in order."""
    seen, pending, nodes = set(stop), list(values), set()
    while pending:
        value = pending.pop()
        if value not in seen and value.node:
            seen.add(value)
            nodes.add(value.node)
            pending += value.node.operands
    return sorted(nodes, key=lambda node: node.order)


def build_graph(module: Module) -> Graph:
    entry, builder = module.entry(), _Builder(module)
    if not len(entry.regions[0].blocks):
        raise InputError("the entry function is declared but has no body")
    line = line_of(entry.location)
    block = entry.regions[0].blocks[0]
    arguments = [builder.value(each.type, line, None, index) for index, each in enumerate(block.arguments)]
    results = builder.inline(entry, arguments, depth=0)
    return Graph(module, arguments, ancestors(results), results, line)


class _Builder:
    def __init__(self, module: Module) -> None:
        self._functions = module.functions()
        self._nodes: dict[Hashable, Node] = {}
        self._types: dict[ir.Type, TensorType] = {}
        self._visited = 0

    def value(self, ir_type: ir.Type, line: int, node: Node | None, index: int) -> Value:
        if ir_type not in self._types:
            with about(f"line {line}"):
                self._types[ir_type] = TensorType.of(ir_type)
            if not self._types[ir_type].is_static:
                raise InputError(f"line {line}: {ir_type} has a dynamic size; export with fixed sizes")
        return Value(self._types[ir_type], ir_type, node, index)

    def inline(self, function: ir.Operation, arguments: list[Value], depth: int) -> list[Value]:
        if depth > 64 or len(function.regions[0].blocks) != 1:
            raise InputError(f"line {line_of(function.location)}: the function is recursive, branches or has no body")
        block = function.regions[0].blocks[0]
        values = dict(zip(block.arguments, arguments, strict=True))
        *body, terminator = (each.operation for each in block.operations)
        for op in body:
            self._visited += 1
            if self._visited > MAX_OPERATIONS:
                raise InputError(f"the module has more than the limit of {MAX_OPERATIONS:,} operations")
            name, operands = op.name.partition(".")[2], [values[operand] for operand in op.operands]
            if called := callee(op):
                results = self.inline(self._functions[called], operands, depth + 1)
            elif name == "optimization_barrier" or is_placement(op):
                results = operands
            else:
                results = self._node(name, op, operands, values).results
            values.update(zip(op.results, results, strict=True))
        return [values[operand] for operand in terminator.operands]

    def _node(self, name: str, op: ir.Operation, operands: list[Value], values: dict[ir.Value, Value]) -> Node:
        captured: list[ir.Value] = []
        form = _form(op, {}, captured)
        operands = operands + [values[outer] for outer in captured]
        node = Node(name, op, operands, captured, form, line_of(op.location), len(self._nodes))
        key = node.key([id(operand) for operand in operands]) if name != "rng" else id(node)
        if key not in self._nodes:
            node.results = [self.value(each.type, node.line, node, index) for index, each in enumerate(op.results)]
        return self._nodes.setdefault(key, node)


def _form(op: ir.Operation, local: dict[ir.Value, int], captured: list[ir.Value]) -> Hashable:
    """MLIR keeps one copy of each attribute and type, so comparing them is exact and costs nothing."""

    def number(value: ir.Value) -> int:
        if value not in local:
            captured.append(value)
            local[value] = -len(captured)
        return local[value]

    body = []
    for block in (block for region in op.regions for block in region.blocks):
        for argument in block.arguments:
            local[argument] = len(local)
        for inner in block.operations:
            body.append((tuple(map(number, inner.operands)), _form(inner.operation, local, captured)))
            for result in inner.results:
                local[result] = len(local)
    if is_complex_constant(op):
        return printed(op).partition("=")[2]
    attributes = frozenset((name, op.attributes[name]) for name in op.attributes if name not in _HINTS)
    return op.name, attributes, tuple(result.type for result in op.results), tuple(body)
