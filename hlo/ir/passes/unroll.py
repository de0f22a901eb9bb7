"""Unrolls each loop with a constant trip count, as `scan` writes it, and takes each branch that is known."""

import numpy as np

from hlo.ir.builder import Builder, rewrite
from hlo.ir.graph import Graph, Node, Value, ancestors
from hlo.ir.patterns import Op, Rules
from hlo.ir.slice import Slice, evaluate

MAX_TRIPS = 512
MAX_OPERATIONS = 100_000  # Of one loop, unrolled.
_UNKNOWABLE = frozenset({"while", "custom_call", "rng", "partition_id", "replica_id"})

_rules = Rules()


def unroll(graph: Graph) -> Graph:
    return rewrite(graph, _rules)


@_rules.on(Op("while"))
def _loop(builder: Builder, node: Node) -> list[Value] | None:
    condition, body = node.regions
    trips = _trip_count(node, condition, body)
    if trips is None or trips * len(body.nodes) > MAX_OPERATIONS:
        return None
    carried, captured = node.operands[: len(node.results)], node.operands[len(node.results) :]
    for _ in range(trips):
        carried = builder.splice(body, carried + captured, node.origin.calls)
    return carried


@_rules.on(Op(("case", "if"), "choice"))
def _branch(builder: Builder, node: Node, choice: Value) -> list[Value] | None:
    if _arguments_of([choice]) != set():
        return None
    return builder.splice(chosen_branch(node, evaluate([choice])[0]), node.operands[1:], node.origin.calls)


def chosen_branch(node: Node, choice: np.ndarray) -> Graph:
    """The region of an `if` or a `case` that runs. A case takes its last for an index that is out of range."""
    index = int(not choice) if node.name == "if" else int(choice)
    return node.regions[index if 0 <= index < len(node.regions) else -1]


def _trip_count(node: Node, condition: Graph, body: Graph) -> int | None:
    """How many times a loop runs, or None if that depends on the data.

    It is found by running only the counters: the values that the condition depends on, from one trip to the next.
    """
    following = body.results + body.arguments[len(body.results) :]
    needed, counters = _arguments_of(condition.results), set[int]()
    while needed is not None and not needed <= counters:
        counters |= needed
        needed = _arguments_of([following[index] for index in counters])
    indices = sorted(counters)
    starts = [node.operands[index] for index in indices]
    if needed is None or not starts or _arguments_of(starts) != set() or any(x.type.dtype == object for x in starts):
        return None
    goes_on = Slice([condition.arguments[index] for index in indices], condition.results)
    step = Slice([body.arguments[index] for index in indices], [following[index] for index in indices])
    state = evaluate(starts)
    for trips in range(MAX_TRIPS + 1):
        if not goes_on(state)[0]:
            return trips
        state = step(state)
    return None


def _arguments_of(values: list[Value]) -> set[int] | None:
    """The indices of the arguments that they depend on, or None if they cannot be computed ahead."""
    nodes = ancestors(values)
    if any(node.name in _UNKNOWABLE or node.is_elided for node in nodes):
        return None
    return {each.index for each in (*values, *(x for node in nodes for x in node.operands)) if not each.node}
