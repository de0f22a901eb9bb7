"""Traces a `torch.nn.Module`, or takes a caller's own trace of one."""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import UserErrorType
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from hlo.export.examples import check_axes, coarsest_float, inputs_to_check, name_arguments
from hlo.export.pytorch.program import as_numpy, as_torch, read_program
from hlo.export.pytorch.table_limits import within_tables
from hlo.export.traced import Case, OpenAxes, Traced, refusal
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError


def trace_module(
    model: torch.nn.Module | ExportedProgram, args: tuple, kwargs: dict[str, Any], axes: OpenAxes
) -> Traced:
    """Its cases are PyTorch's own results for the examples, and for the same at other sizes."""
    module: torch.nn.Module
    if isinstance(model, ExportedProgram):
        if axes:
            raise InputError("an ExportedProgram has its own dynamic shapes, and takes no dynamic_axes")
        program, module = model, model.module()
        order = program.call_spec.in_spec.child(1).context  # It has the named inputs in the order of its own examples.
        kwargs = {name: kwargs[name] for name in order if name in kwargs} | kwargs
    else:
        program, module = export_module(model, args, kwargs, axes), model
    traced = within_tables(read_program(program, axes))
    leaves, tree = pytree.tree_flatten((args, kwargs))
    tensors = [each for each in leaves if torch.is_tensor(each)]
    _run(module, args, kwargs)  # A program checks its inputs itself.

    def case(inputs: Mapping[str, np.ndarray]) -> Case:
        arrays = iter(inputs.values())
        given = [as_torch(next(arrays)).to(each.device) if torch.is_tensor(each) else each for each in leaves]
        return Case(inputs, _run(module, *pytree.tree_unflatten(given, tree)))

    examples = list(map(as_numpy, tensors))
    cases = list(map(case, inputs_to_check(traced, examples)))
    return replace(traced, cases=cases, precision=coarsest_float([*examples, *traced.weights.values()]))


def _run(module: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> list[np.ndarray]:
    try:
        with torch.no_grad():
            return [as_numpy(each).copy() for each in pytree.tree_leaves(module(*args, **kwargs)) if each is not None]
    except Exception as error:
        shapes = [list(each.shape) for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        raise refusal(f"PyTorch cannot run it on inputs of the shapes {shapes}", error) from error


def export_module(
    module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], axes: OpenAxes, most: Mapping[str, int] | None = None
) -> ExportedProgram:
    """Runs `torch.export`. `most` limits some of the open sizes."""
    # Open sizes are noted by tensor, so one that is passed twice must become two.
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    named = dict(zip(name_arguments(module.forward, args), args, strict=True)) | kwargs
    check_axes(axes, {name: each.shape for name, each in named.items() if torch.is_tensor(each)})

    def open_size(name: str, example: int) -> object:
        if example < 2:
            raise InputError(f"{name} is {example} in the example, and PyTorch would fix it at that; give it 2 or more")
        return Dim.DYNAMIC if (limit := (most or {}).get(name, ANY)) == ANY else Dim.DYNAMIC(max=limit)

    shapes: Any = ShapesCollection()
    for name, own in axes.items():
        shapes[named[name]] = {axis: open_size(size, named[name].shape[axis]) for axis, size in own.items()}
    try:
        with torch.no_grad(), redirect_stderr(io.StringIO()):  # On a failure it prints the whole graph so far.
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes if axes else None, strict=False)
    except GuardOnDataDependentSymNode as error:
        raise InputError("its code branches or loops on the values of a tensor, which a trace cannot follow") from error
    except Exception as error:
        if getattr(error, "error_type", None) is UserErrorType.CONSTRAINT_VIOLATION:
            raise InputError("its code fixes a size that should be open, as a Python loop over an axis does") from error
        raise refusal("PyTorch cannot trace it", error) from error
