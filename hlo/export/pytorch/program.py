"""Turns an `ExportedProgram` into a JAX function of its inputs and weights."""

import re
import warnings
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from hlo.export.pytorch.aten import find_rule
from hlo.export.pytorch.interpreter import can_run, needed_nodes, numpy_type, outputs_of, run_graph
from hlo.export.pytorch.sizes import open_sizes
from hlo.export.traced import OpenAxes, Traced, refusal
from hloserve.model.errors import InputError

_BITS = {1: torch.uint8, 2: torch.int16}  # Types through which NumPy can view the floats that it lacks.


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, if that is the host's."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.itemsize in _BITS:
        return tensor.view(_BITS[tensor.itemsize]).numpy().view(numpy_type(tensor.dtype))
    return tensor.numpy()


def as_torch(array: np.ndarray) -> torch.Tensor:
    """A copy of the array."""
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).reshape(array.shape)


def read_program(program: ExportedProgram, axes: OpenAxes, weight_names: Mapping[str, str] | None = None) -> Traced:
    """`axes` names the program's open sizes, and `weight_names` renames weights."""
    if not can_run(program.graph):
        program = _decomposed(program)
    inputs, limits = open_sizes(_user_inputs(program), program.range_constraints, axes)
    results = _results(program)
    stored, constants = _stored_tensors(program, needed_nodes(results))
    weights: dict[str, np.ndarray] = {}
    names: dict[fx.Node, str] = {}
    by_memory: dict[object, str] = {}  # Tied weights have several names.
    for node, (name, array) in stored.items():
        name = re.sub(r"[^\w.-]", "_", (weight_names or {}).get(name, name))
        names[node] = by_memory.setdefault((array.ctypes.data, array.shape, array.strides, array.dtype), name)
        weights[names[node]] = array
    module, placeholders, order = program.graph_module, _user_inputs(program), list(weights)

    def function(*arguments: Array) -> list[Array]:
        by_name = dict(zip(order, arguments[len(placeholders) :], strict=True))
        values = dict(zip(placeholders, arguments, strict=False)) | {node: by_name[names[node]] for node in names}
        return run_graph(module, values | {node: jnp.asarray(each) for node, each in constants.items()}, results)

    return Traced(function, inputs, weights, _output_names(program), limits)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """The program without writes in place, and with core operations for those that have no rule.

    This traces it a second time, so it is done only where it is needed.
    """
    # The default table stops at PyTorch's core operations, and the larger one takes many of those apart too.
    table = {**decomposition_table, **torch.export.default_decompositions().materialize()}
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyTorch warns of its own code.
            return program.run_decompositions({each: table[each] for each in table if not _is_kept(each)})
    except Exception as error:
        raise refusal("PyTorch cannot reduce it to core operations", error) from error


def _is_kept(operation: torch._ops.OperatorBase) -> bool:
    return not isinstance(operation, torch._ops.OpOverload) or find_rule(operation) is not None


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders of the caller's tensors. Any other argument of the caller's is fixed in the graph."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT and torch.is_tensor(node.meta["val"])]


def _results(program: ExportedProgram) -> list[fx.Node]:
    results = []
    for node, spec in zip(outputs_of(program.graph), program.graph_signature.output_specs, strict=True):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise InputError(f"the model changes {spec.target} as it runs, and a bundle keeps no state")
        if spec.kind == OutputKind.USER_OUTPUT and node is not None:
            if not (isinstance(node, fx.Node) and torch.is_tensor(node.meta["val"])):
                raise InputError(f"the model returns {node}, which is no tensor")
            results.append(node)
    return results


def _output_names(program: ExportedProgram) -> list[str]:
    outputs = list(program.graph_signature.user_outputs)
    leaves, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(outputs, program.call_spec.out_spec))
    return [".".join(re.findall(r"\w+", pytree.keystr(path))) for path, leaf in leaves if leaf is not None]


def _stored_tensors(
    program: ExportedProgram, needed: set[fx.Node]
) -> tuple[dict[fx.Node, tuple[str, np.ndarray]], dict[fx.Node, np.ndarray]]:
    """The needed weights with their names, and the single numbers that are not learnt, which become constants."""
    tensors = {**program.state_dict, **program.constants}
    weights, constants = {}, {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT or node not in needed:
            continue
        if not isinstance(tensor := tensors.get(name := str(spec.target)), torch.Tensor) or tensor.is_meta:
            raise InputError(f"the model has no values for {name}")
        if spec.kind != InputKind.PARAMETER and tensor.numel() <= 1:
            constants[node] = as_numpy(tensor)
        else:
            weights[node] = name, as_numpy(tensor)
    return weights, constants
