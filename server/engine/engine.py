"""The engine as Python programs and the HTTP routes see it."""

import queue
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from hlo.compile.options import Tuning
from hlo.export.cached import open_as_program
from hlo.run.model import Model, load_model
from hloserve.checkpoints.sources import choose_tokenizer, open_checkpoint
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from hloserve.model.sampling import GenerationDefaults
from server.engine.adapter_slots import AdapterSlots
from server.engine.generation import Deliver, Generation
from server.engine.loop import Loop
from server.engine.options import DEFAULT_SOURCE, Options
from server.engine.request import Completion, ContextLengthError, GenerationError, Request, Token
from server.engine.runners.peers import Peers, find_peers
from server.engine.runners.runner import Runner
from server.engine.sampling.grammar import GrammarCompiler
from server.engine.scheduling.pages import cache_scope
from server.engine.scheduling.timeshare import Timeshare
from server.engine.startup.module_source import WHOLE_OPTIONS, ModuleSource, choose_module, needs_a_step
from server.engine.startup.start import start_runner
from server.engine.whole.runner import ModuleRunner

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
DEFAULT_NEW_TOKENS = 100


class Engine:
    """Loads and compiles a model, then generates. Calls from several threads are batched together.

    `options` are revision, quant, dtype, kv_cache, device, tensor_parallel, max_batch, max_context, max_queue, threads,
    speculate, model_defaults and draft, as for `hloserve serve`, and lora, which maps adapters' names to sources.
    """

    def __init__(
        self,
        source: str | Path = DEFAULT_SOURCE,
        *,
        weights: str | Path | None = None,
        tokenizer: str | Path | None = None,
        **options: Any,
    ) -> None:
        peers = find_peers(chosen := Options(**options))
        self._start(*_start_source(source, weights, tokenizer, chosen, peers), chosen, Timeshare())

    @classmethod
    def around(
        cls, runner: Runner, name: str, tokenizer: Tokenizer, options: Options, share: Timeshare | None = None
    ) -> Self:
        """An engine for a runner that the server has made. `share` divides the cores among the server's models."""
        engine = cls.__new__(cls)
        engine._start(runner, name, tokenizer, options, share or Timeshare())
        return engine

    def _start(self, runner: Runner, name: str, tokenizer: Tokenizer, options: Options, share: Timeshare) -> None:
        self.name, self.tokenizer, self.limits, self.facts = name, tokenizer, runner.limits, runner.facts
        self.defaults = tokenizer.generation_defaults if options.model_defaults else GenerationDefaults()
        self._choices = min(tokenizer.size or self.limits.vocabulary, self.limits.vocabulary)
        self._generation = partial(
            Generation, choices=self._choices, lookup=options.speculate, on_device=runner.chooses_tokens
        )
        self.grammars = GrammarCompiler(tokenizer)
        self.adapters = AdapterSlots(runner)
        self.loop = Loop(runner, options.max_queue, name, share)
        self.close = weakref.finalize(self, self.loop.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(self, prompt: str | Sequence[int], **settings: Any) -> Completion:
        """The whole completion of a prompt. It takes the settings of `stream`."""
        return Completion(list(self.stream(prompt, **settings)))

    def stream(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int | None = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        adapter: str | None = None,
        cache_salt: str | None = None,
    ) -> Iterator[Token]:
        """Yields tokens as they come. Leaving the iterator early cancels the request.

        It is greedy unless `do_sample` or a temperature above 0 asks for sampling. Settings that are left out then
        have the model's defaults. Only requests with the same `cache_salt` share pages of the prefix cache.
        """
        if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
            raise InputError("cache_salt must be a string that is not empty")
        if max_new_tokens is not None and _integer("max_new_tokens", max_new_tokens) < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        ids, samples = self.encode(prompt), bool(temperature) if do_sample is None else do_sample
        request = Request(
            prompt=ids,
            max_new_tokens=self.default_length(ids, DEFAULT_NEW_TOKENS) if max_new_tokens is None else max_new_tokens,
            sampling=self.defaults.sampling_on_request(
                samples,
                temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                repetition_penalty=repetition_penalty,
                seed=seed,
            ),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            ignore_eos=ignore_eos,
            logprobs=0,
            adapter=adapter,
            cache_scope=cache_scope(cache_salt),
        )
        self._check(request)  # Now, and not when the first token is asked for.
        return self._tokens(request)

    def encode(self, prompt: str | Sequence[int], *, is_templated: bool = False) -> list[int]:
        if not isinstance(prompt, str):
            return [_integer("a token id", token) for token in prompt]
        try:
            self.tokenizer.refuse_if_longer(prompt, self.limits.max_context)
        except InputError as error:
            raise ContextLengthError(str(error), self.limits.max_context) from error
        # A client that applies a chat template itself has written the first token already.
        first = self.tokenizer.template_tokens.get("bos_token")
        has_first = is_templated or bool(first and prompt.startswith(first))
        return self.tokenizer.encode(prompt, add_special_tokens=not has_first) if prompt else []

    def default_length(self, prompt: Sequence[int], usual: int | None = None, at_least: int | None = None) -> int:
        """How many tokens to generate for a request that does not say, but may want `at_least` so many.

        It is the lesser of the protocol's `usual` number and the model's default, within the context's room.
        """
        limit = min(filter(None, (usual, self.defaults.max_new_tokens)), default=None)
        return self.length_that_fits(prompt, limit and max(limit, at_least or 0))

    def length_that_fits(self, prompt: Sequence[int], wanted: int | None = None) -> int:
        """As many of the `wanted` new tokens as the context has room for. None wants all the room."""
        room = max(1, self.limits.max_context - len(prompt))
        return min(room, wanted or room)

    def submit(self, requests: Sequence[Request], delivers: Sequence[Deliver]) -> list[Generation]:
        for request in requests:
            self._check(request)
        generations = [
            self._generation(request, self.tokenizer, deliver)
            for request, deliver in zip(requests, delivers, strict=True)
        ]
        self.adapters.assign(generations)
        self.loop.submit(generations)
        return generations

    def _tokens(self, request: Request) -> Iterator[Token]:
        events: queue.SimpleQueue[Token | GenerationError] = queue.SimpleQueue()
        (generation,) = self.submit([request], [events.put])
        try:
            while isinstance(event := events.get(), Token):
                yield event
                if event.finish_reason:
                    return
            raise event
        finally:
            generation.cancel()

    def _check(self, request: Request) -> None:
        length, context, size = len(request.prompt), self.limits.max_context, self.limits.vocabulary
        self.adapters.find(request.adapter)
        if not length:
            raise InputError(f"the prompt is empty: it has 0 tokens, and must have 1 to {context - 1}")
        if length + request.max_new_tokens > context:
            lengths = f"it has {length} tokens and {request.max_new_tokens} new ones are asked for"
            raise ContextLengthError(lengths + f", where {context - length} fit" * (length < context), context)
        if request.min_new_tokens > request.max_new_tokens:
            raise InputError(f"min_tokens is more than the {request.max_new_tokens} tokens that may be generated")
        for token in (min(request.prompt), max(request.prompt)):
            if not 0 <= token < size:
                raise InputError(f"the prompt has token id {token}, but the vocabulary is 0 to {size - 1}")
        choices = self._choices
        for name, ids in (("logit_bias", request.sampling.logit_bias), ("stop_token_ids", request.stop_ids)):
            if outside := [token for token in ids if not 0 <= token < choices]:
                raise InputError(f"{name} has token id {outside[0]}, but the vocabulary is 0 to {choices - 1}")
        if len(request.stop) > MAX_STOP_STRINGS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in request.stop):
            raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters each")


