"""Generates with any module that maps token ids to logits, by running it again on the whole text for each token."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hlo.ir.error import relative_error
from hlo.ir.tensors import ANY
from hlo.run.model import Model
from hlo.verify.signature import Port
from model.device_sampling import Draw
from model.errors import InputError
from model.paging import Limits, pages_for
from server.engine.lookup import MAX_DRAFT
from server.engine.module_inputs import find_logits, find_roles, length_range, make_inputs
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.runner import Facts, Launched, Runner
from server.engine.scheduler import Chunk

logger = logging.getLogger("hloserve")

_DYNAMIC_CONTEXT, _SHORTEST = 512, 16


class ModuleRunner:
    """A runner without a KV cache. `ports` has what the verifier found the inputs to be, if it got that far."""

    chooses_tokens = False
    draft: Runner | None = None

    def __init__(self, model: Model, ports: Mapping[str, Port], options: Options, device: str) -> None:
        self._model, self._roles = model, find_roles(model.required(), ports)
        tokens = next(slot for slot, role in self._roles.items() if role == "tokens")
        self._batch, self._length = (1, *tokens.type.shape)[-2:]
        self._logits = find_logits(model.outputs, tokens)
        self._shortest, longest = length_range(self._roles, model.executables[0].function.ranges)
        if model.buckets or self._length != ANY:
            longest = max(model.buckets.executables) if model.buckets else self._length
        if longest != ANY and (options.max_context or 0) > longest:
            raise InputError(f"max_context is {options.max_context}, but the module takes {longest} tokens")
        self._context = context = options.max_context or (_DYNAMIC_CONTEXT if longest == ANY else longest)
        if context < 2:
            raise InputError("it takes one token at a time; export it for a longer text")
        logger.info(
            "Its inputs are taken to be: %s",
            ", ".join(f"{slot.name} {role}" for slot, role in self._roles.items() if role not in ("keys", "values")),
        )

        (alone,), (followed,) = self._forward([[1]]), self._forward([[1, 2]])
        if relative_error(followed[0], alone[0]) > 0.01:
            raise InputError("a token's logits depend on the tokens after it, so it is not a causal language model")
        batch = options.max_batch or DEFAULT_BATCH
        rows = batch + MAX_DRAFT + 1
        # Nothing is cached, so the scheduler is given pages and tokens enough never to hold a request back.
        self.limits = Limits(
            vocabulary=alone.shape[-1],
            max_batch=batch,
            max_context=context,
            pages=batch * (pages_for(context) + 1),
            step_tokens=batch * context,
            step_logits=rows,
        )
        self.facts = Facts(device, "the module itself", self._logits.type.dtype.name, "no cache")

    def recover(self) -> None:
        pass

    def choose(self, step: Launched, draws: Mapping[int, Draw]) -> None:
        raise TypeError("a module's tokens are chosen on the host")

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        """Runs the module on each text. Texts share a run only if each would be padded to the same length alone."""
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
        if self._length != ANY:
            return self._length
        power_of_two = max(_SHORTEST, 1 << (length - 1).bit_length())
        return max(self._shortest, min(self._context, power_of_two))

    def _forward(self, texts: list[list[int]]) -> np.ndarray:
        """The logits, [texts, length, vocabulary]."""
        length = self._padded(max(map(len, texts)))
        arrays = make_inputs(self._roles, texts, max(self._batch, 1), length)
        logits = np.asarray(self._model(arrays).outputs[self._logits.name])
        return logits.reshape(-1, length, logits.shape[-1])[: len(texts)]
