"""Speculative decoding with a draft model: a smaller model proposes tokens, and the next step verifies them.

The draft model has a scheduler and a KV cache of its own, and reads a request's text only when it is about to draft
for it. So it costs nothing while drafting does not pay. It chooses as the request does, with the same random numbers.
"""

import contextlib
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hloserve.model.errors import InputError
from hloserve.model.paging import Limits
from hloserve.model.sampling import log_normaliser
from server.engine.generation import Generation
from server.engine.runners.runner import Runner
from server.engine.sampling.chooser import TokenChooser
from server.engine.scheduling.scheduler import Chunk, Scheduler, Sequence
from server.engine.speculation.draft_policy import AcceptanceRate, Forecast, StepTime
from server.engine.speculation.lookup import MAX_DRAFT

_CPU_RIDGE, _ACCELERATOR_RIDGE = 10, 128  # See `StepTime`.
_FIRST_ACCEPTANCE = 0.6  # Assumed of a draft model that has not been tried.
_LOOKUP_ACCEPTANCE = 0.5
_START_MARGIN = 1.08  # The gain that a step must promise, since the draft model may first have to read the text.
_CONFIDENCE_BINS = 8


class _Guess(NamedTuple):
    token: int
    confidence: float  # Its probability by the draft model.


@dataclass(eq=False)
class _DraftState:
    """What the draft model keeps for one request."""

    generation: Generation
    sequence: Sequence  # As much of the text as it has been given.
    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(retention=0.97))
    guesses: list[_Guess] = field(default_factory=list)  # For the step that is running.
    cached_guesses: int = 0  # How many of them are in its KV cache.
    survival: float = 1.0  # The chance that all of them are accepted.


