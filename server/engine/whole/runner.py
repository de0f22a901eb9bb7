"""Generates with any module that maps token ids to logits, by running it again on the whole text for each token."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hlo.compile.incremental.roles import Inputs
from hlo.run.model import Model
from hloserve.model.device_sampling import Draw
from hloserve.model.paging import Limits, pages_for
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.runners.runner import Facts, Launched, Runner
from server.engine.scheduling.scheduler import Chunk
from server.engine.speculation.lookup import MAX_DRAFT
from server.engine.whole.checks import check_language_model
from server.engine.whole.texts import TextModule

logger = logging.getLogger("hloserve")


class ModuleRunner:
    """A runner without a KV cache."""

    chooses_tokens = False
    draft: Runner | None = None

    def __init__(self, model: Model, inputs: Inputs, options: Options, device: str, *, is_forced: bool) -> None:
        self._module = module = TextModule(model, inputs, options.max_context)
        vocabulary = check_language_model(module, is_forced=is_forced, is_asked=bool(options.max_context))
        logger.info(
            "Its inputs are taken to be: %s",
            ", ".join(f"{slot.name} {role}" for slot, role in module.roles.items() if role != "cache"),
        )
        self.roles, self.has_settled_roles = module.roles, bool(inputs.guessed) and not is_forced
        context = module.context
        batch = options.max_batch or DEFAULT_BATCH
        rows = batch + MAX_DRAFT + 1
        # Nothing is cached, so the scheduler is given pages and tokens enough never to hold a request back.
        self.limits = Limits(
            vocabulary=vocabulary,
            max_batch=batch,
            max_context=context,
            pages=batch * (pages_for(context) + 1),
            step_tokens=batch * context,
            step_logits=rows,
        )
        self.facts = Facts(device, "the module itself", module.logits.type.dtype.name, "no cache")

    def recover(self) -> None:
        pass

    def choose(self, step: Launched, draws: Mapping[int, Draw]) -> None:
        raise TypeError("a module's tokens are chosen on the host")

    def launch(self, chunks: Sequence[Chunk]) -> Launched:
        """Runs the module on each text. Texts share a run only if each would be padded to the same length alone."""
        groups, found = defaultdict(list), {}
        for chunk in chunks:
            if chunk.logits:
                groups[self._module.padded(chunk.end)].append(chunk)
        size = self._module.batch
        for part in (group[start : start + size] for group in groups.values() for start in range(0, len(group), size)):
            texts = [chunk.sequence.tokens[: chunk.start] + chunk.tokens for chunk in part]
            for chunk, logits in zip(part, self._module(texts), strict=True):
                found[chunk.sequence] = logits[chunk.end - chunk.logits : chunk.end].astype(np.float32)
        rows = [found[chunk.sequence] for chunk in chunks if chunk.logits]
        return Launched(chunks, np.concatenate(rows) if rows else np.zeros(0))
