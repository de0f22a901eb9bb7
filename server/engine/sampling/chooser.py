"""How one request's next token is chosen: by its sampling settings, within its grammar and its least length."""

import copy
from typing import Self

import numpy as np

from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model import device_sampling
from hloserve.model.device_sampling import Draw
from hloserve.model.sampling import Sampler
from server.engine.request import Request
from server.engine.sampling.grammar import Constraint


class TokenChooser:
    """Chooses one request's tokens, from the first `choices` ids. `tokens` is the prompt and the output so far."""

    def __init__(self, request: Request, tokenizer: Tokenizer, choices: int) -> None:
        self._request, self._choices = request, choices
        self._sampler = Sampler(request.sampling)
        self.constraint = Constraint(request.grammar) if request.grammar else None
        heeds_eos = request.grammar or not request.ignore_eos
        self.end_ids = request.stop_ids | tokenizer.end_ids if heeds_eos else request.stop_ids

    @property
    def works_on_device(self) -> bool:
        sampling = self._request.sampling
        has_window = sampling.repetition_window and sampling.repetition_penalty != 1  # A device looks at all the text.
        return not self._request.steer and not has_window and device_sampling.supports(sampling)

    def fork(self) -> Self:
        """A copy that can follow draft tokens. It has the same random numbers, and its own place in the grammar."""
        fork = copy.copy(self)
        fork.constraint = self.constraint and self.constraint.fork()
        return fork

    def advance(self, token: int, piece: bytes = b"") -> None:
        """Moves the grammar past a token. `piece` is its text, in which a grammar may be waiting for its trigger."""
        if self.constraint:
            self.constraint.advance(token, piece)

    def choose(self, logits: np.ndarray, tokens: list[int]) -> int:
        """Chooses on the host."""
        logits = self._sampler.adjust(logits[: self._choices], tokens, len(self._request.prompt))
        if (allowed := self._allowed(tokens)) is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        return self._sampler.choose(logits, len(tokens))

    def draw(self, tokens: list[int]) -> Draw:
        """Describes the choice for a device to make."""
        return Draw(self._sampler.settings, tokens, len(self._request.prompt), self._allowed(tokens))

    def _allowed(self, tokens: list[int]) -> np.ndarray | None:
        """A bool for each id, or None if all are allowed."""
        allowed = self.constraint.allowed(self._choices) if self.constraint else None
        if len(tokens) - len(self._request.prompt) >= self._request.min_new_tokens:
            return allowed
        without_ends = np.ones(self._choices, bool) if allowed is None else allowed.copy()
        without_ends[[token for token in self.end_ids if 0 <= token < self._choices]] = False
        return without_ends if without_ends.any() else allowed  # A grammar that is complete allows nothing else.