def _start_source(
    source: str | Path, weights: str | Path | None, tokenizer: str | Path | None, options: Options, peers: Peers
) -> tuple[Runner, str, Tokenizer]:
    """The runner for a checkpoint or a module, with the model's name and its tokenizer."""
    if program := open_as_program(source, options.revision):
        return _start_module(ModuleSource(program, options, weights, tokenizer), peers)
    if weights:
        raise InputError(f"--weights goes with a StableHLO module (.mlir), and {source} is not one")
    checkpoint = open_checkpoint(source, revision=options.revision)
    checkpoint = replace(checkpoint, tokenizer=choose_tokenizer(checkpoint.tokenizer, tokenizer))
    return start_runner(checkpoint, options, peers), checkpoint.name, checkpoint.tokenizer


def _start_module(source: ModuleSource, peers: Peers) -> tuple[Runner, str, Tokenizer]:
    options = source.options

    def whole_model(source: ModuleSource) -> Model:
        if needs_a_step(options) or options.dtype or options.quant == "q4_0":
            raise InputError(WHOLE_OPTIONS)
        return load_model(source.with_weights(), peers.devices[0], tuning=Tuning(options.quant, options.threads))

    if isinstance(choice := choose_module([source], peers, whole_model), str):
        raise InputError(choice)
    if isinstance(model := choice.model, ModuleRunner):
        return model, source.program.source, source.chosen_tokenizer()
    return start_runner(model, options, peers), model.name, model.tokenizer


def _integer(name: str, value: object) -> int:
    if not isinstance(value, int | Integral):
        raise InputError(f"{name} must be an integer, not {value!r}")
    return int(value)
