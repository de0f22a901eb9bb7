"""One request in flight: it turns logits into tokens and text, and knows when it is done."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np

from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.device_sampling import Draw
from hloserve.model.errors import InputError
from hloserve.model.sampling import log_normaliser, most_likely
from server import logs
from server.engine.request import NO_TOKEN, FinishReason, GenerationError, Request, Token
from server.engine.runners.runner import Launched
from server.engine.sampling.chooser import TokenChooser
from server.engine.sampling.detokeniser import Detokeniser
from server.engine.scheduling.scheduler import Chunk, Sequence
from server.engine.speculation.lookup import PromptLookup

Deliver = Callable[[Token | GenerationError], None]
DraftSource = Literal["lookup", "model"]


class Generation:
    """A request in flight. `deliver` is called on the engine's thread, so it must not block.

    Only the first `choices` ids are chosen: models pad their vocabulary to a round size, past the tokenizer's.
    """

    def __init__(
        self, request: Request, tokenizer: Tokenizer, deliver: Deliver, *, choices: int, lookup: bool, on_device: bool
    ) -> None:
        self.request = request
        self.chooser = TokenChooser(request, tokenizer, choices)
        self.constraint = self.chooser.constraint
        self.sequence = Sequence(
            list(request.prompt),
            cache_scope=request.cache_scope,
            needs_all_logits=request.score_prompt,
            is_chosen_on_device=on_device and self.chooser.works_on_device,
            max_length=len(request.prompt) + request.max_new_tokens,
        )
        self.draft_source: DraftSource = "lookup"  # Of the draft that it has, or had last.
        self.prompt_scores = [Token(request.prompt[0], "")]  # Complete before the first token is delivered.
        self.outcome: str | None = None  # A finish reason, "cancelled" or "failed".
        self.request_id = logs.request_id.get()
        self.submitted_at = time.monotonic()
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self._tokenizer, self._deliver = tokenizer, deliver
        self._detokeniser = Detokeniser(request.stop, request.keep_stop)
        self._lookup = PromptLookup() if lookup else None
        self._device_draws = 0  # How many of its rows in the running step the device chooses for.

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - self.generated

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if any did."""
        return self._detokeniser.stopped

    def cancel(self) -> None:
        """Ends the request, from any thread. The engine frees its pages before the next step."""
        self.outcome = self.outcome or "cancelled"

    def fail(self, message: str, kind: type[GenerationError] = GenerationError) -> None:
        if not self.outcome:
            self.outcome = "failed"
            self._deliver(kind(message))

    def add_to_draft(self, token: int) -> None:
        """Adds a draft model's guess."""
        self.sequence.draft.append(token)
        self.draft_source = "model"

    def draws(self, chunk: Chunk, first_row: int) -> dict[int, Draw]:
        """What the device is to choose for the chunk, by row: the next token, and the one after each draft token."""
        tokens = self.sequence.tokens
        if not self.sequence.is_chosen_on_device or chunk.end < len(tokens):
            return {}
        draft = chunk.tokens[len(tokens) - chunk.start :]
        draws = [self.chooser.draw(tokens)]
        if draft:
            fork = self.chooser.fork()
            with contextlib.suppress(InputError):  # The draft has left the grammar.
                for count, token in enumerate(draft, 1):
                    fork.advance(token)
                    draws.append(fork.draw(tokens + draft[:count]))
        self._device_draws = len(draws)
        return dict(enumerate(draws, first_row + chunk.logits - len(draft) - 1))

    def consume(self, chunk: Chunk, step: Launched, first_row: int) -> int:
        """Turns the chunk's rows of the step into tokens, and returns how many of the chunk's tokens stand.

        A draft token stands only if it is the one that was sampled anyway, so drafts cannot change the output.
        """
        tokens, rows = self.sequence.tokens, range(first_row, first_row + chunk.logits)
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

        draft = chunk.tokens[newest + 1 :]
        accepted = self._verify(draft, step, rows)
        if self._lookup and draft and self.draft_source == "lookup":
            self._lookup.record(len(draft), accepted)
        self.sequence.draft = self._lookup.guess(tokens)[: max(0, self.remaining - 1)] if self._lookup else []
        self.draft_source = "lookup"
        return newest + 1 + accepted

    def _verify(self, draft: list[int], step: Launched, rows: range) -> int:
        """Emits a token from each row until one differs from the draft. Returns how many of the draft were accepted."""
        on_device, constraint = self.sequence.is_chosen_on_device, self.constraint
        awaits_trigger = constraint and not constraint.is_engaged
        if on_device:
            draft = draft[: self._device_draws - 1]
        for accepted, guess in enumerate(draft):
            if self._emit(step, rows[accepted]) != guess or self.outcome:
                return accepted
            if on_device and awaits_trigger and constraint and constraint.is_engaged:
                return accepted  # The device chose the later rows without the grammar.
        self._emit(step, rows[len(draft)])
        return len(draft)

    def _choose(self, step: Launched, row: int) -> tuple[int, float | None]:
        """The next token, and its log-probability if the device has computed it."""
        if self.sequence.is_chosen_on_device:
            return step.choice(row)
        tokens, steer = self.sequence.tokens, self.request.steer
        if steer and (dictated := steer(tokens[len(self.request.prompt) :])) is not None:
            return dictated, None
        return self.chooser.choose(step.logits[row], tokens), None

    def _emit(self, step: Launched, row: int) -> int:
        request, tokenizer = self.request, self._tokenizer
        token, logprob = self._choose(step, row)
        self.sequence.tokens.append(token)
        reason: FinishReason | None = None if self.remaining else "length"
        if token in self.chooser.end_ids:
            reason = "eos_token"
        is_hidden = reason == "eos_token" or (tokenizer.is_special(token) and token not in request.shown_ids)
        piece = b"" if is_hidden else tokenizer.token_bytes(token)
        if not reason:
            self.chooser.advance(token, piece)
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
        """The token with log-probabilities by the model's own distribution, before any penalty or temperature."""
        if (count := self.request.logprobs) is None:
            return token
        normaliser = log_normaliser(logits)
        ids = most_likely(logits[: self._tokenizer.size], count).tolist() if count else []
        likeliest = tuple((id, float(logits[id]) - normaliser) for id in ids)
        return replace(token, logprob=float(logits[token.id]) - normaliser, likeliest=likeliest)
