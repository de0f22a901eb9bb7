"""Measures a device's memory bandwidth, and the engine's speed on it with a model of random weights."""

import math
import time
from functools import cache, partial
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints.checkpoint import Checkpoint, StoredTensor
from checkpoints.tokenizer import Tokenizer
from model.devices import device_memory
from model.spec import ModelSpec, plain_decoder
from model.weights.formats import FORMATS, Format
from model.weights.synthetic import random_tensor
from server.doctor.report import Speed
from server.engine.engine import Engine
from server.engine.options import Options
from server.engine.peers import Peers
from server.engine.startup import start_runner

_SUMMED_BYTES = 2**30  # More than any cache holds.
_SUMMED_ROW = 2**14
_ROUNDS = 3
_NEW_TOKENS = 16


def measure_bandwidth(device: jax.Device) -> float:
    """The bytes a second that a sum reads, at best."""
    rows = min(_SUMMED_BYTES, device_memory(device) // 4) // (4 * _SUMMED_ROW)
    data = jnp.ones((rows, _SUMMED_ROW), jnp.float32, device=device)
    add_up = jax.jit(partial(jnp.sum, axis=1))
    # An accelerator takes less time over one sum than the host takes to wait for it.
    sums, seconds = 1 if device.platform == "cpu" else 20, []
    for _ in range(1 + 2 * _ROUNDS):
        start = time.perf_counter()
        jax.block_until_ready([add_up(data) for _ in range(sums)])
        seconds.append(time.perf_counter() - start)
    return sums * data.nbytes / min(seconds)


def measure_speed(device: jax.Device, format: Format, threads: int | None) -> tuple[Speed, str]:
    """One stream's speed through random weights, and the name of the kernels that the engine ended up with."""
    spec, prompt_tokens = _sample_model(device), 64 if device.platform == "cpu" else 512
    checkpoint = _random_checkpoint(spec, format)
    options = Options(max_batch=1, max_context=prompt_tokens + 2 * _NEW_TOKENS, threads=threads, speculate=False)
    runner = start_runner(checkpoint, options, Peers([device]))
    rng, prompt_seconds, decode_seconds = np.random.default_rng(0), [], []
    with Engine.around(runner, checkpoint.name, checkpoint.tokenizer, options) as engine:
        for _ in range(_ROUNDS):
            prompt = rng.integers(spec.vocab_size, size=prompt_tokens).tolist()
            start = time.perf_counter()
            arrivals = [time.perf_counter() for _ in engine.stream(prompt, max_new_tokens=1 + _NEW_TOKENS)]
            prompt_seconds.append(arrivals[0] - start)
            decode_seconds.append((arrivals[-1] - arrivals[0]) / _NEW_TOKENS)
    speed = Speed(
        format=format.name,
        parameters=sum(math.prod(weight.shape) for weight in spec.weights.values()),
        prompt_tokens_per_second=prompt_tokens / median(prompt_seconds),
        decode_tokens_per_second=1 / median(decode_seconds),
        decode_bytes_per_second=runner.plan.weight_bytes.total() / median(decode_seconds),
    )
    return speed, runner.facts.kernels


def _sample_model(device: jax.Device) -> ModelSpec:
    """Layers of Llama-3-8B. The embedding is also the head, so a step reads every weight."""
    return plain_decoder(
        layers=2 if device.platform == "cpu" else 8,
        hidden_size=4096,
        heads=32,
        kv_heads=8,
        head_dim=128,
        ffn_size=14336,
        vocab_size=4096,
        tied_embeddings=True,
    )


def _random_checkpoint(spec: ModelSpec, format: Format) -> Checkpoint:
    draw = cache(partial(random_tensor, np.random.default_rng(0)))  # Weights of one shape are alike, to save time.
    tensors = {}
    for name, weight in spec.weights.items():
        own = FORMATS["float32"] if weight.is_exact else format
        tensors[name] = StoredTensor(name, own, weight.shape, partial(draw, own, weight.shape))
    return Checkpoint("random weights", spec, tensors, Tokenizer())
