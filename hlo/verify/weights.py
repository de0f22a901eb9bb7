"""Moves weights between a module that matches and a checkpoint, so that either can be served with the other's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from checkpoints.checkpoint import Checkpoint, StoredTensor
from checkpoints.tokenizer import Tokenizer
from checkpoints.tokenizers.huggingface import read_tokenizer, restore_tokenizer
from hlo.formats.bundle import read_manifest
from hlo.formats.program import Function, Weight
from hlo.verify import probes
from hlo.verify.compare.values import checkpoint_value
from hlo.verify.flax_model import in_model_rows, to_model_order, weight_shape
from hlo.verify.report.record import Report
from hlo.verify.signature import ROPE_ROLES, SCALAR_ROLES, Port, Signature
from model.errors import InputError
from model.weights.formats import FORMATS, Tensor

_POSITIONS = 4096  # A module does not say what context it was trained for.


def own_tokenizer(path: Path) -> Tokenizer:
    """A folder may hold Hugging Face's tokenizer files beside its module."""
    if not path.is_dir():
        return Tokenizer()
    return restore_tokenizer(path, manifest) if (manifest := read_manifest(path)) else read_tokenizer(path)


def own_checkpoint(path: Path, report: Report) -> Checkpoint:
    """From the weights that came with the module."""
    signature, tensors = report.signature, {}
    assert signature
    for index, port in enumerate(signature.arguments):
        if shape := weight_shape(signature, port):
            if not (weight := report.weights.get(index)):
                raise InputError(f"{path} holds no weights; name a checkpoint with --weights")
            tensors[port.name] = _stored(signature, port, shape, weight)
    if not report.has_constants:
        raise InputError(f"{path} does not hold its RoPE frequencies or epsilon; name a checkpoint with --weights")
    manifest = read_manifest(path)
    positions = manifest.max_positions if manifest else max(_POSITIONS, signature.slots)
    return Checkpoint(str(path), replace(signature.config, max_positions=positions), tensors, own_tokenizer(path))


def _stored(signature: Signature, port: Port, shape: tuple[int, ...], weight: Weight) -> StoredTensor:
    if (blocks := weight.blocks) and not signature.stores_inputs_first(port, shape) and blocks.shape == shape:
        return replace(blocks, read=lambda: Tensor(blocks.format, in_model_rows(signature, port, blocks.read().data)))
    format = FORMATS.get(port.type.dtype.name, FORMATS["float32"])

    def read() -> Tensor:
        return Tensor(format, to_model_order(signature, port, weight.read()).astype(format.dtype, order="C"))

    return StoredTensor(port.name, format, shape, read)


def input_ports(function: Function, report: Report) -> dict[str, Port]:
    """What the verifier found each input to be."""
    if function.own_dump or not report.is_bound or not report.signature:
        return {}
    arguments = zip(function.lower(function.example()).arguments, report.signature.arguments, strict=True)
    return {name: port for name, port in arguments if isinstance(name, str)}


def with_checkpoint(function: Function, report: Report, checkpoint: Checkpoint) -> Function:
    """Callers then pass only tokens and positions. Tables are those that the verdict assumed, and caches are empty."""
    signature, defaults = report.signature, {}
    assert signature
    for name, port in input_ports(function, report).items():
        if weight_shape(signature, port):
            defaults[name] = Weight(name, port.type, partial(checkpoint_value, signature, checkpoint, port))
        elif port.role in ("keys", "values", None):
            defaults[name] = Weight.zeros(port.type)
        elif port.role in SCALAR_ROLES or (
            port.role in ("mask", *ROPE_ROLES) and not _follows_positions(signature, port)
        ):
            defaults[name] = Weight(name, port.type, partial(probes.argument, signature, port, probes.Trial(1), None))
    return function.with_defaults(defaults)


def _follows_positions(signature: Signature, port: Port) -> bool:
    if port.role == "rope_frequencies":
        return False
    return signature.is_gathered(
        port.type.shape[-3 if port.role == "rope_cos_sin" else -2] if len(port.type.shape) > 1 else 1
    )
