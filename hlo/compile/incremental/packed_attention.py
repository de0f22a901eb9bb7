"""Turns one token's attention into attention within each of a step's packed texts."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from hlo.compile.incremental.attention import for_each_head, repeated_heads
from hlo.compile.incremental.calls import Call, Context
from hlo.compile.incremental.elements import Elements
from hlo.compile.incremental.obstacle import NotIncrementalError
from hlo.compile.incremental.score_tables import ScoreTables, tabulate_scores
from hlo.compile.incremental.signature import Reading
from hlo.compile.incremental.tabulate import Tabulator
from hlo.ir.graph import Graph, Node, Value
from hloserve.model.kernels.scores import PackedSpec


class PackedAttentions:
    """Makes the call of each attention. Any RoPE stays as the graph has it, since it is little beside the products."""

    def __init__(self, graph: Graph, resident: Collection[Value], reading: Reading, tabulator: Tabulator) -> None:
        self._arguments, self._reading, self._tabulator = graph.arguments, reading, tabulator
        self._elements = Elements(resident, tabulator)
        self._tables: dict[tuple[object, ...], ScoreTables] = {}

    def call(self, node: Node) -> Call:
        q, k, v, *others = node.operands
        tensors, settings = iter(others), dict[str, Any](node.attributes)
        changes = tuple(x._replace(tensor=x.tensor and for_each_head(next(tensors))) for x in settings["changes"])
        if list(tensors):
            raise NotIncrementalError(node, "packed texts have no form of this attention with sinks")
        if (key := (changes, node.number("slots"))) not in self._tables:
            self._tables[key] = tabulate_scores(node, changes, self._arguments, self._reading, self._tabulator)
        tables, before, after = self._tables[key]

        q_ids, k_ids, v_ids = (self._elements.ids(x).reshape(-1, x.shape[2]) for x in (q, k, v))
        repeats = repeated_heads(np.hstack([k_ids, v_ids]))
        parts = [self._elements.selection(each) for each in (q_ids, k_ids[::repeats], v_ids[::repeats])]
        spec = PackedSpec(len(q_ids), len(k_ids) // repeats, settings["scale"], before, after)
        inputs = list(dict.fromkeys(value for each in parts for value in each.values))

        def run(context: Context, *given: jax.Array) -> list[jax.Array]:
            arrays = dict(zip(inputs, given, strict=True))
            q, k, v = (each.take([arrays[value] for value in each.values], context.tokens) for each in parts)
            assert context.starts is not None
            return [context.kernels.packed_attention(q, k, v, context.starts, spec, tables)]

        return Call(inputs, node.results, run, has_cache=True)
