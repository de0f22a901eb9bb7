"""An embedding model or a reranker, as the HTTP routes see it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hloserve.checkpoints.checkpoint import EncoderCheckpoint
from hloserve.model.pooling import normalise
from server.encoders.loop import EncoderLoop
from server.encoders.plan import EncoderPlan
from server.encoders.texts import TextReader
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.scheduling.timeshare import Timeshare


class ServedEncoder:
    def __init__(
        self, checkpoint: EncoderCheckpoint, plan: EncoderPlan, device: jax.Device, options: Options, share: Timeshare
    ) -> None:
        from server.encoders.runner import start_encoder_runner  # It brings Flax, which modules do without.

        self.name, self.pipeline, self.reader = checkpoint.name, checkpoint.pipeline, TextReader(checkpoint)
        runner = start_encoder_runner(checkpoint, plan, device)
        self.plan = runner.plan
        self.loop = EncoderLoop(runner, (options.max_batch or DEFAULT_BATCH) + options.max_queue, self.name, share)

    def embeddings(self, vectors: Sequence[np.ndarray], dimensions: int | None, normalises: bool | None) -> np.ndarray:
        """The loop's vectors as a client asked for them. Where it said nothing, they are sentence-transformers'."""
        result = np.stack(vectors)[:, :dimensions]
        if self.pipeline.normalises and normalises is None:
            result = normalise(result)
        result = result[:, : self.pipeline.dimensions]
        return normalise(result) if normalises else result

    def summary(self) -> dict[str, Any]:
        facts = {"task": self.pipeline.task, "max_input_tokens": self.plan.max_length, "dtype": self.plan.format}
        prompts = {name: text for name, text in self.pipeline.prompts.items() if text}
        return facts | (
            {"dimensions": self.pipeline.dimensions, "prompts": prompts} if facts["task"] == "embed" else {}
        )
