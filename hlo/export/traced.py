"""A model as a JAX function with open sizes, which is what each way of tracing gives and a bundle is written from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from hlo.formats.read import parse_module
from hlo.ir.module import Module
from hlo.ir.tensors import ANY
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError

OpenAxes = Mapping[str, Mapping[int, str]]  # For some inputs, the name of the size of some axes.


class Input(NamedTuple):
    shape: tuple[int | str, ...]  # An open size is its name.
    dtype: np.dtype


class Limits(NamedTuple):
    """The values that an open size may have."""

    least: int = 1
    most: int = ANY
    # Values in between for which the trace may have taken the wrong branch. The check runs each.
    doubtful: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.least} or more" if self.most == ANY else f"{self.least} to {self.most}"

    def nearest(self, size: int) -> int:
        return max(self.least, size if self.most == ANY else min(size, self.most))


class Case(NamedTuple):
    """Inputs, with the outputs that the model's own framework gives for them."""

    inputs: Mapping[str, np.ndarray]
    outputs: Sequence[np.ndarray]
    noise: np.ndarray | None = None  # For each row of the first, how far the framework's own rounding may move it.


@dataclass(frozen=True)
class Traced:
    """A function of inputs and then weights, and what it is checked against."""

    function: Callable[..., Sequence[jax.Array]]
    inputs: Mapping[str, Input]
    weights: Mapping[str, np.ndarray]
    outputs: Sequence[str]  # Their names, of which some may be empty.
    limits: Mapping[str, Limits]  # By the name of the size.
    cases: Sequence[Case] = ()
    precision: np.dtype = field(default=np.dtype(np.float32))  # The coarsest type that it computes in.
    has_64_bits: bool = True  # Whether it is traced with JAX's 64-bit types, which PyTorch's integers need.
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    max_positions: int | None = None
    text_settings: Path | None = None  # The folder of an encoder, whose pooling, prompts and labels go into the bundle.

    def ranges(self) -> dict[str, list[tuple[int, ...]]]:
        """The least and the most size of each axis of each input."""
        return {
            name: [self.limits[size][:2] if isinstance(size, str) else (size, size) for size in each.shape]
            for name, each in self.inputs.items()
        }

    def lower(self) -> Module:
        weights = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.weights.values()]
        with jax.enable_x64(self.has_64_bits):
            function = jax.jit(self.function, keep_unused=True)
            exported = jax.export.export(function, platforms=["cpu"])(*symbolic(self.inputs, self.limits), *weights)
        return parse_module(exported.mlir_module())


def symbolic(inputs: Mapping[str, Input], limits: Mapping[str, Limits]) -> list[jax.ShapeDtypeStruct]:
    """The inputs' types with JAX's symbolic sizes. A module asserts their limits."""
    constraints = [f"{name} >= {each.least}" for name, each in limits.items() if each.least > 1]
    constraints += [f"{name} <= {each.most}" for name, each in limits.items() if each.most != ANY]
    scope = jax.export.SymbolicScope(constraints)
    return [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(", ".join(map(str, shape)), scope=scope), dtype)
        for shape, dtype in inputs.values()
    ]


def refusal(action: str, error: Exception) -> InputError:
    """An error in a model's own code or in a framework, in one line."""
    if isinstance(error, InputError):
        return error
    reason = str(error).strip().partition("\n")[0]
    return InputError(f"{action}: {type(error).__name__}: {reason:.300}")
