"""Checks a verified module's own values: its tables against what was assumed, and its weights against a checkpoint."""

from collections.abc import Sequence

import numpy as np

from hlo.formats.program import ZeroWeight
from hlo.verify.assumed import is_as_assumed
from hlo.verify.compare.stored import StoredWeight, is_same_weight, own_weights
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.layouts import module_weight
from hlo.verify.recognise.bind import Binding
from hlo.verify.report.assumptions import Assumption, describe_port
from hlo.verify.report.record import Report
from hlo.verify.signature import ROPE_ROLES, SCALAR_ROLES, Port, Signature
from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor


def check_zero_biases(zeros: Sequence[ZeroWeight], binding: Binding, report: Report) -> None:
    """Checks that the biases which a converter added, and the model lacks, are zero."""
    for name, line, weight in zeros:
        if not weight.missing and weight.read().any():
            place = next((place for node, place in binding.places.items() if node.line == line), None)
            part, layer = (place.part, place.block.layer) if place else ("weights", None)
            message = f"the bias {name} is not zero, and the model has none here"
            raise MismatchError(Finding(message=message, part=part, layer=layer, line=line))
    names = ", ".join(each.name for each in zeros[:4])
    sentence = f"the biases that the converter adds to its linears are zero ({names})"
    if any(each.weight.missing for each in zeros):
        report.assumed.append(Assumption("zeros", [], sentence))
    elif zeros:
        report.settled.append(f"by its own values, {sentence}")


def check_tables(binding: Binding) -> None:
    """The masks, RoPE tables and scalars that came with the module must be those that it was compared with."""
    signature = binding.signature
    for index, value in binding.weights.items():
        port = signature.arguments[index]
        is_table = port.role in ("mask", "padding_mask", *ROPE_ROLES, *SCALAR_ROLES)
        if is_table and not is_as_assumed(signature, port, value.read()):
            message = f"its own {binding.plain.describe(index)} breaks this: {describe_port(signature, port, True)}"
            parts = {"epsilon": "norm"} | dict.fromkeys(ROPE_ROLES, "RoPE")
            raise MismatchError(Finding(message=message, part=parts.get(str(port.role), "scores")))


def check_weights(binding: Binding, checkpoint: Checkpoint) -> None:
    """Raises MismatchError if a weight that came with the module is not the checkpoint's."""
    for name, parts in own_weights(binding).items():
        stored = _stored(checkpoint, name)
        dtype = np.dtype(np.float32) if stored.format.is_quantised else stored.format.dtype
        if not is_same_weight(
            StoredWeight.of(binding.signature, parts), StoredWeight(stored.floats(), dtype, stored.format.bits)
        ):
            port = next(iter(parts))
            where = binding.plain.describe(binding.signature.arguments.index(port))
            message = f"its own {name}, {where}, is not {stored.stored_name}"
            raise MismatchError(Finding(message=message, part="weights", layer=port.layer))


def checkpoint_value(signature: Signature, checkpoint: Checkpoint, port: Port) -> np.ndarray:
    """The checkpoint's weight for this argument, as the module takes it."""
    return module_weight(signature, port, _stored(checkpoint, port.weight_name).floats())


def _stored(checkpoint: Checkpoint, name: str) -> StoredTensor:
    return checkpoint.tensors["embedding" if name == "head" and checkpoint.spec.tied_embeddings else name]
