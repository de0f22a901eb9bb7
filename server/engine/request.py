"""What goes into the engine and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from hloserve.model.errors import InputError
from hloserve.model.sampling import Sampling
from server.engine.sampling.grammar import Grammar

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True, kw_only=True)
class Request:
    """A prompt, and how to continue it."""

    prompt: list[int]
    max_new_tokens: int  # With 0, the only event is NO_TOKEN.
    adapter: str | None = None  # The name of a LoRA adapter, or None for the base model.
    cache_scope: bytes = b""  # Only requests with the same one share pages of the prefix cache.
    min_new_tokens: int = 0  # Nothing ends the output before it is this long.
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()  # Further end tokens.
    keep_stop: bool = False  # Whether the text includes the stop string that ended it.
    ignore_eos: bool = False
    logprobs: int | None = None  # How many of the likeliest tokens to report beside each one's own log-probability.
    score_prompt: bool = False
    grammar: Grammar | None = None
    shown_ids: frozenset[int] = frozenset()  # Special tokens that appear in the text, such as a tool call's marker.
    steer: Callable[[list[int]], int | None] | None = None  # Given the output so far, it may dictate the next token.


@dataclass(frozen=True)
class Token:
    """One token of the output."""

    id: int
    text: str  # What became final with this token; the texts join into the whole output.
    logprob: float | None = None
    finish_reason: FinishReason | None = None
    likeliest: tuple[tuple[int, float], ...] = ()  # Ids and log-probabilities.


NO_TOKEN = Token(-1, "", finish_reason="length")  # Ends a request that only has its prompt scored.


@dataclass(frozen=True)
class Completion:
    """A request's whole output."""

    tokens: list[Token]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.tokens[-1].finish_reason


class ContextLengthError(InputError):
    """The prompt, with the output that is asked for, does not fit in the context."""

    def __init__(self, lengths: str, context: int) -> None:
        # Several client libraries recognise this error by these words, and then trim their history.
        super().__init__(f"the prompt is too long: {lengths}; this model's maximum context length is {context} tokens")


class UnknownAdapterError(InputError):
    """No adapter of that name is loaded."""


class GenerationError(RuntimeError):
    """The request was valid, but the engine could not finish it."""


class QueueFullError(GenerationError):
    """Too many requests are waiting already."""


class UnavailableError(GenerationError):
    """The model takes no more work, so the request should go to another server."""


class LateInputError(GenerationError, InputError):
    """The request's own fault, which showed only once it was running."""
