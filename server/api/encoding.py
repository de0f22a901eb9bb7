"""What the routes for encoders share: the fields for truncation, and running a request's texts."""

import asyncio
import base64
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import fastapi
import numpy as np
from pydantic import Field

from server.api import tensor_json
from server.api.body import Body
from server.api.errors import FieldError
from server.api.preparing import ENCODER_TEXTS, TENSORS
from server.encoders.served import ServedEncoder
from server.encoders.texts import Text, TooLongError, Truncation

MAX_TEXTS = 2048  # In one request, as at OpenAI.
# More than this many characters or token ids, or numbers in a reply, are converted off the event loop.
_LONG_INPUT, _LONG_OUTPUT = 2000, 8000


class EncoderBody(Body):
    """The fields of every request to an encoder.

    Text that is too long is refused unless the client asks for it to be cut, and each service has its own field for
    that.
    """

    model: str | None = None
    truncate: bool | Literal["NONE", "START", "END"] | None = None  # The names are Cohere's, for the end to drop.
    truncation: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # vLLM's length, with -1 for the model's.

    def requested_truncation(self) -> Truncation | None:
        if self.truncate in (None, False, "NONE") and not self.truncation and not self.truncate_prompt_tokens:
            return None
        keeps_end = self.truncate == "START" or self.truncation_direction in ("left", "Left")
        return Truncation(max(0, self.truncate_prompt_tokens or 0) or None, keeps_end)


class EmbeddingOptions(EncoderBody):
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    normalize: bool | None = None
    prompt_name: str | None = None


async def run_texts(
    http: fastapi.Request, encoder: ServedEncoder, field: str, given: Sequence[Any], read: Callable[[], list[Text]]
) -> tuple[list[np.ndarray], int]:
    """A vector for each text that `read` makes of the strings or lists `given` in `field`, and the count of tokens."""
    is_long = sum(len(each) + 20 for each in given) > _LONG_INPUT  # Even an empty text takes some time.
    try:
        texts = await ENCODER_TEXTS.run(read) if is_long else read()
    except TooLongError as error:
        raise FieldError(field, str(error), "context_length_exceeded") from error
    http.state.encoded_tokens = tokens = sum(len(text.tokens) for text in texts)
    return await asyncio.wrap_future(encoder.loop.submit(texts)), tokens


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


async def embed(
    http: fastapi.Request, encoder: ServedEncoder, body: EmbeddingOptions, field: str, given: Any
) -> tuple[list[bytes], int]:
    """The JSON of each embedding, and the count of tokens. `given` is a string, token ids, or a list of either."""
    inputs = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if len(inputs) > MAX_TEXTS:
        raise FieldError(field, f"{field} has {len(inputs)} texts, and the limit is {MAX_TEXTS}")
    if not all(inputs):
        raise FieldError(field, f"{field}: text {[*map(bool, inputs)].index(False)} is empty")
    if (body.dimensions or 0) > (most := encoder.pipeline.dimensions):
        raise FieldError("dimensions", f"dimensions must be at most the model's {most}")
    if isinstance(inputs[0], str):
        read = partial(encoder.reader.from_strings, inputs, body.prompt_name, body.requested_truncation())
    elif body.prompt_name:
        raise FieldError("prompt_name", "prompt_name goes with strings, not with token ids")
    else:
        read = partial(encoder.reader.from_ids, inputs, body.requested_truncation())
    vectors, tokens = await run_texts(http, encoder, field, inputs, read)

    def write() -> list[bytes]:
        return list(_written(encoder.embeddings(vectors, body.dimensions, body.normalize), body.encoding_format))

    written = await TENSORS.run(write) if len(vectors) * most > _LONG_OUTPUT else write()
    return written, tokens


def _written(embeddings: np.ndarray, format: str | None) -> Iterator[bytes]:
    for index, embedding in enumerate(embeddings, 1):
        if index % 16 == 0:
            tensor_json.let_others_run()
        if format == "base64":
            yield b'"%s"' % base64.b64encode(embedding.astype("<f4").tobytes())
        else:
            yield b"".join(tensor_json.write_array([embedding]))
