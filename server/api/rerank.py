"""Reranking, as Jina, Cohere and text-embeddings-inference have it."""

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar

import fastapi
import numpy as np
from pydantic import Field

from server.api.body import Body, Items
from server.api.call import json_reply
from server.api.encoding import MAX_TEXTS, EncoderBody, run_texts, sigmoid
from server.api.service import ready_encoder
from server.encoders.served import ServedEncoder
from server.encoders.texts import Truncation

router = fastapi.APIRouter(tags=["Reranking"])


class Document(Body):
    text: str


class ScoringBody(EncoderBody):
    query: Annotated[str, Field(min_length=1)]
    raw_scores: bool | None = None
    use_activation: bool | None = None  # vLLM's name for the opposite.


class TextsBody(ScoringBody):
    texts: Annotated[Items[str], Field(min_length=1, max_length=MAX_TEXTS)]
    return_text: bool | None = None


class RerankBody(ScoringBody):
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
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


@router.post("/rerank")
async def rerank_texts(body: TextsBody, http: fastapi.Request) -> fastapi.Response:
    """As in text-embeddings-inference, the reply is a list."""
    scores, _ = await _score(http, ready_encoder(http, "rerank", body.model), body, "texts", body.texts)
    return json_reply(
        [
            {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
            for index, score in scores
        ]
    )


async def _rerank(body: RerankBody, http: fastapi.Request, *, returns_documents: bool) -> fastapi.Response:
    encoder = ready_encoder(http, "rerank", body.model)
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, tokens = await _score(http, encoder, body, "documents", documents, body.max_tokens_per_doc)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": documents[index]}} if returns_documents else {})
        for index, score in scores[: body.top_n]
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"id": uuid.uuid4().hex, "model": encoder.name, "results": results, "usage": usage})


async def _score(
    http: fastapi.Request,
    encoder: ServedEncoder,
    body: ScoringBody,
    field: str,
    texts: list[str],
    max_text_tokens: int | None = None,
) -> tuple[list[tuple[int, float]], int]:
    """The index and the score of each of the texts in `field`, best first, and the count of tokens."""
    read = partial(
        encoder.reader.from_pairs, [(body.query, text) for text in texts], body.requested_truncation(), max_text_tokens
    )
    vectors, tokens = await run_texts(http, encoder, field, [body.query, *texts], read)
    logits = np.concatenate(vectors, dtype=np.float64)
    is_raw = body.raw_scores or body.use_activation is False or encoder.pipeline.gives_probabilities
    scores = logits if is_raw else sigmoid(logits)  # Each service gives 0 to 1.
    return [(index, scores[index]) for index in np.argsort(-logits, kind="stable").tolist()], tokens
