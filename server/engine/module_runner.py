"""Generates with any module that maps token ids to logits, by running it again on the whole text for each token."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from hlo.program import Slot
from hlo.run.arrays import disagreement
from hlo.run.executable import listing
from hlo.run.model import Model
from hlo.signature import Port
from hlo.tensors import ANY
from model.errors import InputError
from model.paging import Limits, pages_for
from server.engine.lookup import MAX_DRAFT
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.runner import Facts, Launched
from server.engine.scheduler import Chunk

logger = logging.getLogger("hloserve")

_DYNAMIC_CONTEXT, _SHORTEST = 512, 16
_FILLED = ("tokens", "positions", "padding_mask", "mask")  # Inputs of any other role are zeros.
_BY_NAME = {"mask": "padding_mask", "type": "zeros", "pos": "positions", "start": "zeros", "ids": "tokens"}


class ModuleRunner:
    """`ports` has what the verifier found the inputs to be, if it got that far."""

    chooses_tokens = False

    def __init__(self, model: Model, ports: Mapping[str, Port], options: Options, device: str) -> None:
        self._model, self._roles = model, _find_roles(model.required(), ports)
        tokens = next(slot for slot, role in self._roles.items() if role == "tokens")
        self._batch, self._length = (1, *tokens.type.shape)[-2:]
        self._logits = _find_logits(model.outputs, tokens)
        longest = max(model.buckets.executables) if model.buckets else self._length
        if (options.max_context or 0) > longest != ANY:
            raise InputError(f"max_context is {options.max_context}, but the module takes {longest} tokens")
        self._context = context = options.max_context or (_DYNAMIC_CONTEXT if longest == ANY else longest)
        if context < 2:
            raise InputError("it takes one token at a time; export it for a longer text")
        logger.info(
            "Its inputs are taken to be: %s",
            ", ".join(f"{slot.name} {role}" for slot, role in self._roles.items() if role != "zeros"),
        )

        (alone,), (followed,) = self._forward([[1]]), self._forward([[1, 1]])
        if disagreement({"": alone[0]}, {"": followed[0]}) > 0.01:
            raise InputError("a token's logits depend on the tokens after it, so it is not a causal language model")
        batch, rows = options.max_batch or DEFAULT_BATCH, (options.max_batch or DEFAULT_BATCH) + MAX_DRAFT + 1
        self.limits = Limits(alone.shape[-1], batch, context, batch * (pages_for(context) + 1), batch * context, rows)
        self.facts = Facts(device, "the module itself", self._logits.type.dtype.name, "no cache")

    def recover(self) -> None:
        pass

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        """Texts share a run only if each would be padded to the same length alone."""
        groups, found = defaultdict(list), {}
        for chunk in chunks:
            if chunk.logits:
                groups[self._padded(chunk.end)].append(chunk)
        size = max(self._batch, 1)
        for part in (group[start : start + size] for group in groups.values() for start in range(0, len(group), size)):
            texts = [chunk.sequence.tokens[: chunk.start] + chunk.tokens for chunk in part]
            for chunk, logits in zip(part, self._forward(texts), strict=True):
                found[chunk.sequence] = logits[chunk.end - chunk.logits : chunk.end].astype(np.float32)
        rows = [found[chunk.sequence] for chunk in chunks if chunk.logits]
        return Launched(chunks, np.concatenate(rows) if rows else np.zeros(0))

    def _padded(self, length: int) -> int:
        if self._model.buckets:
            return min(size for size in self._model.buckets.executables if size >= length)
        return (
            self._length if self._length != ANY else min(self._context, max(_SHORTEST, 1 << (length - 1).bit_length()))
        )

    def _forward(self, texts: list[list[int]]) -> np.ndarray:
        """[texts, length, vocabulary]"""
        length = self._padded(max(map(len, texts)))
        tokens, is_token = (np.zeros((max(self._batch, 1), length), np.int64) for _ in range(2))
        for row, text in enumerate(texts):
            tokens[row, : len(text)], is_token[row, : len(text)] = text, 1
        arrays = {}
        for slot, role in self._roles.items():
            shape, dtype = slot.type
            by_length = 2 if role == "mask" else 1
            shape = tuple(
                size if size != ANY else length if axis >= len(shape) - by_length and role != "start" else 1
                for axis, size in enumerate(shape)
            )
            if role == "mask":
                is_visible = np.tri(shape[-2], shape[-1]) > 0
                value = np.where(is_visible, 0, float(jnp.finfo(dtype).min)) if slot.type.is_float else is_visible
            else:
                value = {"tokens": tokens, "padding_mask": is_token, "positions": np.arange(length)}.get(
                    role, np.zeros(())
                )
            arrays[slot.name] = np.broadcast_to(value[0] if value.ndim > len(shape) else value, shape).astype(dtype)
        logits = np.asarray(self._model(arrays).outputs[self._logits.name])
        return logits.reshape(-1, length, logits.shape[-1])[: len(texts)]


def _find_roles(slots: Sequence[Slot], ports: Mapping[str, Port]) -> dict[Slot, str]:
    """Unnamed matrices of integers are taken in the order of transformers: ids, attention mask, positions."""
    roles: dict[Slot, str] = {}
    for slot in slots:
        known = ports[slot.name].role if slot.name in ports else None
        named = next((role for word, role in _BY_NAME.items() if word in slot.name.lower()), None)
        if known in (*_FILLED, "start", "keys", "values"):
            roles[slot] = str(known)
        elif named == "padding_mask" and len(slot.type.shape) > 2:
            roles[slot] = "mask"
        elif named and (named == "padding_mask" or slot.type.is_integer):
            roles[slot] = named
    for slot in (slot for slot in slots if slot not in roles and slot.type.is_integer and not ports):
        order = {1: ("tokens", "positions"), 2: ("tokens", "padding_mask", "positions")}.get(len(slot.type.shape), ())
        roles[slot] = (
            next((role for role in order if role not in roles.values()), "start")
            if slot.type.size > 1 or not slot.type.is_static
            else "start"
        )
    tokens = next((slot for slot, role in roles.items() if role == "tokens" and len(slot.type.shape) in (1, 2)), None)
    if not tokens:
        raise InputError("it takes no token ids")
    length = tokens.type.shape[-1]
    misfits = [
        slot
        for slot, role in roles.items()
        if role in _FILLED[:3] and slot.type.shape not in ((length,), (1, length), tokens.type.shape)
    ]
    if unknown := [slot for slot in slots if slot not in roles] + misfits:
        raise InputError(f"what to pass as {listing(unknown)} cannot be told; give values with --inputs or --weights")
    return roles


def _find_logits(outputs: Sequence[Slot], tokens: Slot) -> Slot:
    fitting = [slot for slot in outputs if slot.type.is_float and slot.type.shape[:-1] == tokens.type.shape]
    if not fitting:
        raise InputError(f"it returns {listing(outputs)}, and not the logits of each of its {tokens.type} tokens")
    return next((slot for slot in fitting if "logits" in slot.name), fitting[0])
