"""The routes of encoders, beside transformers in this process."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import servers
from benchmarks.embeddings import mixed_texts
from benchmarks.everyday.case import Case, Setup

_BATCH = 32  # As sentence-transformers has it, which also sorts the texts by their length.
_QUERY = "How does an exception reach its handler?"
_MODELS = {
    "/v1/embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "/v1/rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "/predict": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def _ours(server: servers.Server, route: str, texts: list[str], _: int) -> None:
    bodies: dict[str, dict[str, Any]] = {
        "/v1/embeddings": {"input": texts},
        "/v1/rerank": {"query": _QUERY, "documents": texts},
        "/predict": {"inputs": [[text] for text in texts]},
    }
    with server.post(route, bodies[route] | {"truncate": True}) as reply:
        reply.read()


def encoders(_: Setup) -> Iterator[Case]:
    import torch
    import transformers

    def theirs(model: Any, tokenizer: Any, inputs: list[Any], _: int) -> None:
        for start in range(0, len(inputs), _BATCH):
            with torch.inference_mode():
                model(**tokenizer(inputs[start : start + _BATCH], padding=True, truncation=True, return_tensors="pt"))

    for route, source in _MODELS.items():
        kind = transformers.AutoModel if "embeddings" in route else transformers.AutoModelForSequenceClassification
        peer = kind.from_pretrained(source), transformers.AutoTokenizer.from_pretrained(source)
        with servers.hloserve(source) as server:
            for texts in (["Cats eat fish."], mixed_texts(64)):
                inputs = [(_QUERY, text) if "rerank" in route else text for text in sorted(texts, key=len)]
                name = f"`{route}`, {len(texts)} text{'s' * (len(texts) > 1)}"
                yield Case(name, partial(_ours, server, route, texts), "transformers", partial(theirs, *peer, inputs))


GROUPS = (encoders,)
