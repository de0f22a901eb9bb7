"""A step as a list of calls, each of which computes some of one token's values for all of the step's tokens."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from hlo.ir.graph import Value
from hloserve.model.kernels.interface import Kernels, Linear
from hloserve.model.step import Batch, Caches


@dataclass
class Context:
    """One step as it is traced, for all of its tokens or for those whose results are wanted."""

    kernels: Kernels
    weights: Mapping[str, Any]
    caches: Caches  # A call replaces the entries that it updates.
    batch: Batch
    tokens: int  # With the padding.
    live: jax.Array
    starts: jax.Array | None = None  # Of packed texts, as in `Texts`.
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What several layers need is made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def linear(self, rows: int = 1) -> Linear:
        """The linear layers for inputs with this many rows for each token."""
        return self.shared(rows, lambda: self.kernels.linear(self.live if rows == 1 else self.live * rows))


class Call(NamedTuple):
    """`run` takes the context and the inputs, and gives the outputs in any shape with their elements in order.

    An input has a first axis of tokens, unless it is the same for all.
    """

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Callable[..., Sequence[jax.Array]]
    has_cache: bool = False  # Or a state. It must then see every token.
    takes_rows: bool = True  # If so, even an input that is the same for all has that axis.


def as_rows(x: jax.Array, width: int) -> jax.Array:
    return jax.lax.reshape(x, (x.size // width, width))
