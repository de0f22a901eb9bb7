"""A small language for rewrites: a pattern over a node and its operands, and what replaces it.

    rules = Rules()

    @rules.on(Op("negate", Op("negate", "x")))
    def double_negation(builder: Builder, node: Node, x: Value) -> Value:
        return x

A string matches any value and passes it to the replacement under that name. A replacement that gives None declines.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from hlo.ir.builder import Builder
from hlo.ir.graph import Node, Value

Bindings = dict[str, Value]
Replacement = Callable[..., Value | Sequence[Value] | None]


class Op:
    """Matches the result of an operation with one of these names. Operands beyond those given may be anything."""

    def __init__(self, names: str | Iterable[str], *operands: "Pattern", bind: str | None = None) -> None:
        self.names = frozenset([names] if isinstance(names, str) else names)
        self.operands, self.bind = operands, bind


Pattern = Op | str


def match(pattern: Pattern, value: Value, bound: Bindings | None = None) -> Bindings | None:
    """The values that the pattern names, or None if it does not match. A name that stands twice must be one value."""
    bound = bound or {}
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) is value else None
    found = _match_node(pattern, value.node, bound) if value.node else None
    return match(pattern.bind, value, found) if pattern.bind and found is not None else found


def behind(value: Value, names: frozenset[str]) -> Value:
    """The value before a chain of operations with these names."""
    while value.node and value.node.name in names:
        value = value.node.operands[0]
    return value


def _match_node(pattern: Op, node: Node, bound: Bindings) -> Bindings | None:
    if node.name not in pattern.names or len(node.operands) < len(pattern.operands):
        return None
    for operands in node.operand_orders:
        found: Bindings | None = bound
        for inner, operand in zip(pattern.operands, operands, strict=False):
            found = None if found is None else match(inner, operand, found)
        if found is not None:
            return found
    return None


class Rules:
    """A table of patterns and replacements, which `rewrite` takes as its rule. The first that applies is used."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[tuple[Op, Replacement]]] = defaultdict(list)

    def on(self, pattern: Op) -> Callable[[Replacement], Replacement]:
        def register(replacement: Replacement) -> Replacement:
            for name in pattern.names:
                self._by_name[name].append((pattern, replacement))
            return replacement

        return register

    def __call__(self, builder: Builder, node: Node) -> Value | Sequence[Value] | None:
        for pattern, replacement in self._by_name.get(node.name, ()):
            bound = _match_node(pattern, node, {})
            if bound is not None and (results := replacement(builder, node, **bound)) is not None:
                return results
        return None
