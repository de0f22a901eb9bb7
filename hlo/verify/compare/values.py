"""Holds a verified module against real values: those that came with it, and those of a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from checkpoints.checkpoint import Checkpoint, StoredTensor
from hlo.formats.program import Weight, ZeroWeight
from hlo.verify import probes
from hlo.verify.compare.stored import Stored, is_same_weight
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.flax_model import to_module_order, weight_shape
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.constants import shortest
from hlo.verify.report.assumptions import Assumption
from hlo.verify.report.record import Report
from hlo.verify.signature import ROPE_ROLES, SCALAR_ROLES, Port, Signature
from model import rope
from model.spec import ModelSpec, Rope, beyond_plain, plain_arguments

_HIDES = -1e4  # A score this much lower gets no weight at all.


def check_zero_biases(zeros: Sequence[ZeroWeight], binding: Binding, report: Report) -> None:
    for name, line, weight in zeros:
        if not weight.missing and weight.read().any():
            place = next((place for node, place in binding.places.items() if node.line == line), None)
            part, layer = (place.part, place.block.layer) if place else ("weights", None)
            message = f"the bias {name} is not zero, and a Llama has none here"
            raise MismatchError(Finding(message=message, part=part, layer=layer, line=line))
    sentence = (
        f"the biases that the converter adds to its linears are zero ({', '.join(each.name for each in zeros[:4])})"
    )
    if any(each.weight.missing for each in zeros):
        report.assumed.append(Assumption("zeros", [], sentence))
    elif zeros:
        report.settled.append(f"by its own values, {sentence}")


def check_values(signature: Signature, checkpoint: Checkpoint | None, report: Report) -> Signature:
    """Returns the signature with the constants that were open, and moves what is now known out of the assumptions."""
    values = {index: weight for index, weight in report.weights.items() if signature.arguments[index].role}
    config = _own_constants(signature, values)
    known = {signature.arguments[index].role for index in values}
    if checkpoint:
        _check_fit(signature, checkpoint)
        config = _constants_in_checkpoint(signature, config, checkpoint.spec, known)
        _check_weights(signature, values, checkpoint)
        report.settled.append(f"the sizes, epsilon and every weight's shape are those of {checkpoint.name}")
    arguments = tuple(
        replace(port, value=config.norm_eps) if port.role == "epsilon" else port for port in signature.arguments
    )
    signature = replace(signature, config=config, arguments=arguments)

    for index, value in values.items():
        port = signature.arguments[index]
        if port.role in ("mask", "padding_mask", *ROPE_ROLES, *SCALAR_ROLES) and not _is_as_assumed(
            signature, port, value.read()
        ):
            sentence = next(each.sentence for each in report.assumed if each.role == port.role)
            part = "RoPE" if port.role in ROPE_ROLES else "scores"
            raise MismatchError(Finding(message=f"its own argument {index} breaks this: {sentence}", part=part))

    rotary = f"RoPE has base {config.ropes[0].theta:g}" + ", with scaled frequencies" * bool(config.ropes[0].stretch)
    for assumption in list(report.assumed):
        fact = (
            rotary
            if assumption.role in ROPE_ROLES
            else f"epsilon is {config.norm_eps:g}"
            if assumption.role == "epsilon"
            else None
        )
        if assumption.arguments and all(index in values for index in assumption.arguments):
            report.settled.append(f"by its own values, {assumption._replace(sentence=fact or assumption.sentence)}")
        elif checkpoint and fact:
            report.settled.append(f"by the checkpoint, {assumption._replace(sentence=fact)}")
        else:
            continue
        report.assumed.remove(assumption)
    report.has_constants = bool(checkpoint) or not any(each.role in ("epsilon", *ROPE_ROLES) for each in report.assumed)
    return signature


def checkpoint_value(signature: Signature, checkpoint: Checkpoint, port: Port) -> np.ndarray:
    return to_module_order(signature, port, _stored(checkpoint, port).floats())


def _stored(checkpoint: Checkpoint, port: Port) -> StoredTensor:
    return checkpoint.tensors["embedding" if port.role == "head" and checkpoint.spec.tied_embeddings else port.name]


def _mismatch(message: str, layer: int | None = None) -> MismatchError:
    return MismatchError(Finding(message=message, part="weights", layer=layer))


def _check_fit(signature: Signature, checkpoint: Checkpoint) -> None:
    if unlike := beyond_plain(checkpoint.spec, signature.slots):
        raise _mismatch(f"the module is a Llama, but {checkpoint.name} differs from one in {', '.join(unlike)}")
    own, theirs = plain_arguments(signature.config), plain_arguments(checkpoint.spec)
    for name, (shape, *_) in signature.config.weights.items():
        stored = checkpoint.tensors.get(name)
        if stored and stored.shape != shape:
            raise _mismatch(f"{stored.stored_name} has shape {list(stored.shape)}, but the module needs {list(shape)}")
    for key in ("layers", "heads", "kv_heads", "qkv_bias", *["tied_embeddings"] * own["tied_embeddings"]):
        if own[key] != theirs[key]:
            raise _mismatch(f"{key} is {own[key]} in the module, but {theirs[key]} in {checkpoint.name}")


def _check_weights(signature: Signature, values: Mapping[int, Weight], checkpoint: Checkpoint) -> None:
    for index, value in values.items():
        port = signature.arguments[index]
        if weight_shape(signature, port):
            stored = _stored(checkpoint, port)
            dtype = np.dtype(np.float32) if stored.format.is_quantised else stored.format.dtype
            if not is_same_weight(
                Stored.of(signature, port, value), Stored(stored.floats(), dtype, stored.format.bits)
            ):
                raise _mismatch(f"its own {port.name} (argument {index}) is not {stored.stored_name}", port.layer)


def _constants_in_checkpoint(signature: Signature, own: ModelSpec, theirs: ModelSpec, known: set) -> ModelSpec:
    # A module that is stored in 16 bits has rounded it.
    rounded = np.array(theirs.norm_eps, signature.find("embedding")[0].type.dtype)
    is_same = np.isclose(own.norm_eps, [theirs.norm_eps, float(rounded)], 1e-4, 0).any()
    if (not signature.find("epsilon") or "epsilon" in known) and not is_same:
        raise _mismatch(f"epsilon is {own.norm_eps:g} in the module, but {theirs.norm_eps:g} in the checkpoint")
    has_rope = not signature.find(*ROPE_ROLES) or not known.isdisjoint(ROPE_ROLES)
    if has_rope and not np.allclose(rope.frequencies(own.ropes[0]), rope.frequencies(theirs.ropes[0]), 1e-4, 0):
        raise _mismatch(
            f"the RoPE frequencies differ: their base is {own.ropes[0].theta:g} in the module "
            f"and {theirs.ropes[0].theta:g} in the checkpoint"
        )
    return replace(own, norm_eps=theirs.norm_eps).with_layers(rope=theirs.ropes[0])


def _own_constants(signature: Signature, values: Mapping[int, Weight]) -> ModelSpec:
    config, pairs = signature.config, signature.config.head_dim // 2
    by_role = {signature.arguments[index].role: value for index, value in values.items()}
    if "epsilon" in by_role:
        config = replace(config, norm_eps=shortest(by_role["epsilon"].read().item(), 1e-6))
    role = next((role for role in ROPE_ROLES if role in by_role and role != "rope_cos"), None)
    if not role or pairs == 1:
        return config
    table = by_role[role].read()
    if role == "rope_frequencies":
        frequencies = table.ravel()
    else:  # Row 1 holds each frequency's sine. None is above 1 radian, so the sine tells it.
        sines = table.imag if role == "rope_table" else table[..., 1] if role == "rope_cos_sin" else table
        row = sines.reshape(-1, sines.shape[-1])[:2][-1].astype(float)
        frequencies = np.arcsin(np.clip(row[:pairs] if signature.halves or len(row) == pairs else row[::2], -1, 1))
    if not ((frequencies > 0) & (frequencies < np.inf)).all():
        return config
    precision = 4 * float(jnp.finfo(table.dtype).eps)
    theta = shortest(float(frequencies[0] / frequencies[1]) ** pairs, max(1e-4, pairs * precision))
    plain = Rope(dims=config.head_dim, theta=theta)
    stretch = rope.frequencies(plain) / frequencies.astype(float)
    is_plain = np.allclose(stretch, 1, max(1e-5, precision), 0)
    return config.with_layers(rope=plain if is_plain else replace(plain, stretch=tuple(stretch.tolist())))


def _is_as_assumed(signature: Signature, port: Port, value: np.ndarray) -> bool:
    assumed = probes.argument(signature, port, probes.Trial(1), None)
    if port.role == "index_wrap":
        return True
    if port.role in ("mask", "mask_closed") and port.type.is_float:
        return bool(np.where(assumed == 0, value == 0, value <= _HIDES).all())
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return bool((value == assumed).all())
    rounding = 4 * float(jnp.finfo(value.dtype).eps)
    if port.role in SCALAR_ROLES or port.role == "rope_frequencies":
        return bool(np.allclose(value, assumed, max(1e-5, rounding), 0))
    positions = np.arange(value.size) // (signature.config.head_dim // 2)  # An angle's error grows with its position.
    return bool((np.abs(value - assumed).ravel() <= max(1e-5, rounding) * (1 + positions / 8)).all())
