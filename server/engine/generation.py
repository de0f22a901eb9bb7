"""One request in flight: it turns logits into tokens and text, and knows when it is done."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from checkpoints.tokenizer import Tokenizer
from model.sampling import NOT_FINITE, Sampler, log_normaliser, most_likely
from server import logs
from server.engine.detokeniser import Detokeniser
from server.engine.grammar import Constraint
from server.engine.lookup import PromptLookup
from server.engine.request import NO_TOKEN, FinishReason, GenerationError, Request, Token
from server.engine.runner import Launched
from server.engine.scheduler import Chunk, Sequence

Deliver = Callable[[Token | GenerationError], None]


class Generation:
    """`deliver` is called on the engine's thread, so it must not block."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, deliver: Deliver, *, speculate: bool, on_device: bool
    ) -> None:
        self.request = request
        self.sequence = Sequence(list(request.prompt), adapter=request.adapter, needs_all_logits=request.score_prompt)
        self.sequence.max_length = len(request.prompt) + request.max_new_tokens
        needs_host = request.grammar or request.steer or request.min_new_tokens or request.sampling.needs_host
        if on_device and not needs_host:
            seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
            self.sequence.sampling = replace(request.sampling, seed=seed)
        self.prompt_scores = [Token(request.prompt[0], "")]  # Complete before the first token is delivered.
        self.outcome: str | None = None  # A finish reason, "cancelled" or "failed".
        self.request_id = logs.request_id.get()
        self.submitted_at = time.monotonic()
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self.constraint = Constraint(request.grammar) if request.grammar else None
        self._tokenizer, self._deliver = tokenizer, deliver
        heeds_eos = request.grammar or not request.ignore_eos
        self._end_ids = request.stop_ids | tokenizer.end_ids if heeds_eos else request.stop_ids
        self._sampler = Sampler(request.sampling)
        self._detokeniser = Detokeniser(request.stop, request.keep_stop)
        # A guess needs the last token on the host, and a device is kept busier by not waiting for that.
        self._lookup = PromptLookup() if speculate and not on_device else None

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - len(self.request.prompt)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the output, if any did."""
        return self._detokeniser.stopped

    def cancel(self) -> None:
        """Safe from any thread. The engine frees the request's pages before its next step."""
        self.outcome = self.outcome or "cancelled"

    def fail(self, message: str, kind: type[GenerationError] = GenerationError) -> None:
        if not self.outcome:
            self.outcome = "failed"
            self._deliver(kind(message))

    def consume(self, chunk: Chunk, step: Launched, first: int) -> int:
        """Takes the chunk's rows, from the `first` on, and returns how many of its tokens stand.

        A draft token stands only if it is the one that was sampled anyway, so drafts cannot change the output.
        """
        tokens, rows = self.sequence.tokens, range(first, first + chunk.logits)
        newest = len(tokens) - 1 - chunk.start  # Its place in the chunk. Prompt comes before it, and draft after.
        if self.sequence.needs_all_logits:
            for position, row in enumerate(rows[:newest], chunk.start + 1):
                if position == len(self.prompt_scores):  # A preempted sequence comes past twice.
                    self.prompt_scores.append(self._scored(Token(tokens[position], ""), step.logits[row]))
            rows = rows[newest:]
        if not rows:
            return len(chunk.tokens)
        self.sequence.needs_all_logits = False
        if not self.request.max_new_tokens:
            self.outcome = NO_TOKEN.finish_reason
            self._deliver(NO_TOKEN)
            return len(chunk.tokens)
        self.first_token_at = self.first_token_at or time.monotonic()

        draft, accepted = chunk.tokens[newest + 1 :], 0
        while self._emit(step, rows[accepted]) in draft[accepted : accepted + 1] and not self.outcome:
            accepted += 1
        if self._lookup:
            if draft:
                self._lookup.record(len(draft), accepted)
            self.sequence.draft = self._lookup.guess(tokens)[: max(0, self._remaining - 1)]
        return newest + 1 + accepted

    @property
    def _remaining(self) -> int:
        return self.request.max_new_tokens - self.generated

    def _choose(self, step: Launched, row: int) -> tuple[int, float | None]:
        if self.sequence.sampling:
            if not math.isfinite(step.choices[row][1]):
                raise FloatingPointError(NOT_FINITE)
            return step.choices[row]
        prompt_length, steer = len(self.request.prompt), self.request.steer
        if steer and (dictated := steer(self.sequence.tokens[prompt_length:])) is not None:
            return dictated, None
        # Models pad their vocabulary to a round size; the ids past the tokenizer's mean nothing.
        logits = step.logits[row, : self._tokenizer.size]
        logits = self._sampler.adjust(logits, self.sequence.tokens, prompt_length)
        if self.constraint:
            logits = self.constraint.restrict(logits)
        if self.generated < self.request.min_new_tokens:
            logits = self._without_ends(logits)
        return self._sampler.choose(logits), None

    def _without_ends(self, logits: np.ndarray) -> np.ndarray:
        masked = logits.copy()
        masked[[token for token in self._end_ids if 0 <= token < len(logits)]] = -np.inf
        return masked if masked.max() > -np.inf else logits  # A grammar that is complete allows nothing else.

    def _emit(self, step: Launched, row: int) -> int:
        request, tokenizer, constraint = self.request, self._tokenizer, self.constraint
        token, logprob = self._choose(step, row)
        self.sequence.tokens.append(token)
        reason: FinishReason | None = None if self._remaining else "length"
        if token in self._end_ids:
            reason = "eos_token"
        is_hidden = reason == "eos_token" or (tokenizer.is_special(token) and token not in request.shown_ids)
        piece = b"" if is_hidden else tokenizer.token_bytes(token)
        if constraint and not reason:
            constraint.advance(token, piece)
        text = self._detokeniser.add(piece, is_last=bool(reason), may_stop=self.generated > request.min_new_tokens)
        if self._detokeniser.stopped:
            reason = "stop_sequence"
        event = Token(token, text, logprob, reason)
        if request.logprobs or (request.logprobs == 0 and logprob is None):
            event = self._scored(event, step.logits[row])
        if reason:
            self.outcome = reason
        self._deliver(event)
        return token

    def _scored(self, token: Token, logits: np.ndarray) -> Token:
        """By the model's own distribution, before any penalty, temperature or grammar."""
        if (count := self.request.logprobs) is None:
            return token
        normaliser = log_normaliser(logits)
        ids = most_likely(logits[: self._tokenizer.size], count).tolist() if count else []
        likeliest = tuple((id, float(logits[id]) - normaliser) for id in ids)
        return replace(token, logprob=float(logits[token.id]) - normaliser, likeliest=likeliest)
