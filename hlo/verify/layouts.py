"""Converts weights between the way a module stores them and the Flax model's [outputs, inputs]."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hlo.ir.tensors import TensorType
from hlo.verify.signature import Port, Signature
from hloserve.model import rope
from hloserve.model.rope import AnyArray

OUTPUT_PROJECTIONS = ("wo", "w_down", "expert_down")  # These write to the residual stream. The others read it.


class _StoredShape(NamedTuple):
    """A stored matrix, as the sizes around its hidden axis. Its other axis may lie on both sides, heads first."""

    experts: int
    before: int
    hidden: int
    after: int


def is_quantised_type(type: TensorType) -> bool:
    """Whether it is a type that quantised weights are stored in: a number of 8 bits or fewer."""
    return type.dtype.itemsize == 1 and type.dtype != bool


def weight_shape(signature: Signature, port: Port) -> tuple[int, ...] | None:
    """The model's shape for this argument, if the model has such a weight."""
    weight = signature.config.weights.get("embedding" if port.role == "head" else port.weight_name)
    if not weight:
        return None
    return weight.shape if port.expert is None else weight.shape[1:]


def is_matrix(signature: Signature, port: Port) -> bool:
    return not port.part and len(weight_shape(signature, port) or ()) > 1


def hidden_axis(signature: Signature, port: Port) -> int | None:
    """The axis of a stored matrix that has the model's hidden size, or None if its shape does not tell."""
    axes = [axis for axis, size in enumerate(port.type.shape) if size == signature.config.hidden_size]
    is_stack = str(port.role).startswith("expert") and port.expert is None
    if axes and is_stack and math.prod(port.type.shape[: axes[0]]) == 1:
        axes = axes[1:]  # The leading axis counts the experts, and has the hidden size by chance.
    return axes[0] if len(axes) == 1 else None


def _stored_shape(signature: Signature, port: Port) -> _StoredShape:
    *experts, outputs, inputs = weight_shape(signature, port) or ()
    hidden = signature.config.hidden_size
    other = outputs * inputs // hidden
    if (axis := hidden_axis(signature, port)) is not None:
        after = math.prod(port.type.shape[axis + 1 :])
    else:
        is_inputs_first = signature.inputs_first and port.role != "embedding"
        is_hidden_first = is_inputs_first != (port.role in OUTPUT_PROJECTIONS)
        after = other if is_hidden_first else 1
    return _StoredShape(math.prod(experts), other // after, hidden, after)


def is_outputs_first(signature: Signature, port: Port) -> bool:
    """Whether the module stores this matrix as [outputs, inputs]."""
    stored = _stored_shape(signature, port)
    return (stored.before if port.role in OUTPUT_PROJECTIONS else stored.after) == 1


def _order(port: Port) -> tuple[int, ...]:
    """The transposition between a `_StoredShape` and [experts, outputs, inputs]. It is its own inverse."""
    return (0, 2, 1, 3) if port.role in OUTPUT_PROJECTIONS else (0, 1, 3, 2)


def model_weights(signature: Signature, arrays: Mapping[Port, AnyArray]) -> dict[str, AnyArray]:
    """The weights among a module's arguments, by name and in the Flax model's shapes.

    They are in float32, with experts stacked and quantised codes scaled. The rows of q and k stay in the module's
    order.
    """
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
    """Expands scales or zeros, given for the matrix, for each output or for each block, to broadcast against it."""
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
    """A module's weight with the rows of q and k in the Flax model's order, in which RoPE turns adjacent pairs."""
    spec = signature.config.weights.get(name)
    if signature.rope_on_halves and spec and spec.rotated_dims:
        return rope.halves_to_pairs(weight, signature.config.head_dim, spec.rotated_dims)
    return weight


def module_weight(signature: Signature, port: Port, weight: np.ndarray) -> np.ndarray:
    """A checkpoint's weight in the layout and type in which the module takes it."""
    may_be_rotated = signature.rope_on_halves and port.role != "head"
    if may_be_rotated and (dims := signature.config.weights[port.weight_name].rotated_dims):
        weight = rope.pairs_to_halves(weight, signature.config.head_dim, dims)
    weight = weight if port.expert is None else weight[port.expert]
    if weight.ndim > 1:
        stored = _stored_shape(signature, port)
        weight = weight.reshape([stored[axis] for axis in _order(port)]).transpose(_order(port))
    return weight.reshape(port.type.shape).astype(port.type.dtype, order="C")
