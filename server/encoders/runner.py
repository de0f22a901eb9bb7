"""Runs an encoder's steps on its device: loading, the check of the kernels, and a program for each size of step."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.checkpoints.progress import with_progress
from hloserve.model.encoder import Batch, Encoder, Layer
from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.pooling import pool
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import pack_matrix
from server.encoders.plan import EncoderPlan
from server.encoders.texts import Text

logger = logging.getLogger("hloserve")

_TOLERANCE = 0.05  # Of the norm of a layer's result. Rounding activations to 8 bits accounts for about 0.01.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}  # For the check, which runs once.


class EncoderRunner:
    def __init__(self, checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device) -> None:
        self.plan, self._pipeline = plan, checkpoint.pipeline
        weights = _place_weights(checkpoint, with_progress(plan.spec.weights, "Loading weights"), plan, device)
        # Flattened once: walking the modules would cost more than a short text's whole step.
        self._weights, structure = jax.tree.flatten(Encoder(plan.spec, weights))

        def step(weights: list[jax.Array], ids: jax.Array) -> jax.Array:
            return jax.tree.unflatten(structure, weights)(Batch._make([*ids[:3, :-1], ids[3]]), plan.kernels)

        function = jax.jit(step, compiler_options=dict(plan.kernels.compiler_options))
        # An accelerator would otherwise multiply float32 in fewer bits.
        with jax.default_matmul_precision("highest" if plan.format == "float32" else None):
            self._programs = {size: function.lower(self._weights, self._ids([], size)).compile() for size in plan.sizes}

    def run(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """A vector for each text. Together they must fit the plan's largest size."""
        ends = np.cumsum([len(text.tokens) for text in texts])
        size = next(size for size in self._programs if size >= ends[-1])
        states = np.asarray(self._programs[size](self._weights, self._ids(texts, size)))
        return [
            pool(states[end - len(text.tokens) : end], text.unpooled, self._pipeline.modes, self._pipeline.stages)
            for text, end in zip(texts, ends, strict=True)
        ]

    def _ids(self, texts: Sequence[Text], size: int) -> np.ndarray:
        """The fields of a `Batch` as the rows of one array, since each argument of a call costs time."""
        ids, start = np.zeros((4, size + 1), np.int32), 0
        for index, text in enumerate(texts):
            end = start + len(text.tokens)
            ids[:3, start:end] = text.tokens, self.plan.spec.position_ids(text.tokens), text.token_types
            ids[3, index + 1 :] = start = end
        return ids


def start_encoder_runner(checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device) -> EncoderRunner:
    """A loaded and checked runner. It uses plain XLA if the tuned kernels disagree with that."""
    plain = replace(plan, kernels=XlaKernels())
    if type(plan.kernels) is not XlaKernels:
        tuned, expected = (_try_first_layer(checkpoint, each, device) for each in (plan, plain))
        # If the expected result is not finite, the weights are at fault.
        if np.isfinite(expected).all() and not np.linalg.norm(tuned - expected) <= _TOLERANCE * np.linalg.norm(
            expected
        ):
            logger.warning("The %s disagree with plain XLA on %s, so that is used.", plan.kernels.name, checkpoint.name)
            plan = plain
    runner = EncoderRunner(checkpoint, plan, device)
    if not np.isfinite(runner.run([Text(np.zeros(1, np.int32), np.zeros(1, np.int8))])).all():
        raise InputError(f"the outputs of {checkpoint.name} are not finite; its weights hold NaN, or are too large")
    return runner


def _try_first_layer(checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device) -> np.ndarray:
    names = [name for name in plan.spec.weights if name.startswith("layers.0.")]
    layer = Layer(plan.spec, _place_weights(checkpoint, names, plan, device), "layers.0")
    starts = np.array([0, 21, 26], np.int32)  # Two texts, of no whole number of any kernel's groups.
    x = np.random.default_rng(0).standard_normal((starts[-1], plan.spec.hidden_size), np.float32)
    run = jax.jit(lambda layer, x, starts: layer(x, Batch(0, 0, 0, starts), plan.kernels), compiler_options=_QUICKLY)
    return np.asarray(run(layer, x, starts))


def _place_weights(
    checkpoint: EncoderCheckpoint, names: Iterable[str], plan: EncoderPlan, device: jax.Device
) -> dict[str, Any]:
    weights, format = {}, FORMATS[plan.format]
    for name in names:
        weight: Any = checkpoint.tensors[name].floats()
        if not plan.spec.weights[name].is_exact:
            weight = pack_matrix(weight, format) if plan.packs_matrices else weight.astype(format.dtype, copy=False)
        weights[name] = jax.device_put(weight, device)
    return weights
