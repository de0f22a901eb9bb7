"""Runs whole models as a user would, and compares them with plain JAX in float32 on the CPU."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hlo
from hlo.ir.error import relative_error
from hloserve.checkpoints.checkpoint import Checkpoint
from hloserve.model.decoder import Decoder
from hloserve.model.dense_cache import DenseAttention, DenseCache
from hloserve.model.kernels.xla import XlaLinear, is_visible
from hloserve.model.rope import rope_table
from hloserve.model.spec import plain_decoder
from hloserve.model.weights.formats import FORMATS
from server.doctor import random_models
from server.doctor.random_models import VOCABULARY, WIDTH
from server.doctor.report import Comparison, Report
from server.engine.engine import Engine
from server.engine.options import Options
from server.engine.runners.peers import Peers
from server.engine.startup.start import start_runner

_PROMPTS = (3, 40, 700)  # Their lengths. The last takes several steps.
_NEW_TOKENS = 12
_CONTEXT = max(_PROMPTS) + _NEW_TOKENS
# Of a log-probability, and as a share of a module's output. An accelerator's products round to 16 bits or to 19.
_TOLERANCE, _ACCELERATED_TOLERANCE = 1e-3, 0.1


def serve_family(report: Report, device: jax.Device, options: Options) -> None:
    spec = plain_decoder(
        layers=2, hidden_size=WIDTH, heads=4, kv_heads=2, head_dim=64, ffn_size=2 * WIDTH, vocab_size=VOCABULARY
    )
    spec = replace(spec, layers=(replace(spec.layers[0], window=24), spec.layers[1]))
    checkpoint = random_models.random_checkpoint(spec, FORMATS["float32"])
    options = replace(options, max_batch=len(_PROMPTS), max_context=_CONTEXT)
    runner = start_runner(checkpoint, options, Peers([device]))
    with Engine.around(runner, checkpoint.name, checkpoint.tokenizer, options) as engine:
        _record(report, "a family", _generation_error(engine, partial(_flax_logits, checkpoint)), device)


def serve_graph(report: Report, device: jax.Device, options: Options) -> None:
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.int32)
    exported = jax.export.export(jax.jit(random_models.language_model))(tokens)
    sizes: dict[str, Any] = {"max_batch": len(_PROMPTS), "max_context": _CONTEXT}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "graph.jax")).write_bytes(exported.serialize())
        with Engine(path, device=options.device, threads=options.threads, **sizes) as engine:
            if engine.facts.kernels != report.kernels:
                report.problems.append(f"a graph ran on {engine.facts.kernels}")
            _record(report, "a graph", _generation_error(engine, random_models.language_model), device)


def run_module(report: Report, device: jax.Device, options: Options) -> None:
    x = np.random.default_rng(1).standard_normal((2, 50, WIDTH), np.float32)
    (actual,) = hlo.load(jax.export.export(jax.jit(random_models.encoder))(x), device=options.device)(x)
    _record(report, "a tuned module", relative_error(actual, _on_cpu(random_models.encoder, x)), device)


def _record(report: Report, model: str, error: float, device: jax.Device) -> None:
    passed = bool(error <= (_TOLERANCE if device.platform == "cpu" else _ACCELERATED_TOLERANCE))
    report.comparisons.append(Comparison(model, error, passed))
    if not passed:
        report.problems.append(f"{model} differs from plain JAX on the CPU by {error:.2g}")


def _generation_error(engine: Engine, logits_of: Callable[[jax.Array], jax.Array]) -> float:
    """The most by which a greedy token's log-probability is off, or falls short of the best token's."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=length).tolist() for length in _PROMPTS]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(partial(engine.generate, max_new_tokens=_NEW_TOKENS), prompts))
    texts = np.zeros((len(prompts), _CONTEXT), np.int32)
    for text, prompt, reply in zip(texts, prompts, replies, strict=True):
        text[: len(prompt) + _NEW_TOKENS] = prompt + reply.token_ids
    expected, errors = _on_cpu(lambda texts: jax.nn.log_softmax(logits_of(texts)), texts), []
    for rows, prompt, reply in zip(expected, prompts, replies, strict=True):
        for row, token in zip(rows[len(prompt) - 1 :], reply.tokens, strict=False):
            errors += [abs(token.logprob - row[token.id]), row.max() - row[token.id]]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def _on_cpu(function: Callable[[jax.Array], jax.Array], x: np.ndarray) -> np.ndarray:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return np.asarray(jax.jit(function)(x))


def _flax_logits(checkpoint: Checkpoint, texts: jax.Array) -> jax.Array:
    spec, positions = checkpoint.spec, jnp.arange(_CONTEXT)
    model = Decoder(spec, {name: jnp.asarray(tensor.floats()) for name, tensor in checkpoint.read_tensors()})
    empty = jnp.zeros((*texts.shape, spec.kv_heads, spec.head_dim))
    rotations = jnp.asarray(rope_table(spec.ropes[0], _CONTEXT))
    masks = (jnp.log(is_visible(positions, positions[:, None], layer.window)) for layer in spec.layers)
    attends = [
        DenseAttention(layer, positions, rotations, mask) for layer, mask in zip(spec.layers, masks, strict=True)
    ]
    hidden, _ = model(texts, [DenseCache(empty, empty)] * len(attends), XlaLinear(), attends)
    return model.head(hidden, XlaLinear())
