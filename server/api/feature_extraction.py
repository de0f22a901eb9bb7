"""Embeddings as Hugging Face's text-embeddings-inference has them, and the root route, which it shares with TGI."""

from typing import Annotated, Any, TypeVar

import fastapi
from pydantic import SkipValidation, ValidationError

from server.api import tgi
from server.api.body import Body, Items
from server.api.call import MAY_STREAM
from server.api.encoding import EmbeddingOptions, embed
from server.api.errors import invalid_body
from server.api.service import ready_encoder, ready_models, ready_service

router = fastapi.APIRouter(tags=["text-embeddings-inference"])

Parsed = TypeVar("Parsed", bound=Body)


class FeatureBody(EmbeddingOptions):
    inputs: str | Items[int] | Items[str] | Items[Items[int]]


@router.post("/embed")
async def extract_features(body: FeatureBody, http: fastapi.Request, model: str | None = None) -> fastapi.Response:
    """Embeds texts. The model may be named in the URL, since huggingface_hub's client sends no name."""
    vectors, _ = await embed(http, ready_encoder(http, "embed", body.model or model), body, "inputs", body.inputs)
    return fastapi.Response(b"[%s]" % b",".join(vectors), media_type="application/json")


@router.post("/", responses=MAY_STREAM)
async def generate_or_extract(
    body: Annotated[tgi.GenerateBody | FeatureBody, SkipValidation, fastapi.Body()], http: fastapi.Request
) -> fastapi.Response:
    """Generates or embeds, by the body. Given a server's URL, huggingface_hub's client posts every task here."""
    if _is_for_features(body, http):
        return await extract_features(_validated(FeatureBody, body), http, http.query_params.get("model"))
    models = await ready_models(http)
    return await tgi.generate_either_way(_validated(tgi.GenerateBody, body), models, http)


def _is_for_features(body: Any, http: fastapi.Request) -> bool:
    """Whether a request to the root route is for embeddings.

    A body with only `inputs` could be either. huggingface_hub's client always sends `parameters` when it wants text.
    """
    if not isinstance(body, dict) or "parameters" in body or "stream" in body:
        return False
    tasks, inputs, model = ready_service(http).tasks(), body.get("inputs"), body.get("model")
    return (
        "hf_hub/" in http.headers.get("user-agent", "")
        or (isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], str))
        or (isinstance(model, str) and tasks.get(model) == "embed")
        or not body.keys().isdisjoint(EmbeddingOptions.model_fields.keys() - {"model"})
        or ("embed" in tasks.values() and "generate" not in tasks.values())
    )


def _validated(kind: type[Parsed], body: Any) -> Parsed:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise invalid_body(error) from error
