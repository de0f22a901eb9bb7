"""Runs an encoder's steps on its device: loading, the check of the kernels, and a program for each size of step."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Protocol

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from hlo.ir.workarounds import safe_options
from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.checkpoints.progress import with_progress
from hloserve.model.encoder_step import Texts
from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.pooling import pool, pooled_tokens
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import PackedMatrix, pack_matrix
from server.encoders.plan import EncoderPlan
from server.encoders.texts import Text
from server.engine.runners.program_cache import ProgramCache

logger = logging.getLogger("hloserve")

# The rows of a step's one array of integers. It has a column for each token and one more, which holds the end of the
# last text in the starts, and in the wanted tokens their count.
_TOKENS, _POSITIONS, _TOKEN_TYPES, _WANTED, _STARTS = _ROWS = range(5)


class TextRunner(Protocol):
    """What an encoder's loop runs."""

    step_tokens: int  # As in `EncoderPlan`.
    format: str
    kernels: str

    def run(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """A vector for each text."""


class EncoderRunner:
    """Runs texts packed end to end. `sizes` takes the place of the plan's.

    It can run once `load_programs` has succeeded, or after `compile`.
    """

    def __init__(
        self, checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device, sizes: Sequence[int] = ()
    ) -> None:
        self._plan, self._step, self._pipeline, self._device = plan, plan.step, checkpoint.pipeline, device
        self.step_tokens, self.format, self.kernels = plan.step_tokens, plan.format, plan.kernels.name
        names = with_progress(plan.step.weights, "Loading weights")
        # Flattened once: walking them would cost more than a short text's whole step.
        self._weights, self._structure = jax.tree.flatten(
            {name: _load_weight(checkpoint, name, plan, device) for name in names}
        )
        self._sizes = sizes or plan.sizes
        self._programs: list[Compiled] = []  # One for each size.
        key = plan.step.key
        self._cache = ProgramCache([device], plan.kernels, key, plan.format, self._sizes) if key else None

    def load_programs(self) -> bool:
        """Takes the programs that an earlier start saved, if there are any."""
        self._programs = (self._cache and self._cache.read()) or []
        return bool(self._programs)

    def save_programs(self) -> None:
        if self._cache:
            self._cache.write(self._programs)

    def compile(self) -> None:
        kernels = self._plan.kernels

        def step(weights: list[jax.Array], ids: jax.Array) -> jax.Array:
            tokens, positions, token_types, wanted = ids[:_STARTS, :-1]
            texts = Texts(tokens, positions, token_types, ids[_STARTS], wanted, wanted_count=ids[_WANTED, -1])
            return self._step.run(kernels, jax.tree.unflatten(self._structure, weights), texts)

        function = jax.jit(step, compiler_options={**safe_options(self._device), **kernels.compiler_options})
        lowered = (function.lower(self._weights, self._ids([], [], size)) for size in self._sizes)
        # An accelerator would otherwise multiply float32 in fewer bits.
        precision = "highest" if self.format == "float32" else None
        with jax.default_matmul_precision(precision), ThreadPoolExecutor() as compilers:
            self._programs = list(compilers.map(Lowered.compile, lowered))

    def run(self, texts: Sequence[Text]) -> list[np.ndarray]:
        """Together the texts must fit the largest size."""
        modes, stages = self._pipeline.modes, self._pipeline.stages
        wanted = [pooled_tokens(len(text.tokens), text.unpooled, modes) for text in texts]
        index = bisect_left(self._sizes, sum(len(text.tokens) for text in texts))
        rows = np.asarray(self._programs[index](self._weights, self._ids(texts, wanted, self._sizes[index])))
        parts = np.split(rows, np.cumsum([len(each) for each in wanted]))
        return [pool(states, tokens, modes, stages) for states, tokens in zip(parts, wanted, strict=False)]

    def _ids(self, texts: Sequence[Text], wanted: Sequence[range], size: int) -> np.ndarray:
        """The fields of `Texts` as the rows of one array, since each argument of a call costs time."""
        ids = np.zeros((len(_ROWS), size + 1), np.int32)
        start = wanted_count = 0
        for index, (text, own) in enumerate(zip(texts, wanted, strict=True)):
            end = start + len(text.tokens)
            ids[_TOKENS, start:end] = text.tokens
            ids[_POSITIONS, start:end] = self._step.position_ids(text.tokens)
            ids[_TOKEN_TYPES, start:end] = text.token_types
            ids[_WANTED, wanted_count : wanted_count + len(own)] = np.arange(start + own.start, start + own.stop)
            ids[_STARTS, index + 1 :] = end
            start = end
            wanted_count += len(own)
        ids[_WANTED, -1] = wanted_count
        return ids


def start_encoder_runner(checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device) -> EncoderRunner:
    """A loaded and checked runner. It uses plain XLA if the tuned kernels disagree with that."""
    runner = EncoderRunner(checkpoint, plan, device)
    if not runner.load_programs():  # They are saved only once the same kernels have passed the check on this device.
        if not _kernels_pass(plan, device):
            logger.warning("The %s disagree with plain XLA, so %s uses that.", plan.kernels.name, checkpoint.name)
            del runner  # Its weights are laid out for those kernels.
            return start_encoder_runner(checkpoint, replace(plan, kernels=XlaKernels()), device)
        runner.compile()
        runner.save_programs()
    if not np.isfinite(runner.run([Text(np.zeros(1, np.int32), np.zeros(1, np.int8))])).all():
        raise InputError(f"the outputs of {checkpoint.name} are not finite; its weights hold NaN, or are too large")
    return runner


def _kernels_pass(plan: EncoderPlan, device: jax.Device) -> bool:
    from hloserve.model.kernels.selfcheck import check_encoder  # A start from cached programs does without it.

    return type(plan.kernels) is XlaKernels or check_encoder(plan.kernels, FORMATS[plan.format], device).passed


def _load_weight(checkpoint: EncoderCheckpoint, name: str, plan: EncoderPlan, device: jax.Device) -> Any:
    floats, format = checkpoint.tensors[name].floats(), plan.format_of(name)
    if not plan.is_packed(name):
        return jax.device_put(floats.astype(format.dtype, copy=False), device)
    if floats.ndim == 2:
        return jax.device_put(pack_matrix(floats, format), device)
    tiles: Any = np.stack([pack_matrix(expert, format).tiles for expert in floats])
    return jax.device_put(PackedMatrix(tiles, format, *floats.shape[1:]), device)
