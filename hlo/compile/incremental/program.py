"""One token's graph as the engine's step: each of its operations on a flat list of tokens."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hlo.compile.incremental.attention import Attentions
from hlo.compile.incremental.calls import Call, Context
from hlo.compile.incremental.mixtures import stack_shape
from hlo.compile.incremental.operations import compute, require_known
from hlo.compile.incremental.products import Products
from hlo.compile.incremental.recurrent import lag_call, scan_call
from hlo.compile.incremental.signature import INPUTS, POSITION, TOKENS
from hlo.compile.incremental.tabulate import Tabulator
from hlo.compile.incremental.weights import Fetch, Weights
from hlo.compile.kernel import Kernel
from hlo.ir.editor import Editor
from hlo.ir.graph import Graph, Node, Value, constant_values
from hlo.ir.views import scalar_of
from hloserve.model.kernels.interface import Kernels
from hloserve.model.step import Batch, Caches, Parameters, StateSpec, StepSpec

_VALUES_AT_ONCE = 8  # About how many of its largest a step holds.
_MASKED_SPARSITY = 4  # A guess, for a mixture in which only the running step tells how many experts a token has.


def values_by_token(graph: Graph) -> set[Value]:
    """The values of one token's graph that depend on the token."""
    without_tokens = constant_values(graph, set(graph.arguments) - {graph.arguments[TOKENS]})
    return {graph.arguments[TOKENS], *(x for node in graph.nodes for x in node.results)} - without_tokens


class Calls:
    """The calls that give the result of one token's graph. `special` has those of its products and its attentions."""

    def __init__(self, editor: Editor, special: Iterable[Call], weights: Weights) -> None:
        graph, self._resident = editor.graph, editor.resident
        (self._result,), self._arguments = graph.results, graph.arguments
        self.states: list[StateSpec] = []
        lags = defaultdict(list)
        for node in editor.nodes(["lag"]):
            lags[node.operands[0]].append(node)
        special = [
            *special,
            *(lag_call(nodes, self.states) for nodes in lags.values()),
            *(scan_call(node, self._resident, self.states) for node in editor.nodes(["scan"])),
        ]
        require_known(inner for node in editor.nodes(["scan"]) for inner in node.regions[0].nodes)
        self._calls = {output: call for call in special for output in call.outputs}
        self._fetches: dict[Value, Fetch] = {}
        self._weights = weights
        self.order = self._schedule([self._result])
        # What no cache and no state depends on is computed only for the tokens whose results are wanted.
        self._for_all = {
            id(x) for x in self._schedule(x for call in self.order if call.has_cache for x in call.outputs)
        }
        sizes = [each.type.size for call in self.order if id(call) in self._for_all for each in call.outputs]
        self.token_floats = _VALUES_AT_ONCE * max(sizes, default=0)

    def compute(self, of_all: Context, inputs: Mapping[int, jax.Array]) -> jax.Array:
        """The result for each of the batch's `logit_rows`. `inputs` has each token's, by the argument's index."""
        batch = of_all.batch
        of_wanted = Context(
            of_all.kernels, of_all.weights, of_all.caches, batch, len(batch.logit_rows), batch.logit_count
        )
        resident = {value: fetch(of_all.weights) for value, fetch in self._fetches.items()}
        every = {self._arguments[index]: array for index, array in inputs.items()}
        wanted: dict[Value, jax.Array] = {}

        def find(value: Value, context: Context, *, with_rows: bool) -> Any:
            if value in self._resident:
                return (
                    jnp.broadcast_to(resident[value], (context.tokens, *value.shape)) if with_rows else resident[value]
                )
            if context is of_wanted and value not in wanted:
                with jax.enable_x64(True):
                    wanted[value] = every[value][batch.logit_rows]
            return (every if context is of_all else wanted)[value]

        # All of the tokens first, so that choosing the wanted ones parts no run of kernels.
        for call in sorted(self.order, key=lambda call: id(call) not in self._for_all):
            context, arrays = (of_all, every) if id(call) in self._for_all else (of_wanted, wanted)
            results = call.run(context, *(find(each, context, with_rows=call.takes_rows) for each in call.inputs))
            for value, array in zip(call.outputs, results, strict=True):
                with jax.enable_x64(True):
                    arrays[value] = jax.lax.reshape(array, (context.tokens, *value.shape))
        result = find(self._result, of_wanted, with_rows=True)
        return jax.lax.reshape(result, (of_wanted.tokens, self._result.type.size)).astype(jnp.float32)

    def _schedule(self, outputs: Iterable[Value]) -> list[Call]:
        """The calls that these values need, each after those that it uses."""
        order, done, pending = [], set(self._arguments[:INPUTS]), list(outputs)[::-1]
        while pending:
            if (value := pending.pop()) in done:
                continue
            if value in self._resident:
                self._fetches[value] = self._fetches.get(value) or self._fetch(value)
                done.add(value)
                continue
            assert value.node
            call = self._calls.get(value) or self._mapped(value.node)
            if missing := [each for each in call.inputs if each not in done]:
                pending += [value, *reversed(missing)]
            else:
                order.append(call)
                done.update(call.outputs)
        return order

    def _fetch(self, value: Value) -> Fetch:
        """What is cheaper to compute than to read stays an operation."""
        node = value.node
        if node and (
            node.name in ("iota", "broadcast_in_dim") or (node.name == "constant" and scalar_of(value) is not None)
        ):
            inner = {each: self._fetch(each) for each in node.operands}
            return lambda weights: compute([value], {each: fetch(weights) for each, fetch in inner.items()})[0]
        return self._weights.any(value)

    def _mapped(self, node: Node) -> Call:
        """One of XLA's own operations, for each token."""
        require_known([node])
        call = Call(
            node.operands, node.results, lambda context, *arrays: _map(node, self._resident, arrays), takes_rows=False
        )
        self._calls |= dict.fromkeys(node.results, call)
        return call


