"""An accelerator's linear layers. A kernel multiplies by each `TiledMatrix`, and XLA does all that surrounds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.model.kernels.activations import ActivationLike, activate
from hloserve.model.kernels.interface import Experts, Norm, Projection, Residual
from hloserve.model.kernels.routing import choose_experts, group_by_expert
from hloserve.model.kernels.xla import XlaLinear, add_residual, apply_norm
from hloserve.model.spec import Routing
from hloserve.model.weights.formats import FORMATS, Format
from hloserve.model.weights.packed import Matrix
from hloserve.model.weights.tiled import TILE, TiledMatrix


class RaggedProduct(Protocol):
    def __call__(
        self, x: jax.Array, stacks: Sequence[TiledMatrix], experts: jax.Array | None, *, block: int
    ) -> list[jax.Array]:
        """For each stack of one format: each `block` rows of `x` times the transpose of their own matrix, in float32.

        `experts` names that matrix for each block, or is None if there is only one. A block whose expert is -1 reads
        no weights, and gives zeros. The rows of `x` and of the result are whole tiles wide.
        """


@dataclass(frozen=True, kw_only=True)
class TiledLinear(XlaLinear):
    live: jax.Array
    product: RaggedProduct
    block_sizes: Sequence[int]  # The numbers of tokens that the kernel can take at a time, smallest first.

    def multiply_each(self, x: jax.Array, matrices: Sequence[Matrix]) -> list[jax.Array]:
        if all(self._takes(x, each) for each in matrices):
            return self._multiply_live(x, matrices)
        return [
            self._multiply_live(x, [each])[0] if self._takes(x, each) else self.multiply(x, each) for each in matrices
        ]

    def experts(self, x: jax.Array, choices: jax.Array, projection: Projection) -> jax.Array:
        count, each = len(jax.tree.leaves(projection.matrix)[0]), choices.shape[1]
        # Each choice counts as a token of its own, since a token may choose one expert twice.
        flat, block = (
            jnp.minimum(choices, count - 1).reshape(-1, 1),
            self._block_size(min(len(x), 2 * choices.size // count)),
        )
        groups = group_by_expert(flat, Routing(experts=count, chosen=1), block, self.live * each)
        rows = x.reshape(choices.size, -1)[groups.token_of_row] if x.ndim == 3 else x[groups.token_of_row // each]
        (products,) = self._multiply_blocks(rows, [projection.matrix], groups.expert_of_block, block)
        results = products[groups.row_of_choice] + (0 if projection.bias is None else projection.bias[flat])
        return jnp.where(flat[..., None] < 0, 0, results).reshape(*choices.shape, -1)

    def routed(
        self,
        x: jax.Array,
        norm: Norm | None,
        scores: jax.Array,
        experts: Experts,
        routing: Routing,
        activation: ActivationLike,
        residual: Residual | None,
    ) -> jax.Array:
        chosen, weights = choose_experts(scores, routing)
        # Twice an expert's fair share, so that most need one block and their weights are read once.
        block = self._block_size(min(len(x), 2 * chosen.size // routing.experts))
        groups = group_by_expert(chosen, routing, block, self.live)

        def multiply(rows: jax.Array, *stacks: Matrix) -> list[jax.Array]:
            return self._multiply_blocks(rows, stacks, groups.expert_of_block, block)

        gates, ups = multiply(apply_norm(x, norm)[groups.token_of_row], experts.gate, experts.up)
        (results,) = multiply(activate(gates, activation) * ups, experts.down)
        results = results[groups.row_of_choice]  # [tokens, chosen, hidden]
        return add_residual((results * weights[..., None]).sum(axis=1), residual)

    def _block_size(self, tokens: int) -> int:
        return next((size for size in self.block_sizes if size >= tokens), self.block_sizes[-1])

    def _takes(self, x: jax.Array, matrix: Any) -> bool:
        """Whether the kernel is to multiply by this matrix, and not XLA."""
        return isinstance(matrix, TiledMatrix)

    def _multiply_live(self, x: jax.Array, matrices: Sequence[Matrix], **fused: Any) -> list[jax.Array]:
        block = self._block_size(len(x))
        starts = jnp.arange(0, len(x), block)
        experts = jnp.where(starts < self.live, 0, -1) if len(starts) > 1 else None
        return self._multiply_blocks(
            x, jax.tree.map(lambda array: array[None], list(matrices)), experts, block, **fused
        )

    def _multiply_blocks(
        self, x: jax.Array, stacks: Sequence[Any], experts: jax.Array | None, block: int, **fused: Any
    ) -> list[jax.Array]:
        padded, results = jnp.pad(x, ((0, -len(x) % block), (0, -x.shape[1] % TILE))), []
        for _, run in groupby(stacks, format_of):
            alike = list(run)
            for stack, product in zip(alike, self.product(padded, alike, experts, block=block, **fused), strict=False):
                results.append(product[: len(x), : stack.rows if isinstance(stack, TiledMatrix) else None])
        return results


def format_of(matrix: Any) -> Format:
    return matrix.format if isinstance(matrix, TiledMatrix) else FORMATS[matrix.dtype.name]


def operand_type(matrix: Any) -> np.dtype:
    """The type in which a kernel multiplies by this matrix."""
    return (FORMATS["bfloat16"] if format_of(matrix).is_quantised else format_of(matrix)).dtype