class Drafter:
    """Drafts for an engine's requests. `runner` is the draft model's, and `limits` are the verifying model's."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        own = runner.limits  # The other model's decodes wait for each of its steps, so none is a long one.
        self._scheduler = Scheduler.within(own._replace(step_tokens=own.mixed_step_tokens or own.step_tokens))
        self._runner = runner
        self._vocabulary = limits.vocabulary
        self._spare_rows = limits.step_logits - limits.max_batch
        ridge = _ACCELERATOR_RIDGE if runner.chooses_tokens else _CPU_RIDGE
        self._step_time, self._draft_time = StepTime(ridge), StepTime(ridge)
        self._acceptance = AcceptanceRate(retention=0.995)
        self._by_confidence = [AcceptanceRate(retention=0.999) for _ in range(_CONFIDENCE_BINS)]
        self._states: dict[Generation, _DraftState] = {}

    def would_draft(self, running: Collection[Generation]) -> bool:
        return bool(self._select_first(running, self._forecast(running)))

    def draft(self, running: Collection[Generation]) -> None:
        """Gives drafts to those of the running requests for which that pays."""
        forecast = self._forecast(running)
        if not (selected := self._select_first(running, forecast)):
            return
        choosers = {state: state.generation.chooser.fork() for state in selected}
        chunks = self._catch_up(selected)
        while chunks:
            started = time.perf_counter()
            guesses = self._guess(chunks, choosers)
            self._draft_time.record(sum(len(chunk.tokens) for chunk in chunks), time.perf_counter() - started)
            for chunk in chunks:
                if chunk.end <= len(chunk.sequence.tokens):  # Guesses count only once they are verified.
                    self._scheduler.advance(chunk.sequence, len(chunk.tokens))
            forecast.drafting_seconds += self._draft_time.seconds(len(chunks))
            continuing = [state for state, guess in guesses.items() if self._offer(state, guess, forecast)]
            chunks = self._next_chunks(self._select(continuing, forecast, len(running)), choosers)

    def record_step(self, tokens: int, seconds: float) -> None:
        """Learns from a step of the verifying model, once its tokens have been delivered."""
        self._step_time.record(tokens, seconds)
        self._draft_time.fade()
        for rate in (self._acceptance, *self._by_confidence):
            rate.fade()
        for state in self._states.values():
            state.acceptance.fade()
            if state.guesses:
                self._compare_guesses(state)

    def forget_requests(self, but: Collection[Generation] = ()) -> None:
        """Releases the draft model's pages of all other requests."""
        for generation in self._states.keys() - but:
            if (sequence := self._states.pop(generation).sequence).tokens:
                self._scheduler.remove(sequence)

    def _forecast(self, running: Collection[Generation]) -> Forecast:
        looked_up = sum(len(each.sequence.draft) for each in running)
        output = len(running) + _LOOKUP_ACCEPTANCE * looked_up
        return Forecast(self._step_time, self._draft_time, len(running) + looked_up, output)

    def _select_first(self, running: Collection[Generation], forecast: Forecast) -> list[_DraftState]:
        """The requests that should draft at all. Prompts come first, and a guess by lookup costs less."""
        self.forget_requests(but=running)
        if not running or not self._step_time.seconds(1) or any(each.sequence.uncomputed > 1 for each in running):
            return []
        for generation in running:
            if generation not in self._states:
                unread = Sequence([], cache_scope=generation.sequence.cache_scope)
                self._states[generation] = _DraftState(generation, unread)
        candidates = [state for generation, state in self._states.items() if not generation.sequence.draft]
        return self._select(candidates, forecast, len(running), _START_MARGIN)

    def _select(
        self, states: list[_DraftState], forecast: Forecast, requests: int, margin: float = 1.0
    ) -> list[_DraftState]:
        """The requests that should draft one more token."""
        usual = self._acceptance.estimate(_FIRST_ACCEPTANCE, 2)
        chances = {
            state: state.survival * state.acceptance.estimate(usual, 8) for state in states if self._has_room(state)
        }
        free_rows = max(0, self._spare_rows - (forecast.tokens - requests))
        best = sorted(chances, key=chances.__getitem__, reverse=True)[:free_rows]
        return best[: forecast.worth_drafting([chances[state] for state in best], margin)]

    def _has_room(self, state: _DraftState) -> bool:
        generation = state.generation
        in_context = self._runner.limits.max_context - len(generation.sequence.tokens)
        return len(state.guesses) < min(MAX_DRAFT, generation.remaining - 1, in_context)

    def _catch_up(self, states: list[_DraftState]) -> list[Chunk]:
        """The draft model's next step through the text that it has not read. A long text takes several."""
        for state in states:
            sequence, is_new = state.sequence, not state.sequence.tokens
            sequence.tokens += state.generation.sequence.tokens[len(sequence.tokens) :]
            if is_new:
                self._scheduler.add(sequence)
        return self._scheduler.schedule()

    def _guess(self, chunks: list[Chunk], choosers: dict[_DraftState, TokenChooser]) -> dict[_DraftState, _Guess]:
        """Runs a step of the draft model. A grammar that cannot go on gives no guess, and fails the request later."""
        step = self._runner.launch(chunks)
        states = {state.sequence: state for state in choosers}
        rows = [states.get(chunk.sequence) for chunk in chunks if chunk.logits]
        draws, guesses = {}, {}
        for row, state in enumerate(rows):
            if not state:
                continue
            sequence = state.generation.sequence
            tokens = sequence.tokens + sequence.draft
            with contextlib.suppress(InputError):
                if sequence.is_chosen_on_device:
                    draws[row] = choosers[state].draw(tokens)
                else:
                    logits = _padded(step.logits[row], self._vocabulary)
                    token = choosers[state].choose(logits, tokens)
                    guesses[state] = _Guess(token, math.exp(logits[token] - log_normaliser(logits)))
        if draws:
            self._runner.choose(step, draws)
        step.wait()
        for row, state in enumerate(rows):
            if state and row in draws:
                token, logprob = step.choice(row)
                guesses[state] = _Guess(token, math.exp(logprob))
        return guesses

    def _offer(self, state: _DraftState, guess: _Guess, forecast: Forecast) -> bool:
        """Adds the guess to the request's draft, unless it is too unlikely. Tells whether the draft may go on."""
        state.guesses.append(guess)
        state.survival *= self._bin_of(guess).estimate(0.3 + 0.6 * guess.confidence, 4)
        if not forecast.add_if_worth_verifying(state.survival):
            return False
        state.generation.add_to_draft(guess.token)
        return guess.token not in state.generation.chooser.end_ids

    def _next_chunks(self, states: list[_DraftState], choosers: dict[_DraftState, TokenChooser]) -> list[Chunk]:
        chunks = []
        for state in states:
            if chunk := self._scheduler.schedule_guess(state.sequence, state.generation.sequence.draft):
                choosers[state].advance(state.guesses[-1].token)
                state.cached_guesses += 1
                chunks.append(chunk)
        return chunks

    def _compare_guesses(self, state: _DraftState) -> None:
        """Counts the guesses up to the first wrong one, and keeps the right ones in the draft model's cache."""
        actual, right = state.generation.sequence.tokens[len(state.sequence.tokens) :], 0
        for guess, token in zip(state.guesses, actual, strict=False):
            for rate in (self._acceptance, state.acceptance, self._bin_of(guess)):
                rate.record(guess.token == token)
            if guess.token != token:
                break
            right += 1
        # The newest token is left out, since the next draft starts from its logits.
        kept = actual[:-1][: min(right, state.cached_guesses)]
        state.sequence.tokens += kept
        self._scheduler.advance(state.sequence, len(kept))
        state.guesses, state.cached_guesses, state.survival = [], 0, 1.0

    def _bin_of(self, guess: _Guess) -> AcceptanceRate:
        return self._by_confidence[min(int(guess.confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]


def _padded(logits: np.ndarray, size: int) -> np.ndarray:
    """The draft model's vocabulary may be padded to a smaller size than the model's."""
    return logits if len(logits) >= size else np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