class StepCalls:
    """The step of a language model. `context` is the length that the graph holds for."""

    def __init__(self, editor: Editor, context: int, weights: Weights, tabulator: Tabulator) -> None:
        by_token, vocabulary = values_by_token(editor.graph), editor.graph.results[0].type.size
        attentions = Attentions(editor.graph, editor.resident, by_token, context, tabulator)
        products = Products(editor, by_token, weights)
        special = [*products.calls(), *products.embeddings(), *map(attentions.call, editor.nodes(["attend"]))]
        self._calls = Calls(editor, special, weights)
        self.spec = StepSpec(
            vocabulary=vocabulary,
            max_positions=context,
            weights=weights.specs,
            attentions=tuple(attentions.specs),
            states=tuple(self._calls.states),
            token_floats=self._calls.token_floats,
            sparsity=max((_sparsity(kernel) for _, kernel in Kernel.all(editor, "experts")), default=1),
        )

    def run(self, kernels: Kernels, parameters: Parameters, caches: Caches, batch: Batch) -> tuple[jax.Array, Caches]:
        """See `StepModel`."""
        caches = Caches(list(caches.pages), list(caches.states))
        context = Context(kernels, parameters.weights, caches, batch, len(batch.tokens), batch.whole.live)
        return self._calls.compute(context, {TOKENS: batch.tokens[:, None], POSITION: batch.whole.positions}), caches


def _map(node: Node, resident: Collection[Value], arrays: Sequence[Any]) -> Sequence[jax.Array]:
    if node.name == "reshape":
        return arrays
    given = dict(zip(node.operands, arrays, strict=True))
    own = [each for each in given if each not in resident]

    def for_one(*rows: jax.Array) -> list[jax.Array]:
        return compute(node.results, given | dict(zip(own, rows, strict=True)))

    with jax.enable_x64(True):
        return jax.vmap(for_one)(*(given[each] for each in own))


def _sparsity(kernel: Kernel) -> int:
    experts, chosen = stack_shape(kernel)[0], kernel.shape[0]
    return experts // chosen if chosen < experts else _MASKED_SPARSITY
