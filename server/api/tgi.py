"""The protocol of Hugging Face's text-generation-inference."""

import json
import secrets
from collections.abc import AsyncIterator, Mapping
from importlib.metadata import version
from typing import Annotated, Any, ClassVar, Literal

import fastapi
from fastapi.responses import JSONResponse
from pydantic import Field

from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from hloserve.model.sampling import GenerationDefaults, Sampling
from server.api.body import MAX_CHOICES, MAX_LOGPROBS, Body, Items, Penalty, Probability, RepetitionPenalty
from server.api.call import MAY_STREAM, Call
from server.api.errors import FieldError
from server.api.identity import IdentifiedBody
from server.api.preparing import compile_output, encode, tokenising
from server.api.service import ReadyModels, TextModel, TextModels, ready_service
from server.chat.conversation import OutputFormat
from server.engine.engine import DEFAULT_NEW_TOKENS, MAX_STOP_STRINGS, Engine
from server.engine.request import Request, Token

router = fastapi.APIRouter(tags=["text-generation-inference"])


class GrammarField(Body):
    type: Literal["json", "json_schema", "regex"]
    value: str | dict[str, Any]

    def output_format(self) -> OutputFormat:
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise InputError("a grammar of type regex takes a string as its value")
            return OutputFormat(regex=self.value)
        try:
            schema = json.loads(self.value) if isinstance(self.value, str) else self.value
        except (ValueError, RecursionError) as error:
            raise InputError(f"the grammar's value is not JSON: {error}") from error
        is_wrapped = self.type == "json_schema" and isinstance(schema, dict) and "schema" in schema
        return OutputFormat(schema["schema"] if is_wrapped else schema)


class Parameters(IdentifiedBody):
    adapter_id: str | None = None
    max_new_tokens: Annotated[int, Field(ge=1)] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Probability | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    stop: Items[str] | None = None
    truncate: Annotated[int, Field(ge=1)] | None = None
    grammar: GrammarField | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    stop_sequences: Items[str] | None = None  # An older name for stop.

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {"best_of": (1,), "watermark": (False,)}

    def sampling(self, defaults: GenerationDefaults) -> Sampling:
        """Only the request's own fields can ask for sampling. The model's defaults then fill in the others."""
        implied = bool({self.temperature, self.top_p, self.typical_p} - {None, 1} or self.top_k or self.min_p)
        samples = (implied if self.do_sample is None else self.do_sample) and self.temperature != 0
        seed = secrets.randbits(53) if self.seed is None else self.seed  # JavaScript holds 53 bits exactly.
        return defaults.sampling_on_request(
            samples,
            self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            seed=seed if samples else None,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
        )


class GenerateBody(IdentifiedBody):
    inputs: str | Items[int]
    parameters: Parameters | None = None
    model: str | None = None
    stream: bool | None = None  # Only the root route looks at it; the others have decided by their name.


class _Reply:
    """Writes one generation in TGI's form, whole or as events."""

    def __init__(self, call: Call, tokenizer: Tokenizer, body: GenerateBody) -> None:
        self._tokenizer, self._parameters = tokenizer, body.parameters or Parameters()
        self.call, self._generation, self._completion = call, call.generations[0], call.completions[0]
        self._prefix = ""
        if self._parameters.return_full_text:
            self._prefix = (
                body.inputs if isinstance(body.inputs, str) else tokenizer.decode(self._generation.request.prompt)
            )

    async def whole(self) -> dict[str, Any]:
        await self.call.finish()
        parameters, tokens = self._parameters, self._completion.tokens
        reply: dict[str, Any] = {"generated_text": self._prefix + self._completion.text}
        if parameters.details or parameters.decoder_input_details:
            scores = self._generation.prompt_scores if parameters.decoder_input_details else []
            prefill = [
                {"id": each.id, "text": self._tokenizer.token_text(each.id), "logprob": each.logprob} for each in scores
            ]
            reply["details"] = self._summary() | {
                "prefill": prefill,
                "tokens": [self._describe(each) for each in tokens],
            }
            if parameters.top_n_tokens:
                reply["details"]["top_tokens"] = [self._likeliest(each) for each in tokens]
        return reply

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        async for _, token in self.call.tokens():
            event = {
                "index": len(self._completion.tokens),
                "token": self._describe(token),
                "generated_text": None,
                "details": None,
            }
            if token.likeliest:
                event["top_tokens"] = self._likeliest(token)
            if token.finish_reason:
                event["generated_text"] = self._prefix + self._completion.text
                if self._parameters.details:
                    event["details"] = self._summary() | {"input_length": len(self._generation.request.prompt)}
            yield event

    def _summary(self) -> dict[str, Any]:
        return {
            "finish_reason": self._completion.finish_reason,
            "generated_tokens": len(self._completion.tokens),
            "seed": self._generation.request.sampling.seed,
        }

    def _describe(self, token: Token) -> dict[str, Any]:
        # A special token shows its own name, unless it released text that must not be lost.
        is_special = not token.text and (self._tokenizer.is_special(token.id) or token.finish_reason == "eos_token")
        text = self._tokenizer.token_text(token.id) if is_special else token.text
        return {"id": token.id, "text": text, "logprob": token.logprob, "special": is_special}

    def _likeliest(self, token: Token) -> list[dict[str, Any]]:
        tokenizer = self._tokenizer
        return [
            {"id": id, "text": tokenizer.token_text(id), "logprob": logprob, "special": tokenizer.is_special(id)}
            for id, logprob in token.likeliest
        ]


