"""What the engine's loop asks of whatever computes its steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import jax
import numpy as np

from hloserve.model.device_sampling import Draw
from hloserve.model.paging import Limits
from hloserve.model.sampling import NOT_FINITE
from server.engine.scheduling.scheduler import Chunk


class Facts(NamedTuple):
    """A description of a running model, for the log and for /info."""

    device: str
    kernels: str
    dtype: str
    memory: str
    kv_cache: str | None = None  # The name of its format.
    draft: str | None = None  # The draft model's name.


@dataclass
class Launched:
    """A step that may still be running. Its rows are the logits that its chunks asked for, in order."""

    chunks: Sequence[Chunk]
    device_logits: jax.Array | np.ndarray
    device_choices: tuple[jax.Array, jax.Array] | None = None  # Each row's id and log-probability.

    def wait(self) -> None:
        """Raises the device's error, if there was one."""
        _ = self.choices if self.device_choices else self.logits

    @cached_property
    def logits(self) -> np.ndarray:
        return np.asarray(self.device_logits)

    @cached_property
    def choices(self) -> list[tuple[int, float]]:
        return list(zip(*(np.asarray(each).tolist() for each in self.device_choices or ()), strict=True))

    def choice(self, row: int) -> tuple[int, float]:
        """The id that the device chose in a row, and its log-probability."""
        token, logprob = self.choices[row]
        if not math.isfinite(logprob):
            raise FloatingPointError(NOT_FINITE)
        return token, logprob


class Runner(Protocol):
    limits: Limits
    facts: Facts
    chooses_tokens: bool  # If so, a chunk's token may stand for a choice of the step before.
    draft: "Runner | None"  # That of its draft model.

    def launch(self, chunks: Sequence[Chunk]) -> Launched: ...

    def choose(self, step: Launched, draws: Mapping[int, Draw]) -> None:
        """Queues the choices, by row, for the step that was launched last. Only for a runner that `chooses_tokens`."""

    def recover(self) -> None:
        """Gets ready to run again after a failed step, with an empty KV cache."""
