"""The Flax Llama, made to take and return exactly what a dump does."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from hlo.verify.signature import Port, Signature
from model import decoder, rope
from model.dense_cache import DenseAttention, DenseCache
from model.kernels.xla import XlaLinear, is_visible
from model.spec import LayerSpec, Rope

Arrays = Mapping[Port, jax.Array]
_ROTATED = ("wq", "wk", "bq", "bk")


def weight_shape(signature: Signature, port: Port) -> tuple[int, ...] | None:
    """The model's shape for this argument, if it is a weight."""
    weights, role = signature.config.weights, "embedding" if port.role == "head" else port.role
    weight = weights.get(str(role)) or weights.get(f"layers.{_layer_index(signature, port.layer)}.{role}")
    return weight.shape if weight else None


def _layer_index(signature: Signature, layer: int | None) -> int:
    """A faulty module's blocks may be numbered past its layers, which are then all alike."""
    return min(layer or 0, len(signature.config.layers) - 1)


def to_model_order(signature: Signature, port: Port, stored: rope.AnyArray) -> rope.AnyArray:
    shape = weight_shape(signature, port) or ()
    weight = stored.reshape(shape[::-1]).T if signature.stores_inputs_first(port, shape) else stored.reshape(shape)
    return in_model_rows(signature, port, weight)


def in_model_rows(signature: Signature, port: Port, weight: rope.AnyArray) -> rope.AnyArray:
    is_halved = signature.halves and port.role in _ROTATED
    return rope.halves_to_pairs(weight, signature.config.head_dim) if is_halved else weight


def to_module_order(signature: Signature, port: Port, weight: np.ndarray) -> np.ndarray:
    if signature.halves and port.role in _ROTATED:
        weight = rope.pairs_to_halves(weight, signature.config.head_dim)
    stored = weight.T if signature.stores_inputs_first(port, weight.shape) else weight
    return stored.reshape(port.type.shape).astype(port.type.dtype, order="C")


