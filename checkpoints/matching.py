"""Finds a model's weights among the tensors of a file, which may fuse them, stack them or reorder their rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.errors import InputError
from hloserve.model.families.family import WeightNames
from hloserve.model.rope import halves_to_pairs
from hloserve.model.spec import ModelSpec, Shape, WeightSpec, split_name
from hloserve.model.weights.formats import Tensor


def name_in_file(name: str, names: WeightNames) -> str:
    """The first name that a format has for a weight of `ModelSpec.weights`."""
    return names_in_file(name, names)[0]


def names_in_file(name: str, names: WeightNames) -> list[str]:
    role, layer = split_name(name)
    return [option.replace("{layer}", str(layer)) for option in names[role]]


def match_tensors(spec: ModelSpec, found: Mapping[str, StoredTensor], names: WeightNames) -> dict[str, StoredTensor]:
    """Picks exactly the model's weights out of `found`."""
    held: dict[str, list[str]] = defaultdict(list)  # The weights under each stored name.
    for name in spec.weights:
        options = names_in_file(name, names)
        held[next((each for each in options if each.format(expert=0) in found), options[0])].append(name)

    tensors, left = {}, dict(found)
    for stored_name, members in held.items():
        shapes = [spec.weights[name].shape for name in members]
        axis = max(0, len(shapes[0]) - 2)  # That of the rows.
        fused = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
        if "{expert}" in stored_name:
            whole = _stacked(
                [take_tensor(left, stored_name.format(expert=each), fused[1:]) for each in range(fused[0])]
            )
        else:
            whole = take_tensor(left, stored_name, fused)
        first = 0
        for name, shape in zip(members, shapes, strict=True):
            tensors[name] = whole if shape == fused else _rows(whole, shape, axis, first)
            first += shape[axis]
    _refuse_leftovers(left)
    return {name: tensors[name] for name in spec.weights}


def join_tensors(
    weights: Mapping[str, WeightSpec], found: Mapping[str, StoredTensor], names: WeightNames
) -> dict[str, StoredTensor]:
    """Matches weights to tensors like `match_tensors`, but a weight with several names joins them by rows."""
    tensors, left = {}, dict(found)
    for name, (shape, *_) in weights.items():
        stored_names = names_in_file(name, names)
        parts = [take_tensor(left, each, (shape[0] // len(stored_names), *shape[1:])) for each in stored_names]
        tensors[name] = _joined(parts, shape) if len(parts) > 1 else parts[0]
    _refuse_leftovers(left)
    return tensors


def pair_order(spec: ModelSpec, dims: int) -> np.ndarray:
    """The rows of a head whose RoPE turns two halves of its first `dims`, in the order that turns adjacent pairs."""
    return halves_to_pairs(np.arange(spec.head_dim), spec.head_dim, dims)


def rotate_pairs(spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors with the rows of q and k reordered as they are read, for formats whose RoPE turns two halves."""

    def reordered(stored: StoredTensor, dims: int) -> StoredTensor:
        head = pair_order(spec, dims)

        def read() -> Tensor:
            data = stored.read().data
            return Tensor(stored.format, data.reshape(-1, spec.head_dim, *data.shape[1:])[:, head].reshape(data.shape))

        return replace(stored, read=read)

    return {
        name: reordered(stored, dims) if (dims := spec.weights[name].rotated_dims) else stored
        for name, stored in tensors.items()
    }


def take_tensor(left: dict[str, StoredTensor], stored_name: str, shape: Shape) -> StoredTensor:
    """Removes it from those that are left."""
    if not (stored := left.pop(stored_name, None)):
        raise InputError(f"the tensor {stored_name} is missing")
    if stored.shape != shape:
        raise InputError(
            f"the tensor {stored_name} has shape {list(stored.shape)}, but the configuration needs {list(shape)}"
        )
    return stored


def _refuse_leftovers(left: Mapping[str, StoredTensor]) -> None:
    if left:
        raise InputError(f"{len(left)} tensor(s) have no place in this model, such as {next(iter(left))}")


def _joined(parts: list[StoredTensor], shape: Shape) -> StoredTensor:
    stack = _stacked(parts)
    return replace(stack, shape=shape, read=lambda: Tensor(stack.format, stack.read().data.reshape(shape)))


def _stacked(parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    if odd := next((part for part in parts if part.format != first.format), None):
        raise InputError(f"{odd.stored_name} is {odd.format.name}, but {first.stored_name} is {first.format.name}")
    return replace(
        first,
        shape=(len(parts), *first.shape),
        read=lambda: Tensor(first.format, np.stack([part.read().data for part in parts])),
    )


def _rows(whole: StoredTensor, shape: Shape, axis: int, first: int) -> StoredTensor:
    index = (slice(None),) * axis + (slice(first, first + shape[axis]),)
    return replace(whole, shape=shape, read=lambda: Tensor(whole.format, whole.read().data[index].copy()))
