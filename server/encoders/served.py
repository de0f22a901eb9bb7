"""An embedding model, a reranker or a classifier, as the HTTP routes see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hloserve.checkpoints.checkpoint import TextEncoder
from hloserve.model.pooling import normalise
from server.encoders.loop import EncoderLoop
from server.encoders.runner import TextRunner
from server.encoders.texts import TextReader
from server.engine.options import DEFAULT_BATCH, Options
from server.engine.scheduling.timeshare import Timeshare


class ServedEncoder:
    def __init__(self, encoder: TextEncoder, runner: TextRunner, options: Options, share: Timeshare) -> None:
        self.name, self.pipeline, self.reader = encoder.name, encoder.pipeline, TextReader(encoder)
        self.max_length, self.format, self.kernels = encoder.max_length, runner.format, runner.kernels
        self.loop = EncoderLoop(runner, (options.max_batch or DEFAULT_BATCH) + options.max_queue, self.name, share)

    def embeddings(self, vectors: Sequence[np.ndarray], dimensions: int | None, normalises: bool | None) -> np.ndarray:
        """The loop's vectors as a client asked for them. Where it said nothing, they are sentence-transformers'."""
        result = np.stack(vectors)[:, :dimensions]
        if self.pipeline.normalises and normalises is None:
            result = normalise(result)
        result = result[:, : self.pipeline.dimensions]
        return normalise(result) if normalises else result

    def summary(self) -> dict[str, Any]:
        pipeline = self.pipeline
        facts = {
            "task": pipeline.task,
            "max_input_tokens": self.max_length,
            "dtype": self.format,
            "kernels": self.kernels,
        }
        if pipeline.labels:
            return facts | {"labels": pipeline.labels}
        prompts = {name: text for name, text in pipeline.prompts.items() if text}
        return facts | {"dimensions": pipeline.dimensions, "prompts": prompts}