class FlaxModel:
    """Runs the model's blocks, in float32, on whichever of a module's arguments it is given."""

    def __init__(self, signature: Signature, arrays: Arrays) -> None:
        self._signature, self._config, self._arrays = signature, signature.config, arrays
        self._weights: dict[int | None, dict[str, jax.Array]] = {}
        for port, array in arrays.items():
            if weight_shape(signature, port):
                weight = to_model_order(signature, port, array).astype(jnp.float32)
                self._weights.setdefault(port.layer, {})[str(port.role)] = weight
        self.caches: dict[int | None, DenseCache] = {}

    def run(self, kind: str, layer: int | None, x: jax.Array) -> jax.Array:
        """One block, on the residual stream `x`, which the embedding ignores."""
        signature, weights = self._signature, self._weights[layer]
        if kind == "embedding":
            return decoder.Embedding(self._config, weights)(
                self._required("tokens").reshape(signature.batch, signature.length)
            )
        if kind == "attention":
            return self._attention(layer, x)
        if kind == "feed-forward":
            return decoder.feed_forward(self._config, self._layer(layer), weights)(x, XlaLinear())
        return decoder.Head(self._config, weights)(self._rows_with_logits(x), XlaLinear())

    def forward(self) -> list[jax.Array]:
        x = self.run("embedding", None, jnp.zeros(()))
        for layer in range(len(self._config.layers)):
            x = self.run("feed-forward", layer, self.run("attention", layer, x))
        logits = self.run("head", None, x)
        results = self._signature.results
        arrays = [logits if port.role == "logits" else self.cache_result(port) for port in results]
        return [x.reshape(port.type.shape).astype(port.type.dtype) for x, port in zip(arrays, results, strict=True)]

    def cache_result(self, port: Port) -> jax.Array:
        cached = getattr(self.caches[port.layer], str(port.role))
        if self._signature.halves and port.role == "keys":
            cached = rope.pairs_to_halves(cached, self._config.head_dim, axis=3)
        return (cached.swapaxes(1, 2) if self._signature.heads_first else cached).reshape(port.type.shape)

    def _layer(self, layer: int | None) -> LayerSpec:
        return self._config.layers[_layer_index(self._signature, layer)]

    def _find(self, role: str, layer: int | None = None) -> jax.Array | None:
        arrays = [array for port, array in self._arrays.items() if (port.role, port.layer) == (role, layer)]
        return min(arrays, key=lambda array: array.size, default=None)

    def _required(self, role: str) -> jax.Array:
        return next(array for port, array in self._arrays.items() if port.role == role)

    def _positions(self) -> jax.Array:
        """[length], or [batch, length] if each sequence has its own."""
        signature = self._signature
        if (positions := self._find("positions")) is not None:
            rows = positions.reshape(-1, signature.length).astype(jnp.int32)
        else:
            start = self._find("start")
            first = (
                jnp.full((1, 1), signature.start, jnp.int32)
                if start is None
                else start.reshape(-1, 1).astype(jnp.int32)
            )
            rows = first + jnp.arange(signature.length, dtype=jnp.int32)
        return rows if signature.has_positions_per_row else rows[0] if len(rows) > 1 else rows.reshape(-1)

    def _attention(self, layer: int | None, x: jax.Array) -> jax.Array:
        spec = self._layer(layer)
        block = decoder.Attention(self._config, spec, self._weights[layer])

        def run(x: jax.Array, cache: DenseCache, positions: jax.Array) -> tuple[jax.Array, DenseCache]:
            rotations = self._rotations(spec.rope, positions) if spec.rope else None
            attention = DenseAttention(spec, positions, rotations, self._mask(positions, spec.window))
            return block(x, cache, XlaLinear(), attention)

        cache, positions = DenseCache(self._cache("keys", layer), self._cache("values", layer)), self._positions()
        if positions.ndim == 1:
            x, self.caches[layer] = run(x, cache, positions)
        else:
            x, cache = jax.tree.map(lambda batch: jnp.expand_dims(batch, 1), (x, cache))
            alone = jax.vmap(run)(x, cache, positions)
            x, self.caches[layer] = jax.tree.map(lambda batch: batch.squeeze(1), alone)
        return x

    def _cache(self, role: str, layer: int | None) -> jax.Array:
        signature, config = self._signature, self._config
        shape = (signature.batch, signature.slots, config.kv_heads, config.head_dim)
        if (cached := self._find(role, layer)) is None:
            return jnp.zeros(shape, jnp.float32)
        if signature.heads_first:
            cached = cached.reshape(shape[0], shape[2], shape[1], shape[3]).swapaxes(1, 2)
        cached = cached.reshape(shape).astype(jnp.float32)
        return rope.halves_to_pairs(cached, config.head_dim, axis=3) if signature.halves and role == "keys" else cached

    def _rows(self, table: jax.Array, positions: jax.Array) -> jax.Array:
        return table if self._signature.is_gathered(len(table)) else table[positions]

    def _rotations(self, spec: Rope, positions: jax.Array) -> jax.Array:
        pairs = self._config.head_dim // 2
        if (table := self._find("rope_table")) is not None:
            return self._rows(table.reshape(-1, pairs), positions).astype(jnp.complex64)
        if (both := self._find("rope_cos_sin")) is not None:
            cos, sin = jnp.unstack(self._rows(both.reshape(-1, pairs, 2), positions), axis=-1)
        elif self._find("rope_cos") is not None:
            cos, sin = (self._real_table(self._required(role), positions) for role in ("rope_cos", "rope_sin"))
        else:
            given = self._find("rope_frequencies")
            own = rope.frequencies(spec, self._signature.slots)
            frequencies = own if given is None else given.reshape(-1).astype(jnp.float32)
            angles = positions.astype(jnp.float32)[:, None] * frequencies
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            if spec.scale != 1:
                cos, sin = cos * spec.scale, sin * spec.scale
        return jax.lax.complex(cos.astype(jnp.float32), sin.astype(jnp.float32))

    def _real_table(self, table: jax.Array, positions: jax.Array) -> jax.Array:
        """A table as wide as a head holds each angle twice."""
        rows, pairs = self._rows(table.reshape(-1, table.shape[-1]), positions), self._config.head_dim // 2
        return rows[:, :pairs] if self._signature.halves or rows.shape[1] == pairs else rows[:, ::2]

    def _mask(self, positions: jax.Array, window: int | None) -> jax.Array:
        slots = self._signature.slots
        if (table := self._find("mask")) is None:
            rows = is_visible(jnp.arange(slots, dtype=jnp.int32), positions[:, None], window)
        else:
            rows = self._rows(table.reshape(-1, *table.shape[-2:])[0, :, :slots], positions)
        return rows.astype(jnp.float32) if rows.dtype != bool else jnp.where(rows, np.float32(0), np.float32(-np.inf))

    def _rows_with_logits(self, x: jax.Array) -> jax.Array:
        choice = self._signature.logits
        if choice in ("all", "last"):
            return x if choice == "all" else x[:, -1]
        index = self._required("logit_position").reshape(-1).astype(jnp.int32)
        if choice == "position":
            index -= self._positions()[..., 0]
        elif choice == "count":
            index -= 1
        return jnp.take_along_axis(x, jnp.broadcast_to(index, len(x))[:, None, None], axis=1, mode="clip")


def lower(signature: Signature) -> str:
    """The whole model as StableHLO text, a drop-in replacement for a module with this signature."""

    def llama(*arrays: jax.Array) -> list[jax.Array]:
        return FlaxModel(signature, dict(zip(signature.arguments, arrays, strict=True))).forward()

    return lower_function(llama, [port.type for port in signature.arguments])


def lower_function(function: Callable[..., object], types: Sequence[tuple]) -> str:
    with jax.enable_x64(True):  # Or 64-bit arguments would be narrowed.
        traced = jax.jit(function, keep_unused=True).trace(*(jax.ShapeDtypeStruct(*each) for each in types))
        return str(traced.lower(lowering_platforms=("cpu",)).as_text())
