"""/v1/completions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import fastapi
from pydantic import Field

from hloserve.checkpoints.tokenizer import Tokenizer
from server.api.body import MAX_CHOICES, MAX_LOGPROBS, Items
from server.api.call import MAY_STREAM, Call, Json
from server.api.errors import FieldError
from server.api.openai.common import CommonBody, finish_reason, respond, token_name
from server.api.preparing import compile_output, encode
from server.api.service import ReadyModels
from server.engine.request import NO_TOKEN, Token
from server.engine.sampling.detokeniser import Detokeniser

router = fastapi.APIRouter(prefix="/v1", tags=["OpenAI"])

_DEFAULT_TOKENS = 16


class CompletionBody(CommonBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **CommonBody.unsupported,
        "add_special_tokens": (True,),
        "best_of": (1,),
        "suffix": ("",),
    }

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class _Choice:
    """Writes one choice of a completion, whole or chunk by chunk."""

    reasoning_tokens = 0

    def __init__(self, tokenizer: Tokenizer, echoed: str | list[int] | None) -> None:
        self._tokenizer, self._echoed, self._offset = tokenizer, echoed, 0

    def describe(self, call: Call, index: int, tokens: Sequence[Token]) -> Json:
        text, reason = "".join(token.text for token in tokens), finish_reason(tokens[-1])
        generation, tokens = call.generations[index], [token for token in tokens if token is not NO_TOKEN]
        if self._echoed is not None:
            echoed = self._echoed if isinstance(self._echoed, str) else self._tokenizer.decode(self._echoed)
            text, tokens = echoed + text, [*self._with_texts(generation.prompt_scores, echoed), *tokens]
            self._echoed = None  # Only the first chunk has it.
        logprobs = None if generation.request.logprobs is None else self._logprobs(tokens)
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _with_texts(self, prompt: Sequence[Token], echoed: str) -> Iterator[Token]:
        """Each token's part of the echoed text, which lacks what the tokenizer added: a first token, or a space."""
        detokeniser, at = Detokeniser((), keep_stop=False), 0
        for token in prompt:
            own = detokeniser.add(self._tokenizer.token_bytes(token.id))
            text = next(each for each in (own, own.removeprefix(" "), "") if echoed.startswith(each, at))
            at += len(text)
            yield replace(token, text=text)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.text)
        return {
            "tokens": [token_name(self._tokenizer, token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> dict[str, float | None]:
        """The likeliest tokens and the chosen one, by their texts. Of two with one text, the likelier is given."""
        scores: dict[str, float | None] = {}
        for id, logprob in (*token.likeliest, (token.id, token.logprob)):
            scores.setdefault(token_name(self._tokenizer, id), logprob)
        return scores


@router.post("/completions", responses=MAY_STREAM)
async def completions(body: CompletionBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    if len(body.prompts()) * (body.n or 1) > MAX_CHOICES:
        raise FieldError("prompt", f"the number of prompts times n is more than the limit of {MAX_CHOICES}")
    model = models.choose(body.model)
    engine, requests, choices = model.engine, [], []
    grammar = await compile_output(engine, body.output_format())
    for given in body.prompts():
        requests += body.requests(
            engine,
            await encode(engine, given),
            _DEFAULT_TOKENS,
            logprobs=body.logprobs,
            score_prompt=bool(body.echo) and body.logprobs is not None,
            grammar=grammar,
        )
        choices += [_Choice(engine.tokenizer, given if body.echo else None) for _ in range(body.n or 1)]
    call = Call(http, model, requests, senders=[body], streaming=bool(body.stream))
    return await respond(call, body, choices, id_prefix="cmpl", kind="text_completion")
