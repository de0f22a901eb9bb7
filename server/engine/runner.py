"""What the engine's loop asks of whatever computes its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import jax
import numpy as np

from model.paging import Limits
from server.engine.scheduler import Chunk


class Facts(NamedTuple):
    """For the log and for /info."""

    device: str
    kernels: str
    dtype: str
    memory: str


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


class Runner(Protocol):
    limits: Limits
    facts: Facts
    chooses_tokens: bool  # If so, a chunk's token may stand for a choice of the step before.

    def launch(self, chunks: Sequence[Chunk]) -> Launched: ...

    def recover(self) -> None:
        """After a failed step. Nothing is cached any more."""
