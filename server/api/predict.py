"""A classifier's labels and their scores, as text-embeddings-inference has them."""

from typing import Annotated

import fastapi
import numpy as np
from pydantic import Field

from server.api.body import Items
from server.api.call import json_reply
from server.api.encoding import MAX_TEXTS, EncoderBody, run_texts, sigmoid
from server.api.errors import FieldError
from server.api.service import ready_encoder
from server.encoders.texts import Text

router = fastapi.APIRouter(tags=["text-embeddings-inference"])

OneOrTwo = Annotated[Items[str], Field(min_length=1, max_length=2)]  # Two strings are a pair, and no batch.


class PredictBody(EncoderBody):
    inputs: str | OneOrTwo | Annotated[Items[OneOrTwo], Field(min_length=1, max_length=MAX_TEXTS)]
    raw_scores: bool | None = None


@router.post("/predict")
async def predict(body: PredictBody, http: fastapi.Request, model: str | None = None) -> fastapi.Response:
    """Gives each label's score, best first. A batch is a list of lists, and gets a list for each."""
    encoder, truncation = ready_encoder(http, "classify", body.model or model), body.requested_truncation()
    given = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    batch = [each for each in given if isinstance(each, list)]
    inputs = batch or [list(map(str, given))]
    if not all(map(any, inputs)):
        raise FieldError("inputs", f"inputs: text {[*map(any, inputs)].index(False)} is empty")

    def read() -> list[Text]:
        return encoder.reader.from_mixed(inputs, truncation)

    logits, _ = await run_texts(http, encoder, "inputs", list(map("".join, inputs)), read)
    replies, is_raw = [], body.raw_scores or encoder.pipeline.gives_probabilities
    for own in np.array(logits, np.float64):
        scores = own if is_raw else sigmoid(own) if len(own) == 1 else np.exp(own - np.logaddexp.reduce(own))
        order = np.argsort(-own, kind="stable").tolist()
        replies.append([{"label": encoder.pipeline.labels[index], "score": scores[index]} for index in order])
    return json_reply(replies if batch else replies[0])
