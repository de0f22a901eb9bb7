"""Reranking, as Jina and Cohere have it."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

import fastapi
import numpy as np
from pydantic import Field

from server.api.body import Body, Items
from server.api.call import json_reply
from server.api.encoding import MAX_TEXTS, EncoderBody, run_texts
from server.api.service import ready_encoder
from server.encoders.texts import Truncation

router = fastapi.APIRouter(tags=["Reranking"])


class Document(Body):
    text: str


class RerankBody(EncoderBody):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "max_chunks_per_doc": (1,),
        "rank_fields": (["text"],),
        "relevant_spans": (),
        "return_embeddings": (False,),
    }

    def requested_truncation(self) -> Truncation | None:
        return super().requested_truncation() or (Truncation() if self.max_tokens_per_doc else None)


@router.post("/v1/rerank")
async def rerank_v1(body: RerankBody, http: fastapi.Request) -> fastapi.Response:
    """As at Jina, the results include their documents unless `return_documents` is false."""
    return await _rerank(body, http, returns_documents=body.return_documents is not False)


@router.post("/v2/rerank")
async def rerank_v2(body: RerankBody, http: fastapi.Request) -> fastapi.Response:
    return await _rerank(body, http, returns_documents=bool(body.return_documents))


async def _rerank(body: RerankBody, http: fastapi.Request, *, returns_documents: bool) -> fastapi.Response:
    encoder = ready_encoder(http, "rerank", body.model)
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    read = partial(
        encoder.reader.from_pairs, body.query, documents, body.requested_truncation(), body.max_tokens_per_doc
    )
    vectors, tokens = await run_texts(http, encoder, "documents", [body.query, *documents], read)
    logits = np.concatenate(vectors, dtype=np.float64)
    scores = np.exp(-np.logaddexp(0, -logits))  # The sigmoid, since both services give scores from 0 to 1.
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if returns_documents else {})
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"id": uuid.uuid4().hex, "model": encoder.name, "results": results, "usage": usage})
