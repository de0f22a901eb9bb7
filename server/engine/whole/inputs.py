"""The inputs that stand for some padded texts, for a module that is run on the whole of them."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from hlo.compile.incremental.roles import PER_TOKEN, Inputs, cannot_tell
from hlo.formats.inputs import listing
from hlo.formats.program import Slot
from hlo.ir.analyses.inputs import MASK_VALUES, Purpose
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError


def require_texts(inputs: Inputs) -> None:
    """Raises InputError unless each input that has an entry for each token is shaped as the tokens are."""
    shape = inputs.tokens.type.shape

    def fits(slot: Slot, role: str) -> bool:
        if role not in PER_TOKEN or slot.type.shape == shape:
            return True
        may_be_one_row = role == "positions" or len(shape) == 1 or shape[0] in (1, ANY)
        return may_be_one_row and slot.type.shape in (shape[-1:], (1, shape[-1]))

    if not shape:
        raise InputError("it takes one token at a time; export it for a longer text")
    if unknown := [slot for slot, role in inputs.roles.items() if not fits(slot, role)]:
        raise cannot_tell(unknown)


def find_logits(outputs: Sequence[Slot], tokens: Slot) -> Slot:
    fitting = [slot for slot in outputs if slot.type.is_float and slot.type.shape[:-1] == tokens.type.shape]
    if not fitting:
        raise InputError(f"it returns {listing(outputs)}, and not the logits of each of its {tokens.type} tokens")
    return next((slot for slot in fitting if "logits" in slot.name), fitting[0])


def make_inputs(
    roles: Mapping[Slot, str],
    purposes: Mapping[str, Purpose],
    texts: Sequence[list[int]],
    batch: int,
    length: int,
    *,
    padding_id: int = 0,
    token_types: Sequence[list[int]] = (),
) -> dict[str, np.ndarray]:
    """The module's inputs for these texts, padded to `batch` rows of `length` tokens."""
    tokens, (is_token, types) = np.full((batch, length), padding_id), np.zeros((2, batch, length), np.int64)
    for row, text in enumerate(texts):
        tokens[row, : len(text)], is_token[row, : len(text)] = text, 1
    for row, own in enumerate(token_types):
        types[row, : len(own)] = own
    per_token = dict(zip(PER_TOKEN, (tokens, is_token, np.arange(length)), strict=True)) | {"token_types": types}
    arrays = {}
    for slot, role in roles.items():
        # Of the dynamic sizes, the last are the length and the others the batch.
        first = len(slot.type.shape) - {"mask": 2, "start": 0}.get(role, 1)
        dynamic_sizes = [length if axis >= first else 1 for axis in range(len(slot.type.shape))]
        shape = [dynamic_sizes[axis] if size == ANY else size for axis, size in enumerate(slot.type.shape)]
        value = per_token.get(role, np.zeros(()))
        if role in ("mask", "padding_mask"):
            is_seen = np.tri(shape[-2], shape[-1]) if role == "mask" else value
            seen, hidden = purposes[slot.name].mask or MASK_VALUES[role == "mask" and slot.type.is_float]
            # The lowest float hides a score however large that is.
            value = np.where(is_seen, seen, float(jnp.finfo(slot.type.dtype).min) if hidden < 0 else hidden)
        if value.ndim > len(shape):  # The module has no batch axis.
            value = value[0]
        arrays[slot.name] = np.broadcast_to(value, shape).astype(slot.type.dtype)
    return arrays
