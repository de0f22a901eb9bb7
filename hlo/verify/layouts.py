"""Converts weights between the way a module stores them and the Flax model's [outputs, inputs]."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from hlo.ir.tensors import TensorType
from hlo.verify.signature import Port, Signature
from model import rope
from model.rope import AnyArray

EXITS = ("wo", "w_down", "expert_down")  # The matrices whose outputs, not inputs, are the stream.


def is_codes(type: TensorType) -> bool:
    """Whether it is a quantised weight's type."""
    return type.dtype.itemsize == 1 and type.dtype != bool


def weight_shape(signature: Signature, port: Port) -> tuple[int, ...] | None:
    """The model's shape for this argument, if the model has such a weight."""
    weight = signature.config.weights.get("embedding" if port.role == "head" else port.weight_name)
    return weight and weight.shape[port.expert is not None :]


def is_matrix(signature: Signature, port: Port) -> bool:
    return not port.part and len(weight_shape(signature, port) or ()) > 1


def hidden_axis(signature: Signature, port: Port) -> int | None:
    """The axis of a stored matrix that the stream's elements lie along, if its shape tells."""
    axes = [axis for axis, size in enumerate(port.type.shape) if size == signature.config.hidden_size]
    if (
        axes
        and str(port.role).startswith("expert")
        and port.expert is None
        and math.prod(port.type.shape[: axes[0]]) == 1
    ):
        axes = axes[1:]  # There are as many experts as that.
    return axes[0] if len(axes) == 1 else None


def _stored_shape(signature: Signature, port: Port) -> tuple[int, int, int, int]:
    """A stored matrix as [experts, before, hidden, after]. Of the model's other axis, heads may come before."""
    *experts, outputs, inputs = weight_shape(signature, port) or ()
    count, hidden = math.prod(experts), signature.config.hidden_size
    other = outputs * inputs // hidden
    if (axis := hidden_axis(signature, port)) is not None:
        after = math.prod(port.type.shape[axis + 1 :])
    else:
        after = other if (signature.inputs_first and port.role != "embedding") != (port.role in EXITS) else 1
    return count, other // after, hidden, after


def is_outputs_first(signature: Signature, port: Port) -> bool:
    _, before, _, after = _stored_shape(signature, port)
    return (before if port.role in EXITS else after) == 1


def _order(port: Port) -> tuple[int, ...]:
    return (0, 2, 1, 3) if port.role in EXITS else (0, 1, 3, 2)


def model_weights(signature: Signature, arrays: Mapping[Port, AnyArray]) -> dict[str, AnyArray]:
    """By name, in float32, with experts stacked and codes scaled. The rows of q and k stay in the module's order."""
    parts = {(port.weight_name, port.expert, port.part): array for port, array in arrays.items()}
    experts: dict[str, dict[int | None, AnyArray]] = defaultdict(dict)
    for port, array in arrays.items():
        if port.part or not (shape := weight_shape(signature, port)):
            continue
        weight = array.astype(np.float32)
        if len(shape) > 1:
            weight = weight.reshape(_stored_shape(signature, port)).transpose(_order(port))
        weight = weight.reshape(shape)
        if (scales := parts.get((port.weight_name, port.expert, "scales"))) is not None:
            zeros = parts.get((port.weight_name, port.expert, "zeros"))
            weight = weight if zeros is None else weight - _per_element(signature, port, zeros, shape)
            weight = weight * _per_element(signature, port, scales, shape)
        experts[port.weight_name][port.expert] = weight
    return {name: _stacked(each) for name, each in experts.items()}


def _stacked(experts: Mapping[int | None, AnyArray]) -> AnyArray:
    if None in experts:
        return experts[None]
    return experts[0].__array_namespace__().stack([experts[index] for index in range(len(experts))])


def _per_element(signature: Signature, port: Port, scales: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """From one for the matrix, one for each output, or one for each block of an output's inputs."""
    *experts, outputs, inputs = shape
    scales = scales.astype(np.float32)
    if scales.size == math.prod(experts):
        return scales.reshape(*experts, 1, 1)
    if is_outputs_first(signature, port):
        blocks = scales.reshape(*experts, outputs, -1)
    else:
        blocks = scales.reshape(*experts, -1, outputs).swapaxes(-1, -2)
    return blocks.repeat(inputs // blocks.shape[-1], axis=-1)


def in_model_rows(signature: Signature, name: str, weight: np.ndarray) -> np.ndarray:
    """The Flax model's RoPE turns adjacent pairs, so its rows of q and k may be in another order."""
    dims = signature.halves and name in signature.config.weights and signature.config.weights[name].rotated_dims
    return rope.halves_to_pairs(weight, signature.config.head_dim, dims) if dims else weight


def module_weight(signature: Signature, port: Port, weight: np.ndarray) -> np.ndarray:
    """An argument's value, from a checkpoint's weight."""
    if dims := signature.halves and port.role != "head" and signature.config.weights[port.weight_name].rotated_dims:
        weight = rope.pairs_to_halves(weight, signature.config.head_dim, dims)
    weight = weight if port.expert is None else weight[port.expert]
    if weight.ndim > 1:
        stored = _stored_shape(signature, port)
        weight = weight.reshape([stored[axis] for axis in _order(port)]).transpose(_order(port))
    return weight.reshape(port.type.shape).astype(port.type.dtype, order="C")
