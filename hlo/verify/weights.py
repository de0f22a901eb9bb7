"""Moves weights between a module that matches and a checkpoint, so that either can be served with the other's."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from checkpoints.checkpoint import Checkpoint, StoredTensor
from checkpoints.tokenizer import Tokenizer
from checkpoints.tokenizers.huggingface import read_tokenizer, restore_tokenizer
from hlo.formats.bundle import read_manifest
from hlo.formats.program import Function, Weight
from hlo.verify import probes
from hlo.verify.compare.stored import Parts, Stored, own_weights
from hlo.verify.compare.values import checkpoint_value
from hlo.verify.flax_model import neutral_weight
from hlo.verify.layouts import in_model_rows, is_codes, is_outputs_first
from hlo.verify.recognise.bind import Binding
from hlo.verify.report.record import Report
from hlo.verify.signature import CACHE_ROLES, ROPE_ROLES, SCALAR_ROLES, Port, Signature
from model.errors import InputError
from model.weights.formats import FORMATS, Tensor

logger = logging.getLogger("hloserve")

_POSITIONS = 4096  # A module does not say what context it was trained for.


def own_tokenizer(path: Path) -> Tokenizer:
    """A folder may hold Hugging Face's tokenizer files beside its module."""
    if not path.is_dir():
        return Tokenizer()
    return restore_tokenizer(path, manifest) if (manifest := read_manifest(path)) else read_tokenizer(path)


def own_checkpoint(path: Path, report: Report) -> Checkpoint:
    """From the weights that came with the module."""
    assert report.binding
    signature, weights = report.binding.signature, own_weights(report.binding)
    if any(port.is_weight and port.weight_name not in weights for port in signature.arguments):
        raise InputError(f"{path} holds no weights; name a checkpoint with --weights")
    if report.unknown:
        raise InputError(f"{path} does not hold its RoPE frequencies or epsilon; name a checkpoint with --weights")
    tensors = {name: _stored(signature, name, weights.get(name, {})) for name in signature.config.weights}
    spec, reach = signature.config, signature.starts[-1] + signature.length
    if manifest := read_manifest(path):
        spec = replace(spec, max_positions=manifest.max_positions)
    elif not report.has_config:
        spec = replace(spec, max_positions=max(_POSITIONS, reach))
        unseen = "a sliding window or " if any(each.role == "reach" for each in report.assumed) else ""
        logger.warning(
            "%s shows the model only up to %d tokens. Longer texts are served on the assumption that it has no %s"
            "change of RoPE beyond that. Put its config.json beside the module, or pass --weights or --max-context.",
            *(path, reach, unseen.removeprefix("a ")),
        )
    return Checkpoint(str(path), spec, tensors, own_tokenizer(path))


def _stored(signature: Signature, name: str, parts: Parts) -> StoredTensor:
    shape, (port, weight) = signature.config.weights[name].shape, next(iter(parts.items()), (None, None))
    if port and weight and (blocks := weight.blocks) and blocks.shape == shape and is_outputs_first(signature, port):
        return replace(blocks, read=lambda: Tensor(blocks.format, in_model_rows(signature, name, blocks.read().data)))
    format = FORMATS.get(port.type.dtype.name if port and not any(x.part for x in parts) else "", FORMATS["float32"])

    def read() -> Tensor:
        values = Stored.of(signature, parts).values if parts else neutral_weight(signature.config, name)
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
    """Callers then pass only tokens and positions. Tables are those that the verdict assumed, and caches are empty."""
    binding = report.binding
    assert binding
    signature, defaults = binding.signature, {}
    types = {slot.name: slot.type for slot in function.inputs if slot.type.is_static}

    def value(name: str, indices: list[int]) -> np.ndarray:
        whole = np.zeros(*types[name])
        for part, port in ((binding.plain.arguments[index], signature.arguments[index]) for index in indices):
            own = (
                checkpoint_value(signature, checkpoint, port)
                if port.is_weight
                else probes.argument(signature, port, probes.Trial(1))
            )
            whole[np.ix_(*part.indices(whole.shape)) if part.cuts else ...] = own
        return whole

    for name, indices in _inputs(function, binding).items():
        port = signature.arguments[indices[0]]
        is_table = port.role in ("mask", *ROPE_ROLES) and not signature.is_gathered(signature.rows(port))
        if name not in types:
            continue
        if port.role in (*CACHE_ROLES, None):
            defaults[name] = Weight.zeros(types[name])
        elif is_table or port.role in SCALAR_ROLES or (port.is_weight and not port.part and not is_codes(port.type)):
            defaults[name] = Weight(name, types[name], partial(value, name, indices))
    return function.with_defaults(defaults)
