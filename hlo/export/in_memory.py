"""Exports a model that is an object of the caller's: a PyTorch module or program, or a JAX function."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hlo.export.checked import Check, write_checked
from hlo.export.jax_function import trace_function
from hlo.export.traced import OpenAxes, Traced
from hloserve.checkpoints.sources import choose_tokenizer_with_folder
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError


def export_object(model: Any, inputs: Any, out: Path, axes: OpenAxes, tokenizer: str | None) -> list[Check]:
    """`inputs` are a tuple of positional arguments, a mapping of named ones, or the only argument."""
    kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
    args = () if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else (inputs,)
    chosen, settings = choose_tokenizer_with_folder(Tokenizer(), tokenizer)
    return write_checked(
        lambda: replace(_trace(model, args, kwargs, axes), tokenizer=chosen, text_settings=settings), out
    )


def _trace(model: Any, args: tuple, kwargs: dict[str, Any], axes: OpenAxes) -> Traced:
    torch = sys.modules.get("torch")  # If the caller has not imported it, the model is none of PyTorch's.
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from hlo.export.pytorch.module import trace_module

        return trace_module(model, args, kwargs, axes)
    if not callable(model):
        kinds = "a torch.nn.Module, an ExportedProgram or a JAX function"
        raise InputError(f"the model must be {kinds}, and not a {type(model).__name__}")
    return trace_function(model, args, kwargs, axes)
