"""Runs an encoder's module on one text at a time: as the reference for packing, or where that is not possible."""

from collections.abc import Sequence

import numpy as np

from hlo.ir.tensors import ANY
from hlo.run.model import Model
from hloserve.model.errors import InputError
from hloserve.model.pooling import pool, pooled_tokens
from server.encoders.text_function import TextFunction
from server.encoders.texts import Text
from server.engine.whole.inputs import make_inputs


class WholeRunner:
    """A `TextRunner`. It pads a text only as far as the module's length requires."""

    step_tokens, kernels = 1, "the module itself"

    def __init__(self, model: Model, text: TextFunction) -> None:
        self._model, self._text, self.format = model, text, text.output.type.dtype.name

    def run(self, texts: Sequence[Text]) -> list[np.ndarray]:
        return list(map(self._run, texts))

    def _run(self, text: Text) -> np.ndarray:
        inputs, pipeline = self._text.inputs, self._text.encoder.pipeline
        batch, length = (1, *inputs.tokens.type.shape)[-2:]
        batch, length = max(batch, 1), max(len(text.tokens), inputs.lengths[0]) if length == ANY else length
        arrays = make_inputs(
            inputs.roles,
            inputs.purposes,
            [text.tokens.tolist()] * batch,
            batch,
            length,
            padding_id=self._text.padding_id,
            token_types=[text.token_types.tolist()] * batch,
        )
        output = np.asarray(self._model(arrays).outputs[self._text.output.name], np.float32)
        if self._text.is_pooled:
            return output.reshape(batch, -1)[0]
        if (states := output.reshape(batch, -1, self._text.width)[0]).shape[0] != length:
            raise InputError(f"it gives {len(states)} vectors for {length} tokens")
        tokens = pooled_tokens(len(text.tokens), text.unpooled, pipeline.modes)
        return pool(states[tokens.start : tokens.stop], tokens, pipeline.modes, pipeline.stages)
