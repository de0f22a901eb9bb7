"""Models with random weights, so that the doctor needs no download."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.spec import ModelSpec
from hloserve.model.weights.formats import FORMATS, Format, Tensor
from hloserve.model.weights.synthetic import random_tensor

VOCABULARY, WIDTH = 512, 256  # Of the models below that are written in JAX.
_HEADS, _LAYERS = 4, 2


def random_checkpoint(spec: ModelSpec, format: Format) -> Checkpoint:
    """A dense decoder without biases."""
    draw = cache(partial(random_tensor, np.random.default_rng(0)))  # Weights of one shape are alike, to save time.
    tensors = {}
    for name, weight in spec.weights.items():
        if len(weight.shape) == 1:
            ones = partial(Tensor.of_floats, np.ones(weight.shape, np.float32))
            tensors[name] = StoredTensor(name, FORMATS["float32"], weight.shape, ones)
        else:
            tensors[name] = StoredTensor(name, format, weight.shape, partial(draw, format, weight.shape))
    return Checkpoint("random weights", spec, tensors, Tokenizer())


def language_model(tokens: jax.Array) -> jax.Array:
    """The logits of a model that is no family: it has layer norms, a bias by distance and a shift of tokens."""
    rng, positions = np.random.default_rng(0), jnp.arange(tokens.shape[1])
    distances = positions[:, None] - positions
    x = jnp.asarray(_matrix(rng, VOCABULARY, WIDTH) * VOCABULARY**0.5)[tokens]
    for _ in range(_LAYERS):
        x = _block(rng, x, jnp.where(distances >= 0, -0.1 * distances, -jnp.inf))
        x += jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1] / 2
    return jax.nn.standardize(x) @ _matrix(rng, WIDTH, VOCABULARY)


def encoder(x: jax.Array) -> jax.Array:
    """A transformer's layers on [batch, length, WIDTH], in which every token sees every other."""
    rng = np.random.default_rng(0)
    for _ in range(_LAYERS):
        x = _block(rng, x, 0)
    return x


def _block(rng: np.random.Generator, x: jax.Array, bias: jax.Array | float) -> jax.Array:
    normed = jax.nn.standardize(x)
    q, k, v = ((normed @ _matrix(rng, WIDTH, WIDTH)).reshape(*x.shape[:2], _HEADS, -1) for _ in range(3))
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 + bias)
    x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ _matrix(rng, WIDTH, WIDTH)
    return x + jax.nn.gelu(jax.nn.standardize(x) @ _matrix(rng, WIDTH, 4 * WIDTH)) @ _matrix(rng, 4 * WIDTH, WIDTH)


def _matrix(rng: np.random.Generator, inputs: int, outputs: int) -> np.ndarray:
    return rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5
