"""The Flax decoder behind a module's signature, so that it takes and returns exactly what the module does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlo.formats.tracing import lower_with_constants
from hlo.verify.layouts import model_weights
from hlo.verify.signature import CACHE_ROLES, BlockKind, Port, Signature
from hloserve.model import decoder, rope
from hloserve.model.dense_cache import DenseAttention, DenseCache
from hloserve.model.kernels.xla import XlaLinear, is_visible
from hloserve.model.spec import LayerSpec, ModelSpec, Rope, split_name

_PADDING = -1e30  # Finite, because a padded token may see no other.


def neutral_weight(config: ModelSpec, name: str) -> np.ndarray:
    """A norm's weight or a bias that changes nothing. An exporter may leave these out when it inlines weights."""
    return np.full(config.weights[name].shape, 1 - config.norm_offset if name.endswith("norm") else 0, np.float32)


class FlaxModel:
    """Runs the model's blocks, in float32, on whichever of a module's arguments it is given."""

    def __init__(self, signature: Signature, arrays: Mapping[Port, jax.Array], linear: XlaLinear) -> None:
        self._linear = linear
        self._signature, self._arrays, config = signature, arrays, signature.config
        self._weights: dict[int | None, dict[str, Any]] = {}
        vectors = {name: neutral_weight(config, name) for name, each in config.weights.items() if len(each.shape) == 1}
        for name, weight in (vectors | model_weights(signature, arrays)).items():
            role, layer = split_name(name)
            self._weights.setdefault(layer, {})[role] = weight
        self._config = replace(config, norm_eps=self._scalar("epsilon", config.norm_eps))
        self._caches: dict[int | None, DenseCache] = {}

    def run(self, kind: BlockKind, layer: int | None, x: jax.Array) -> jax.Array:
        """Runs one block on the residual stream `x`. The embedding ignores `x`."""
        signature, config, weights = self._signature, self._config, self._weights.get(layer, {})
        if kind == "embedding":
            tokens = self._required("tokens").reshape(signature.batch, signature.length)
            if signature.find("embedding_scale"):
                unscaled = decoder.Embedding(replace(config, embedding_scale=1), weights)
                return unscaled(tokens) * self._scalar("embedding_scale", 1)
            return decoder.Embedding(config, weights)(tokens)
        if kind == "head":
            return decoder.Head(config, weights)(self._rows_with_logits(x), self._linear)
        spec = config.layers[layer or 0]
        if kind == "attention":
            return self._attention(layer, replace(spec, score_scale=self._scalar("scale", spec.score_scale)), x)
        return decoder.feed_forward(config, spec, weights)(x, self._linear)

    def forward(self) -> list[jax.Array]:
        x = self.run("embedding", None, jnp.zeros(()))
        for layer in range(len(self._config.layers)):
            x = self.run("feed-forward", layer, self.run("attention", layer, x))
        logits = self.run("head", None, x)
        return [self.result(port, logits) for port in self._signature.results]

    def result(self, port: Port, logits: jax.Array) -> jax.Array:
        """The value of one of the module's results, once the blocks that make it have run."""
        if port.role in CACHE_ROLES:
            value = self._cache_result(port)
        else:
            value = logits if port.role == "logits" else logits.argmax(axis=-1)
        return value.reshape(port.type.shape).astype(port.type.dtype)

    def _find(self, role: str, **fields: object) -> tuple[Port, jax.Array] | None:
        """The smallest argument that has this role and these fields."""
        found = [
            (port, array)
            for port, array in self._arrays.items()
            if port.role == role and all(getattr(port, key) == value for key, value in fields.items())
        ]
        return min(found, key=lambda each: each[1].size, default=None)

    def _required(self, role: str) -> jax.Array:
        return next(array for port, array in self._arrays.items() if port.role == role)

    def _scalar(self, role: str, default: float) -> Any:
        """A constant of the model: the module's argument with this role if it takes one, or else `default`."""
        if not (found := self._find(role)):
            return default
        value = found[1].reshape(()).astype(jnp.float32)
        return value if found[0].power == 1 else value ** (1 / found[0].power)

    def _positions(self) -> jax.Array:
        """The tokens' positions as [length], or as [batch, length] if each sequence has its own."""
        signature = self._signature
        if found := self._find("positions"):
            rows = found[1].reshape(-1, signature.length).astype(jnp.int32)
        else:
            start = found[1] if (found := self._find("start")) else jnp.array(signature.starts[0])
            rows = start.reshape(-1, 1).astype(jnp.int32) + jnp.arange(signature.length, dtype=jnp.int32)
        if signature.has_positions_per_row:
            return rows
        return rows[0] if len(rows) > 1 else rows.reshape(-1)

    def _attention(self, layer: int | None, spec: LayerSpec, x: jax.Array) -> jax.Array:
        signature, block = self._signature, decoder.Attention(self._config, spec, self._weights[layer])

        def run_rows(
            x: jax.Array, cache: DenseCache, padding: Any, positions: jax.Array
        ) -> tuple[jax.Array, DenseCache]:
            rotations = self._rotations(spec.rope, positions) if spec.rope else None
            mask = self._mask(positions, spec.window)
            attention = DenseAttention(spec, positions, rotations, mask if padding is None else mask + padding)

            def attend(
                q: jax.Array, k: jax.Array, v: jax.Array, cache: DenseCache, sinks: jax.Array | None = None
            ) -> tuple[jax.Array, DenseCache]:
                q, k, keys = (self._reordered(rope.halves_to_pairs, spec, each) for each in (q, k, cache.keys))
                mixed, cache = attention(q, k, v, cache._replace(keys=keys), sinks)
                return mixed, cache._replace(keys=self._reordered(rope.pairs_to_halves, spec, cache.keys))

            return block(x, cache, self._linear, attend)

        cache = DenseCache(*(_resized(self._cache(role, layer), signature.slots) for role in CACHE_ROLES))
        padding, positions = self._padding(), self._positions()
        if positions.ndim == 1:
            x, self._caches[layer] = run_rows(x, cache, padding, positions)
        else:
            x, cache, padding = jax.tree.map(lambda batch: jnp.expand_dims(batch, 1), (x, cache, padding))
            alone = jax.vmap(run_rows)(x, cache, padding, positions)
            x, self._caches[layer] = jax.tree.map(lambda batch: batch.squeeze(1), alone)
        return x

    def _reordered(self, reorder: Callable[..., jax.Array], spec: LayerSpec, heads: jax.Array) -> jax.Array:
        """Converts q or k between the module's RoPE layout and the Flax model's, if the two differ."""
        if self._signature.rope_on_halves and spec.rope:
            return reorder(heads, self._config.head_dim, spec.rope.dims, axis=3)
        return heads

    def _cache(self, role: str, layer: int | None) -> jax.Array:
        """A layer's incoming keys or values, in the Flax model's order of axes. Empty if the module takes no cache."""
        signature, config = self._signature, self._config
        if not (found := self._find(role, layer=layer)):
            return jnp.zeros((signature.batch, 0, config.kv_heads, config.head_dim), jnp.float32)
        shape, axes = signature.cache_shape(found[0]), signature.cache_axes[CACHE_ROLES.index(role)]
        return found[1].reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)).astype(jnp.float32)

    def _cache_result(self, port: Port) -> jax.Array:
        """A layer's updated keys or values, with the slots and the order of axes that the module returns."""
        signature, role = self._signature, str(port.role)
        cache, slots = getattr(self._caches[port.layer], role), signature.cache_shape(port)[1]
        if slots > signature.slots:
            cache = jnp.concatenate([cache, _resized(self._cache(role, port.layer), slots)[:, signature.slots :]], 1)
        elif slots < signature.slots:  # Only the new tokens' rows.
            cache = jnp.take_along_axis(cache, self._positions().reshape(-1, slots, 1, 1), axis=1, mode="clip")
        return cache.transpose(signature.cache_axes[CACHE_ROLES.index(role)])

    def _rows(self, port: Port, table: jax.Array, positions: jax.Array) -> jax.Array:
        """The rows of a mask or a RoPE table for these positions, as [length, width].

        If the argument repeats the table for each sequence or head, the first copy is used.
        """
        rows, width = self._signature.rows(port), np.prod(table.shape[-2 if port.role == "rope_cos_sin" else -1 :])
        table = table.reshape(-1, width)[:rows]
        return table if self._signature.is_gathered(rows) else table[positions]

    def _rotations(self, spec: Rope, positions: jax.Array) -> jax.Array:
        """RoPE's complex factors for these positions, from whichever kind of table the module takes."""

        def find(role: str) -> tuple[Port, jax.Array] | None:
            return self._find(role, rope=spec) or self._find(role, rope=None)

        pairs = spec.dims // 2
        if table := find("rope_table"):
            return self._rows(*table, positions).astype(jnp.complex64)
        if both := find("rope_cos_sin"):
            cos, sin = jnp.unstack(self._rows(*both, positions).reshape(-1, pairs, 2), axis=-1)
        elif (cosines := find("rope_cos")) and (sines := find("rope_sin")):
            rows = [self._rows(*each, positions) for each in (cosines, sines)]
            cos, sin = (self._one_column_per_pair(each, pairs) for each in rows)
        else:
            given, own = find("rope_frequencies"), rope.frequencies(spec, self._signature.slots)
            column = positions.astype(jnp.float32)[:, None]
            angles = column * (given[1].reshape(-1).astype(jnp.float32) if given else own)
            cos, sin = jnp.cos(angles), jnp.sin(angles)
            if self._find("rope_scale") or spec.scale != 1:
                cos, sin = (each * self._scalar("rope_scale", spec.scale) for each in (cos, sin))
        return jax.lax.complex(cos.astype(jnp.float32), sin.astype(jnp.float32))

    def _one_column_per_pair(self, table: jax.Array, pairs: int) -> jax.Array:
        """Drops the repeats from a table of cosines or sines that has each angle twice."""
        if self._signature.rope_on_halves or table.shape[1] == pairs:
            return table[:, :pairs]
        return table[:, ::2]

    def _mask(self, positions: jax.Array, window: int | None) -> jax.Array:
        """The causal mask as numbers to add to the scores."""
        slots = self._signature.slots
        if table := self._find("mask", window=window):
            rows = self._rows(*table, positions)[:, :slots]
        else:
            rows = is_visible(jnp.arange(slots, dtype=jnp.int32), positions[:, None], window)
        return rows.astype(jnp.float32) if rows.dtype != bool else jnp.where(rows, np.float32(0), np.float32(-np.inf))

    def _padding(self) -> jax.Array | None:
        """The padding mask as numbers to add to the scores, [batch, 1, 1, 1, slots]."""
        if not (found := self._find("padding_mask")):
            return None
        is_padding = _resized(found[1].reshape(self._signature.batch, -1) == 0, self._signature.slots)
        return jnp.where(is_padding, np.float32(_PADDING), np.float32(0))[:, None, None, None]

    def _rows_with_logits(self, x: jax.Array) -> jax.Array:
        """The rows of the residual stream for which the module returns logits."""
        choice = self._signature.logits
        if choice in ("all", "last"):
            return x if choice == "all" else x[:, -1]
        index = self._required("logit_position").reshape(-1).astype(jnp.int32)
        if choice == "position":
            index -= self._positions()[..., 0]
        elif choice == "count":
            index -= 1
        return jnp.take_along_axis(x, jnp.broadcast_to(index, len(x))[:, None, None], axis=1, mode="clip")


def _resized(array: jax.Array, slots: int) -> jax.Array:
    """The array with `slots` entries along its second axis: cut, or padded with zeros."""
    if array.shape[1] >= slots:
        return array[:, :slots]
    zeros = jnp.zeros((len(array), slots - array.shape[1], *array.shape[2:]), array.dtype)
    return jnp.concatenate([array, zeros], axis=1) if array.size else zeros


def forward(signature: Signature, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The results that a module with this signature should give for these arguments."""
    return FlaxModel(signature, dict(zip(signature.arguments, arrays, strict=True)), XlaLinear()).forward()


def lower(signature: Signature) -> str:
    """The whole model as StableHLO text, a drop-in replacement for a module with this signature."""

    def model(*arrays: jax.Array) -> list[jax.Array]:
        return forward(signature, arrays)

    return lower_function(model, [port.type for port in signature.arguments])


def lower_function(function: Callable[..., object], types: Sequence[tuple]) -> str:
    with jax.enable_x64(True):  # Or 64-bit arguments would be narrowed.
        arguments = (jax.ShapeDtypeStruct(*each) for each in types)
        return str(lower_with_constants(jax.jit(function, keep_unused=True), *arguments).as_text())