def _choose(models: TextModels, name: str | None, adapter_id: str | None) -> TextModel:
    """The model that a request's `model` and `adapter_id` mean together. Unlike a name, an adapter has to exist."""
    named = models.choose(name)
    if not adapter_id:
        return named
    if adapter_id not in models:
        message = f"adapter_id must be one of: {', '.join(models)}"
        raise FieldError("adapter_id", message, status=404 if len(models) > 1 else 422)
    adapted = models[adapter_id]
    if name and named is not adapted and (named.adapter or named.engine is not adapted.engine):
        raise InputError(f"model and adapter_id disagree: {adapter_id} is not an adapter of {named.name}")
    return adapted


async def _start(http: fastapi.Request, models: TextModels, body: GenerateBody, *, streaming: bool) -> _Reply:
    parameters = body.parameters or Parameters()
    model = _choose(models, body.model, parameters.adapter_id)
    engine = model.engine
    if streaming and parameters.decoder_input_details:
        raise InputError("decoder_input_details is not supported when streaming")
    inputs, kept = body.inputs, parameters.truncate or 0
    if isinstance(inputs, str) and kept:
        inputs = inputs[-min(2 * kept, engine.limits.max_context) * engine.tokenizer.longest_token :]
    prompt = (await encode(engine, inputs))[-kept:]
    is_detailed = streaming or parameters.details or parameters.decoder_input_details
    request = Request(
        prompt=prompt,
        max_new_tokens=parameters.max_new_tokens or engine.default_length(prompt, DEFAULT_NEW_TOKENS),
        sampling=parameters.sampling(engine.defaults),
        stop=tuple(parameters.stop or parameters.stop_sequences or ()),
        keep_stop=True,
        logprobs=(parameters.top_n_tokens or 0) if is_detailed else None,
        score_prompt=bool(parameters.decoder_input_details),
        grammar=await compile_output(engine, parameters.grammar.output_format() if parameters.grammar else None),
    )
    call = Call(http, model, [request], senders=[body, parameters], streaming=streaming)
    return _Reply(call, engine.tokenizer, body)


@router.post("/generate")
async def generate(body: GenerateBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    return JSONResponse(await (await _start(http, models, body, streaming=False)).whole())


@router.post("/generate_stream", responses=MAY_STREAM)
async def generate_stream(body: GenerateBody, models: ReadyModels, http: fastapi.Request) -> fastapi.Response:
    reply = await _start(http, models, body, streaming=True)
    return reply.call.event_stream(reply.events())


async def generate_either_way(body: GenerateBody, models: TextModels, http: fastapi.Request) -> fastapi.Response:
    """The root route's reply: a stream if the body asks for one, and otherwise the result inside a list."""
    if body.stream:
        return await generate_stream(body, models, http)
    return JSONResponse([await (await _start(http, models, body, streaming=False)).whole()])


class TokenizeBody(Body):
    inputs: str
    model: str | None = None
    parameters: Parameters | None = None


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, models: ReadyModels) -> fastapi.Response:
    """The text's tokens. `start` and `stop` count characters."""
    model = _choose(models, body.model, (body.parameters or Parameters()).adapter_id)
    return await tokenising(body.inputs, _tokenize, body, model.engine)


def _tokenize(body: TokenizeBody, engine: Engine) -> fastapi.Response:
    text, kept = body.inputs, body.parameters and body.parameters.truncate
    engine.tokenizer.refuse_if_longer(text, engine.limits.max_context * 4)
    encoding = engine.tokenizer.encoding(text)
    spans = list(zip(encoding.ids, encoding.offsets, strict=True))[-kept if kept else 0 :]
    if len(spans) > engine.limits.max_context * 4:
        raise InputError(
            f"the text has {len(spans)} tokens, more than four times the context of {engine.limits.max_context}"
        )
    return JSONResponse(
        [{"id": id, "text": text[start:stop], "start": start, "stop": stop} for id, (start, stop) in spans]
    )


@router.get("/info")
async def info(http: fastapi.Request) -> dict[str, Any]:
    service = ready_service(http)
    general = {
        "router": "hloserve",
        "version": version("hloserve"),
        "device": service.device,
        "module": service.module,
        "models": list(service.models),
        "encoders": {name: encoder.summary() for name, encoder in service.encoders.items()},
    }
    if not (engine := service.engine):
        return general | {"cannot_generate": service.no_engine}
    return general | {
        "model_id": engine.name,
        "model_sha": None,
        "model_dtype": engine.facts.dtype,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": engine.loop.capacity,
        "max_batch_size": engine.limits.max_batch,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": engine.limits.max_context - 1,
        "max_total_tokens": engine.limits.max_context,
        "max_client_batch_size": MAX_CHOICES,
        "validation_workers": 1,
        "device": engine.facts.device,
        "kernels": engine.facts.kernels,
        "kv_cache": engine.facts.kv_cache,
        "draft_model": engine.facts.draft,
        "generation_defaults": engine.defaults.given(),
        "has_chat_template": bool(engine.tokenizer.chat_template),
    }
