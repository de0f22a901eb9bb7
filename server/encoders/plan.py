"""The memory that an encoder takes, and the sizes of its steps."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from hloserve.model import machine
from hloserve.model.encoder_spec import EncoderSpec
from hloserve.model.kernels.cpu import CpuKernels, instruction_sets
from hloserve.model.kernels.interface import Kernels
from hloserve.model.kernels.xla import XlaKernels
from hloserve.model.weights.formats import FORMATS
from hloserve.model.weights.packed import packed_shape

# A processor is at full speed with this many tokens, so more would only keep a new request waiting.
_STEP_TOKENS, _ACCELERATED_STEP_TOKENS = 1024, 2048
_SMALLEST_STEP = 32


def encoder_kernels(threads: int | None = None) -> Kernels:
    """The kernels for an encoder on the CPU."""
    if not instruction_sets():
        return XlaKernels()
    return CpuKernels(instruction_sets()[0], threads or machine.usable_threads(), "coarse")


@dataclass(frozen=True)
class EncoderPlan:
    spec: EncoderSpec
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
        largest, factor = max(self.step_tokens, self.max_length), 16 if self.kernels.skips_padding else 2
        smaller = (_SMALLEST_STEP * factor**power for power in range(largest.bit_length()))
        return [*(size for size in smaller if size < largest), largest]

    @property
    def packs_matrices(self) -> bool:
        return self.kernels.packs_floats or FORMATS[self.format].is_quantised

    def _matrix_bytes(self, shape: tuple[int, ...]) -> int:
        format = FORMATS[self.format]
        return math.prod(packed_shape(format, *shape)) if self.packs_matrices else math.prod(shape) * format.bits // 8

    @property
    def weight_bytes(self) -> Counter[str]:
        """The bytes of the weights, by the name of their format."""
        sizes: Counter[str] = Counter()
        for weight in self.spec.weights.values():
            if weight.is_exact:
                sizes["float32"] += 4 * math.prod(weight.shape)
            else:
                sizes[self.format] += self._matrix_bytes(weight.shape)
        return sizes

    @property
    def scratch_bytes(self) -> int:
        rows, spec = self.sizes[-1], self.spec
        scores = 0 if self.kernels.skips_padding else 2 * spec.heads * rows  # Plain XLA stores them.
        return 4 * rows * (spec.ffn_size + 6 * spec.hidden_size + scores)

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
