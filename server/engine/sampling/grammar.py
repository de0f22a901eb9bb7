"""Structured output: llguidance says which tokens keep the text inside a grammar."""

import codecs
import contextlib
import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import llguidance
import numpy as np

from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError
from server.engine.sampling.rehearsal import rehearse
from server.engine.sampling.schemas import Schema, json_rule, simplified, without_fragile_keywords

MAX_GRAMMAR_BYTES = 100_000
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # The shape of a control token's name, such as <think> or [ARGS].

# Is given the output piece by piece. Once a grammar should hold, it returns the text that the grammar starts with.
Trigger = Callable[[str], str | None]


class Vocabulary:
    """The tokenizer as llguidance sees it. There a control token is not text, and a grammar must name it by its id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        ends = sorted(id for id in tokenizer.end_ids if 0 <= id < (tokenizer.size or 0))
        if not tokenizer.backend or not ends:
            raise InputError("structured output needs a tokenizer with an end token, and this model has none")
        self._backend = tokenizer.backend
        self.tokenizer = llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=ends)

    def control_id(self, text: str) -> int | None:
        id = self._backend.token_to_id(text)
        return id if id is not None and self.tokenizer.is_special_token(id) else None

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in TAG.split(text):
            id = self.control_id(part)
            ids += self.tokenizer.tokenize_str(part) if id is None else [id]
        return ids

    def literal(self, text: str) -> str:
        """The Lark expression for exactly this text."""
        parts = [(part, self.control_id(part)) for part in TAG.split(text) if part]
        return " ".join(json.dumps(part, ensure_ascii=False) if id is None else f"<[{id}]>" for part, id in parts)


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar, which requests may share."""

    matcher: llguidance.LLMatcher
    vocabulary: Vocabulary
    new_trigger: Callable[[], Trigger] | None = None  # If set, the output is free until a request's trigger fires.


class GrammarCompiler:
    """Compiles grammars. That may take seconds, so call it off the event loop and off the engine's thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def enforceable(self, schema: Any, *, is_strict: bool) -> Schema:
        """The part of a client's schema that compiles. For a strict one, that must be all of it."""
        schema = simplified(schema)
        check_size(json.dumps(schema))
        if not is_strict:
            with contextlib.suppress(InputError):
                self.from_lark(f"start: {json_rule(schema, is_strict=False)}")
                return schema
            schema = without_fragile_keywords(schema)
        self.from_lark(f"start: {json_rule(schema, is_strict=is_strict)}")
        return schema

    def from_lark(self, text: str, new_trigger: Callable[[], Trigger] | None = None) -> Grammar:
        vocabulary = self.vocabulary
        limits = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        try:
            grammar = llguidance.LLMatcher.grammar_from_lark(text)
            rehearse(grammar)
            matcher = llguidance.LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        except ValueError as error:
            raise InputError(f"the schema or pattern cannot be used: {str(error)[:300]}") from error
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # A grammar that nothing satisfies fails only here.
        if problem := trial.get_error():
            reason = re.split(r"\n +\d+ \| ", problem)[0]  # The rest quotes our grammar, which the client never saw.
            raise InputError(f"the schema or pattern cannot be used: {reason[:300]}")
        return Grammar(matcher, vocabulary, new_trigger)


def regex_rule(pattern: str) -> str:
    """The pattern as the body of a Lark rule."""
    check_size(pattern)
    try:
        return f"/{llguidance.regex_to_lark(pattern, '')}/" if pattern else '""'
    except ValueError as error:
        raise InputError(f"the schema or pattern cannot be used: {str(error)[:300]}") from error


def check_size(source: str) -> None:
    if len(source) > MAX_GRAMMAR_BYTES:
        raise InputError(f"the schema or pattern is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes")


class Constraint:
    """One request's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._trigger = grammar.new_trigger() if grammar.new_trigger else None
        self._matcher = None if self._trigger else grammar.matcher.deep_copy()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def is_engaged(self) -> bool:
        return self._matcher is not None

    def fork(self) -> Self:
        """A copy that can follow draft tokens. If the grammar has not been triggered, the copy never is."""
        fork = copy.copy(self)
        fork._matcher, fork._trigger = self._matcher and self._matcher.deep_copy(), None
        return fork

    def allowed(self, count: int) -> np.ndarray | None:
        """Whether the grammar allows each of the first `count` ids next. None until it has been triggered."""
        if not self._matcher:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InputError(f"the schema or pattern cannot be followed any further: {self._matcher.get_error()[:300]}")
        return np.unpackbits(bits, count=count, bitorder="little").view(bool)

    def advance(self, token: int, piece: bytes) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        elif self._trigger and (start := self._trigger(self._decoder.decode(piece))):
            matcher, vocabulary = self._grammar.matcher.deep_copy(), self._grammar.vocabulary
            half_character = vocabulary.tokenizer.tokenize_bytes(self._decoder.getstate()[0])
            # If what came with the trigger is already outside the grammar, the output stays plain text.
            if matcher.consume_tokens(vocabulary.encode(start) + half_character):
                self._matcher = matcher
            self._trigger = None
