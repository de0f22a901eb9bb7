"""Turns one token's products, norms and lookups of embeddings into calls of the kernels, with what they can fuse."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.calls import Call, Context, as_rows
from hlo.compile.incremental.mixtures import decides_choices, stack_shape
from hlo.compile.incremental.roles import is_vocabulary
from hlo.compile.incremental.weights import Weights
from hlo.compile.kernel import Kernel
from hlo.compile.raising.activations import find_activations
from hlo.ir.dimensions import gathered_axes, index_limits
from hlo.ir.editor import Editor
from hlo.ir.graph import Node, Value
from hlo.ir.patterns import behind
from hlo.ir.views import RESHAPES, scalar_of
from hloserve.model.kernels.activations import Activation
from hloserve.model.kernels.interface import Norm, Projection, Residual
from hloserve.model.weights.packed import take_rows


class _NormWeights(NamedTuple):
    """A norm, with the names of its weights."""

    gain: str | None
    shift: str | None
    epsilon: float
    is_centred: bool

    def fetch(self, context: Context) -> Norm:
        gain, shift = (context.weights[name] if name else None for name in (self.gain, self.shift))
        return Norm(gain, self.epsilon, centred=self.is_centred, bias=shift)


@dataclass(frozen=True)
class _Product:
    """residual + activation(scale * (x @ matrix + bias)), which is `result`."""

    x: Value  # [rows, inputs]
    matrix: str
    result: Value
    bias: str | None = None
    scale: float = 1.0
    activation: Activation | None = None
    residual: Value | None = None

    def projection(self, context: Context) -> Projection:
        return Projection(context.weights[self.matrix], context.weights[self.bias] if self.bias else None)


class Products:
    """`by_token` has the values that depend on the token."""

    def __init__(self, editor: Editor, by_token: Collection[Value], weights: Weights) -> None:
        self._editor, self._by_token, self._weights = editor, by_token, weights
        self._activations = {behind(x.x, RESHAPES): (x, activation) for x, activation in find_activations(editor)}
        self._taken: set[Node] = set()

    def calls(self) -> Iterator[Call]:
        editor = self._editor
        groups: dict[tuple[object, ...], list[_Product]] = defaultdict(list)
        # Backwards, so that of two products that are added, the later one takes the earlier in.
        for node, kernel in Kernel.all(editor, "dense", backwards=True):
            if kernel.matrix in editor.resident:
                product = self._read(node, kernel)
                groups[behind(product.x, RESHAPES), product.x.shape].insert(0, product)
        for products in groups.values():
            yield from self._calls_for(products)
        for node, kernel in Kernel.all(editor, "map_rows"):
            if norm := self._norm(kernel):
                yield _normalise(kernel.x, norm, node.result)
        yield from (self._experts(node, kernel) for node, kernel in Kernel.all(editor, "experts"))

    def embeddings(self) -> Iterator[Call]:
        return filter(None, map(self._embedding, self._editor.nodes(("gather", "dynamic_slice"))))

    def _read(self, node: Node, kernel: Kernel) -> _Product:
        assert kernel.matrix
        matrix = self._weights.matrix(kernel.matrix, is_exact=decides_choices(self._editor.graph, node.result))
        product = _Product(kernel.x, matrix, node.result)
        user, other = self._next(product.result, "add")
        if user and other and other in self._editor.resident and kernel.shape[0] == 1 and scalar_of(other) is None:
            product = replace(product, bias=self._weights.vector(other), result=user.result)
        user, other = self._next(product.result, "multiply")
        if user and other and (scale := scalar_of(other)) and product.result not in self._activations:
            product = replace(product, scale=scale, result=user.result)
        expression, activation = self._activations.get(product.result, (None, None))
        if expression and all(each in expression.nodes for each in self._users(product.result)):
            return replace(product, activation=activation, result=expression.result)
        user, other = self._next(product.result, "add")
        if user and other in self._by_token and user not in self._taken:
            self._taken.add(user)
            return replace(product, residual=other, result=user.result)
        return product

    def _calls_for(self, products: list[_Product]) -> Iterator[Call]:
        """For the products of one input. Each applies the norm before it, which is quicker than a call of its own."""
        rows, width = products[0].x.shape
        x = behind(products[0].x, RESHAPES)
        before = Kernel.of(x.node)
        norm = self._norm(before) if before and before.x.shape == (rows, width) else None
        source = before.x if before and norm else x

        def given(context: Context, array: jax.Array) -> tuple[jax.Array, Norm | None]:
            return as_rows(array, width), norm.fetch(context) if norm else None

        def accumulate(product: _Product, stream: Value) -> Call:
            def run(context: Context, array: jax.Array, added: jax.Array) -> list[jax.Array]:
                residual = Residual(as_rows(added, stream.type.size // rows), product.scale)
                return [context.linear(rows).accumulate(as_rows(array, width), product.projection(context), residual)]

            return Call([x, stream], [product.result], run)

        def gated(gate: _Product, up: _Product, result: Value) -> Call:
            def run(context: Context, array: jax.Array) -> list[jax.Array]:
                projections = gate.projection(context), up.projection(context)
                return [context.linear(rows).gated(*given(context, array), *projections, gate.activation)]

            return Call([source], [result], run)

        def project(alike: list[_Product]) -> Call:
            def run(context: Context, array: jax.Array) -> list[jax.Array]:
                projections, first = [each.projection(context) for each in alike], alike[0]
                return context.linear(rows).project(
                    *given(context, array), projections, first.scale, activation=first.activation
                )

            return Call([source], [each.result for each in alike], run)

        by_user: dict[Node | None, list[_Product]] = defaultdict(list)
        for product in products:
            is_plain = product.scale == 1 and not product.residual
            by_user[self._next(product.result, "multiply")[0] if is_plain else None].append(product)
        alike: dict[tuple[object, ...], list[_Product]] = defaultdict(list)
        for user, pair in by_user.items():
            pair.sort(key=lambda each: not each.activation)
            if user and len(pair) == 2 and not pair[1].activation:
                yield gated(pair[0], pair[1], user.result)
                continue
            for product in pair:
                if product.residual:
                    yield accumulate(product, product.residual)
                else:
                    alike[product.scale, product.activation].append(product)
        yield from map(project, alike.values())

    def _norm(self, kernel: Kernel) -> _NormWeights | None:
        vectors = [each for each in (kernel.gain, kernel.shift) if each]
        if kernel.function not in ("layer_norm", "rms_norm") or not self._editor.resident.issuperset(vectors):
            return None
        gain, shift = (self._weights.vector(each) if each else None for each in (kernel.gain, kernel.shift))
        return _NormWeights(gain, shift, kernel.epsilon, kernel.function == "layer_norm")

    def _experts(self, node: Node, kernel: Kernel) -> Call:
        assert kernel.matrix
        assert kernel.choices
        name, (rows, width) = self._weights.matrix(kernel.matrix, stack_shape(kernel)), kernel.x.shape

        def run(context: Context, x: jax.Array, choices: jax.Array) -> list[jax.Array]:
            x, choices = jax.lax.reshape(x, (context.tokens, rows, width)), as_rows(choices, rows)
            return [context.linear().experts(x, choices, Projection(context.weights[name]))]

        return Call([kernel.x, kernel.choices], node.results, run)

    def _embedding(self, node: Node) -> Call | None:
        """For a lookup of whole rows in a table with one for each token id. It is quantised as a matrix is."""
        table, indices = node.operands[:2]
        if table not in self._editor.resident or len(table.shape) != 2 or not table.type.is_float:
            return None
        (rows, width), vocabulary = table.shape, self._editor.graph.results[0].shape[-1]
        takes_rows = gathered_axes(node) == {len(node.result.shape) - 1: 1} and index_limits(node, 1) == [rows]
        if not (takes_rows and indices in self._by_token and (rows > vocabulary or is_vocabulary(rows, vocabulary))):
            return None
        if node.result.type.size != indices.type.size * width:
            return None
        name = self._weights.table(table)

        def run(context: Context, ids: jax.Array) -> list[jax.Array]:
            with jax.enable_x64(True):
                ids = jnp.clip(ids, 0, rows - 1).astype(np.int32)
            return [take_rows(context.weights[name], ids.reshape(-1)).astype(node.result.type.dtype)]

        return Call([indices], node.results, run)

    def _users(self, value: Value) -> list[Node | None]:
        """The operations that read a value, past any reshapes. None stands for the graph's caller."""
        users = self._editor.users(value)
        if users is None:
            return [None]
        return [each for user in users for each in (self._users(user.result) if user.name == "reshape" else [user])]

    def _next(self, value: Value, name: str) -> tuple[Node | None, Value | None]:
        """The value's one user and its other operand, if that is an operation of this name."""
        users = self._users(value)
        if len(users) != 1 or not (user := users[0]) or user.name != name:
            return None, None
        others = [each for each in user.operands if behind(each, RESHAPES) is not behind(value, RESHAPES)]
        return (user, others[0]) if others else (None, None)


def _normalise(x: Value, norm: _NormWeights, result: Value) -> Call:
    rows, width = x.shape
    return Call(
        [x],
        [result],
        lambda context, array: [context.linear(rows).normalise(as_rows(array, width), norm.fetch(context))],
    )
