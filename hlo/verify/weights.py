"""Moves weights between a module that matches and a checkpoint, so that either can be served with the other's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hlo.formats.bundle import own_tokenizer, read_manifest
from hlo.formats.program import Function, Weight
from hlo.verify.assumed import assumed_value
from hlo.verify.compare.stored import StoredWeight, WeightParts, own_weights
from hlo.verify.compare.values import checkpoint_value
from hlo.verify.flax_model import neutral_weight
from hlo.verify.layouts import in_model_rows, is_outputs_first, is_quantised_type
from hlo.verify.recognise.bind import Binding
from hlo.verify.report.record import Report
from hlo.verify.signature import CACHE_ROLES, ROPE_ROLES, SCALAR_ROLES, Port, Signature
from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import FORMATS, Tensor


def own_checkpoint(path: Path, report: Report, max_context: int | None) -> Checkpoint:
    """A checkpoint made of the weights that came with a verified module.

    It has as many positions as the module shows, unless its config or the user's `max_context` says more.
    """
    assert report.binding
    signature, weights = report.binding.signature, own_weights(report.binding)
    if any(port.is_weight and port.weight_name not in weights for port in signature.arguments):
        raise InputError(f"{path} holds no weights; name a checkpoint with --weights")
    if report.unknown:
        raise InputError(f"{path} does not hold its RoPE frequencies or epsilon; name a checkpoint with --weights")
    tensors = {name: _stored(signature, name, weights.get(name, {})) for name in signature.config.weights}
    manifest = read_manifest(path)
    stated = signature.config.max_positions if report.has_config else manifest and manifest.max_positions
    spec = replace(signature.config, max_positions=max(report.reach, stated or 0, max_context or 0))
    return Checkpoint(str(path), spec, tensors, own_tokenizer(path))


def _stored(signature: Signature, name: str, parts: WeightParts) -> StoredTensor:
    """One weight as a checkpoint holds it. Blocks that are already in a served format are not expanded."""
    shape, format = signature.config.weights[name].shape, FORMATS["float32"]
    if parts:
        port, weight = next(iter(parts.items()))
        if (blocks := weight.blocks) and blocks.shape == shape and is_outputs_first(signature, port):

            def read_blocks() -> Tensor:
                return Tensor(blocks.format, in_model_rows(signature, name, blocks.read().data))

            return replace(blocks, read=read_blocks)
        if not any(each.part for each in parts):
            format = FORMATS.get(port.type.dtype.name, format)

    def read() -> Tensor:
        values = StoredWeight.of(signature, parts).values if parts else neutral_weight(signature.config, name)
        return Tensor(format, values.astype(format.dtype, order="C"))

    return StoredTensor(name, format, shape, read)


def _inputs(function: Function, binding: Binding | None) -> dict[str, list[int]]:
    """For each of the function's inputs, the arguments of the plain graph that it holds."""
    if function.own_dump or not binding:
        return {}
    names, found = function.lower(function.example()).arguments, dict[str, list[int]]()
    for index, part in enumerate(binding.plain.arguments):
        if part.whole < len(names) and isinstance(name := names[part.whole], str):
            found.setdefault(name, []).append(index)
    return found


def input_ports(function: Function, report: Report) -> dict[str, Port]:
    """What the verifier found each input to be."""
    ports = report.binding.signature.arguments if report.binding else ()
    return {name: ports[indices[0]] for name, indices in _inputs(function, report.binding).items()}


def with_checkpoint(function: Function, report: Report, checkpoint: Checkpoint) -> Function:
    """The function with defaults for all but its tokens and positions.

    Weights come from the checkpoint, tables are those that the verdict assumed, and caches are empty.
    """
    binding = report.binding
    assert binding
    signature, defaults = binding.signature, {}
    types = {slot.name: slot.type for slot in function.inputs if slot.type.is_static}

    def value(name: str, indices: list[int]) -> np.ndarray:
        whole = np.zeros(*types[name])
        for index in indices:
            part, port = binding.plain.arguments[index], signature.arguments[index]
            where = np.ix_(*part.indices(whole.shape)) if part.bands else ...
            if port.is_weight:
                whole[where] = checkpoint_value(signature, checkpoint, port)
            else:
                whole[where] = assumed_value(signature, port)
        return whole

    for name, indices in _inputs(function, binding).items():
        port = signature.arguments[indices[0]]
        is_table = port.role in ("mask", *ROPE_ROLES) and not signature.is_gathered(signature.rows(port))
        is_float_weight = port.is_weight and not port.part and not is_quantised_type(port.type)
        if name not in types:
            continue
        if port.role in (*CACHE_ROLES, None):
            defaults[name] = Weight.zeros(types[name])
        elif is_table or port.role in SCALAR_ROLES or is_float_weight:
            defaults[name] = Weight(name, types[name], partial(value, name, indices))
    return function.with_defaults(defaults)
