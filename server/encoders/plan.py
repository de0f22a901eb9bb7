"""The memory that an encoder takes, and the sizes of its steps."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.model import machine
from hloserve.model.encoder_step import EncoderStep
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Kernels
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.formats import FORMATS, Format
from hloserve.model.weights.placement import placed_bytes
from server.engine.options import Options

# A processor is at full speed with this many tokens, so more would only keep a new request waiting.
_STEP_TOKENS, _ACCELERATED_STEP_TOKENS = 1024, 2048
_SMALLEST_STEP = 64


def encoder_kernels(threads: int | None = None) -> Kernels:
    """The kernels for an encoder on the CPU."""
    if not instruction_sets():
        return XlaKernels()
    return CpuKernels(instruction_sets()[0], threads or machine.usable_threads(), "coarse")


@dataclass(frozen=True)
class EncoderPlan:
    step: EncoderStep
    kernels: Kernels
    format: str  # Of the matrices.
    max_length: int
    is_accelerated: bool

    @property
    def step_tokens(self) -> int:
        """The tokens that a step is filled to. A text that is longer has a step to itself."""
        return _ACCELERATED_STEP_TOKENS if self.is_accelerated else _STEP_TOKENS

    @property
    def sizes(self) -> list[int]:
        """The numbers of rows to compile for, smallest first. Some work is done for each row, even if it is empty."""
        largest, factor = max(self.step_tokens, self.max_length), 4 if self.kernels.skips_padding else 2
        smaller = (_SMALLEST_STEP * factor**power for power in range(largest.bit_length()))
        return [*(size for size in smaller if size < largest), largest]

    def format_of(self, name: str) -> Format:
        return FORMATS["float32" if self.step.weights[name].is_exact else self.format]

    def is_packed(self, name: str) -> bool:
        is_matrix = len(self.step.weights[name].shape) > 1 and name not in self.step.tables
        return is_matrix and (self.kernels.packs_floats or self.format_of(name).is_quantised)

    @property
    def weight_bytes(self) -> Counter[str]:
        """The bytes of the weights, by the name of their format."""
        sizes: Counter[str] = Counter()
        for name, weight in self.step.weights.items():
            format = self.format_of(name)
            sizes[format.name] += placed_bytes(
                format, weight.shape if self.is_packed(name) else (math.prod(weight.shape),)
            )
        return sizes

    @property
    def scratch_bytes(self) -> int:
        rows = self.sizes[-1]
        scores = 0 if self.kernels.skips_padding else 2 * self.step.heads * rows  # Plain XLA stores them.
        return 4 * rows * (self.step.token_floats + scores)

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes.total() + self.scratch_bytes

    def summary(self) -> dict[str, Any]:
        return {
            "weights": dict(self.weight_bytes.most_common()),
            "cache": 0,
            "scratch": self.scratch_bytes,
            "total": self.total_bytes,
            "max_context": self.max_length,
        }

    def rows(self) -> list[tuple[str, int, str]]:
        """A label, bytes and a note for each line of the printed plan."""
        return [
            *((f"Weights, {name}", size, "") for name, size in self.weight_bytes.most_common()),
            ("Scratch", self.scratch_bytes, f"for texts of up to {self.max_length:,} tokens"),
        ]


def plan_encoder(checkpoint: EncoderCheckpoint, options: Options, platform: str) -> EncoderPlan:
    kernels = encoder_kernels(options.threads) if platform == "cpu" else XlaKernels()
    format = options.quant or options.dtype or "float32"
    return EncoderPlan(checkpoint.step, kernels, format, checkpoint.max_length, is_accelerated=platform != "cpu")
