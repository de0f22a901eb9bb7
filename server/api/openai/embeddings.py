"""/v1/embeddings."""

import json

import fastapi

from server.api.body import Items
from server.api.encoding import EmbeddingOptions, embed
from server.api.service import ready_encoder

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])


class EmbeddingsBody(EmbeddingOptions):
    input: str | Items[int] | Items[str] | Items[Items[int]]


@router.post("/embeddings")
async def embeddings(body: EmbeddingsBody, http: fastapi.Request) -> fastapi.Response:
    encoder = ready_encoder(http, "embed", body.model)
    vectors, tokens = await embed(http, encoder, body, "input", body.input)
    # Put together from parts, so that no single call has to write all the numbers.
    data = b",".join(b'{"object":"embedding","index":%d,"embedding":%s}' % each for each in enumerate(vectors))
    rest = json.dumps({"model": encoder.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
    return fastapi.Response(
        b'{"object":"list","data":[%s],%s' % (data, rest[1:].encode()), media_type="application/json"
    )
