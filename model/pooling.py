"""From a text's hidden states to its embedding or its score, as sentence-transformers does it.

This runs on the host, one text at a time, so that a result cannot depend on the other texts of its step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

# Each takes the [tokens, hidden] states that are pooled, and how many tokens of a prompt were left out before them.
POOLING_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states, skipped: np.average(states, 0, np.arange(len(states)) + skipped + 1),
    "lasttoken": lambda states, _: states[-1],
}
# By the names of PyTorch's classes.
DENSE_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True)
class Dense:
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray
    activation: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        # Unlike @, einsum wakes no BLAS threads, which would take cores from the kernels.
        return DENSE_ACTIVATIONS[self.activation](np.einsum("oi,i->o", self.weight, x) + self.bias)


def normalise(vectors: np.ndarray) -> np.ndarray:
    """Scales to a length of 1 along the last axis."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def pooled_tokens(length: int, skipped: int, modes: Sequence[str]) -> range:
    """The tokens of a text that the modes read. They leave out the first `skipped`."""
    first = min(skipped, length - 1)
    if set(modes) == {"cls"}:
        return range(first, first + 1)
    return range(length - 1 if set(modes) == {"lasttoken"} else first, length)


def pool(states: np.ndarray, tokens: range, modes: Sequence[str], stages: Sequence[Callable]) -> np.ndarray:
    """Joins each mode's result for the states of the `pooled_tokens`, and passes that through the stages."""
    vector = np.concatenate([POOLING_MODES[mode](states, tokens.start) for mode in modes], dtype=np.float32)
    for stage in stages:
        vector = stage(vector)
    return vector
