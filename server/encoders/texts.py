"""From a request's strings or token ids to the texts that an encoder runs: prompts, special tokens and truncation."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import tokenizers

from hloserve.checkpoints.checkpoint import TextEncoder
from hloserve.checkpoints.tokenizer import check_encodable
from hloserve.model.errors import InputError
from server.encoders.chat_texts import ChatTexts

# Tokenising a megabyte takes a second, so a long string is first tried by as many characters as could plausibly fit.
_CHARACTERS_PER_TOKEN = 16
_MARGIN_TOKENS = 128  # Those next to the end of such a part may differ from the whole string's.


Items = TypeVar("Items", str, list[int])
Strings = TypeVar("Strings", str, tuple[str, str])


class Text(NamedTuple):
    tokens: np.ndarray
    token_types: np.ndarray
    unpooled: int = 0  # Leading tokens that pooling leaves out.


class Truncation(NamedTuple):
    """A client's request to truncate what is too long."""

    length: int | None = None  # If it is less than the model's.
    keeps_end: bool = False


class TextError(InputError):
    """A problem with one of a request's texts, which the message names by its index."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"text {index} {problem}")
        self.index, self.problem = index, problem


class TooLongError(TextError):
    """A text has more tokens than the model takes, and the client did not ask to truncate it."""


class _Template:
    """The special tokens that a tokenizer puts around one string or a pair, learnt from a sample."""

    def __init__(self, sample: tokenizers.Encoding, has_types: bool) -> None:
        self.specials = sample.sequence_ids.count(None)
        self._parts = []
        for string, run in groupby(range(len(sample)), sample.sequence_ids.__getitem__):
            places = list(run)
            types = [sample.type_ids[place] if has_types else 0 for place in places]
            self._parts.append((string, [sample.ids[place] for place in places], types))

    def fill(self, *strings: list[int]) -> Text:
        tokens, token_types = [], []
        for string, specials, types in self._parts:
            tokens += specials if string is None else strings[string]
            token_types += types if string is None else types[:1] * len(strings[string])
        return Text(np.array(tokens, np.int32), np.array(token_types, np.int8))


class TextReader:
    """Turns a request's strings or ids into an encoder's texts. It may be used from several threads."""

    def __init__(self, encoder: TextEncoder) -> None:
        assert encoder.tokenizer.backend
        self._backend, self._pipeline = encoder.tokenizer.backend, encoder.pipeline
        self._max_length, self._vocabulary, self._padding_id = (
            encoder.max_length,
            encoder.vocabulary,
            encoder.padding_id,
        )
        self._single = _Template(self._backend.encode("a"), encoder.has_token_types)
        self._pair = _Template(self._backend.encode("a", "a"), encoder.has_token_types)
        self._chat = self._pipeline.messages and ChatTexts(encoder.tokenizer, self._pipeline.messages)

    def from_strings(
        self, strings: Sequence[str], prompt_name: str | None, truncation: Truncation | None
    ) -> list[Text]:
        prompt, room = self._prompt(prompt_name), self._room(self._single, truncation)
        if self._chat:
            return self._from_messages([(each,) for each in strings], prompt, truncation)
        unpooled = 0
        if prompt and not self._pipeline.pools_prompt:  # As sentence-transformers counts: all but the closing token.
            unpooled = len(self._backend.encode(prompt)) - bool(self._single.specials)
        texts = []
        for index, tokens in enumerate(self._tokenise([prompt + each for each in strings], truncation)):
            if len(tokens) > room and not truncation:
                raise self._too_long(index)
            texts.append(self._single.fill(_kept(tokens, room, truncation))._replace(unpooled=unpooled))
        return self._checked(texts)

    def from_ids(self, lists: Sequence[list[int]], truncation: Truncation | None) -> list[Text]:
        """A text of token ids. They are taken as they are, so they should include the special tokens."""
        length, texts = self._length(truncation), []
        for index, tokens in enumerate(lists):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
                raise InputError(
                    f"text {index} has token ids outside the vocabulary of 0 to {self._vocabulary - 1}; send strings, "
                    "which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
                )
            if len(tokens) > length and not truncation:
                raise self._too_long(index)
            kept = _kept(tokens, length, truncation)
            texts.append(Text(np.array(kept, np.int32), np.zeros(len(kept), np.int8)))
        return self._checked(texts)

    def from_pairs(
        self, pairs: Sequence[tuple[str, str]], truncation: Truncation | None, document_length: int | None = None
    ) -> list[Text]:
        """Texts of two strings. One that is too long loses tokens from its longer string first, as in transformers."""
        queries, documents = list(dict.fromkeys(query for query, _ in pairs)), [document for _, document in pairs]
        if self._chat:
            if document_length:
                kept = [_kept(each, document_length, truncation) for each in self._tokenise(documents, truncation)]
                documents = self._backend.decode_batch(kept, skip_special_tokens=False)
            pairs = [(query, document) for (query, _), document in zip(pairs, documents, strict=True)]
            return self._from_messages(pairs, self._prompt(None), truncation)
        firsts = dict(zip(queries, self._tokenise([self._prompt(None) + x for x in queries], truncation), strict=True))
        room, texts = self._room(self._pair, truncation), []
        for index, second in enumerate(self._tokenise(documents, truncation)):
            first = firsts[pairs[index][0]]
            second = _kept(second, document_length or len(second), truncation)
            if len(first) + len(second) > room and not truncation:
                raise self._too_long(index)
            shorter = min(len(first), len(second), room // 2)
            lengths = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            texts.append(self._pair.fill(_kept(first, lengths[0], truncation), _kept(second, lengths[1], truncation)))
        return self._checked(texts)

    def from_mixed(self, inputs: Sequence[list[str]], truncation: Truncation | None) -> list[Text]:
        """Texts of one string or of two, in any order. Each kind is tokenised as one batch."""
        singles = {index: each[0] for index, each in enumerate(inputs) if len(each) == 1}
        pairs = {index: (each[0], each[1]) for index, each in enumerate(inputs) if len(each) == 2}
        texts = _read_some(singles, lambda strings: self.from_strings(strings, None, truncation))
        texts |= _read_some(pairs, lambda strings: self.from_pairs(strings, truncation))
        return [texts[index] for index in range(len(inputs))]

    def _from_messages(
        self, inputs: Sequence[tuple[str, ...]], prompt: str, truncation: Truncation | None
    ) -> list[Text]:
        """Texts that the chat template makes of one string or two. One that is cut keeps the template's ending."""
        assert self._chat
        length, texts = self._length(truncation), []
        for index, tokens in enumerate(self._tokenise([self._chat.render(x, prompt) for x in inputs], truncation)):
            if len(tokens) > length and not truncation:
                raise self._too_long(index)
            if len(tokens) > length:
                ending = self._chat.ending(len(inputs[index]), prompt)[-length:]
                tokens = _kept(tokens, length, truncation)[: length - len(ending)] + ending
            texts.append(Text(np.array(tokens, np.int32), np.zeros(len(tokens), np.int8)))
        return self._checked(texts)

    def _too_long(self, index: int) -> TooLongError:
        limit = f"this model's maximum context length is {self._max_length} tokens"
        return TooLongError(index, f'is too long: {limit}; shorten it, or send "truncate": true')

    def _prompt(self, name: str | None) -> str:
        prompts = self._pipeline.prompts
        if name is not None and name not in prompts:
            raise InputError(f"prompt_name must be one of: {', '.join(prompts)}")
        return self._pipeline.default_prompt if name is None else prompts[name]

    def _length(self, truncation: Truncation | None) -> int:
        return min(self._max_length, (truncation and truncation.length) or self._max_length)

    def _room(self, template: _Template, truncation: Truncation | None) -> int:
        if (length := self._length(truncation)) <= template.specials:
            raise InputError(f"a length of {length} leaves no room beside the {template.specials} special tokens")
        return length - template.specials

    def _tokenise(self, strings: Sequence[str], truncation: Truncation | None) -> list[list[int]]:
        """The tokens of strings. One that is far too long gives only enough to show that, from the end that is kept."""
        for string in strings:
            check_encodable(string)
        enough = self._max_length + _MARGIN_TOKENS
        characters, results = enough * _CHARACTERS_PER_TOKEN, dict[int, list[int]]()
        while unfinished := [index for index in range(len(strings)) if index not in results]:
            parts = [_kept(strings[index], characters, truncation) for index in unfinished]
            encodings = self._backend.encode_batch_fast(parts, add_special_tokens=False)
            for index, encoding in zip(unfinished, encodings, strict=True):
                if len(encoding) > enough or len(strings[index]) <= characters:
                    results[index] = encoding.ids
            characters *= 4
        return [results[index] for index in range(len(strings))]

    def _checked(self, texts: list[Text]) -> list[Text]:
        """Refuses an id that the tokenizer has and the model lacks, which JAX would silently clamp."""
        for index, text in enumerate(texts):
            if not len(text.tokens):
                raise TextError(index, "has no tokens")
            if (highest := text.tokens.max()) >= self._vocabulary:
                raise TextError(index, f"has the token {self._backend.id_to_token(highest)}, which the model lacks")
            if self._padding_id is not None and self._padding_id in text.tokens:
                token = self._backend.id_to_token(self._padding_id)
                raise TextError(index, f"has the token {token}, which the model takes for padding")
        return texts


def _read_some(inputs: Mapping[int, Strings], read: Callable[[list[Strings]], list[Text]]) -> dict[int, Text]:
    """Reads some of a request's inputs. They, the texts and any error go by the index in the whole request."""
    if not inputs:
        return {}
    try:
        return dict(zip(inputs, read(list(inputs.values())), strict=True))
    except TextError as error:
        raise type(error)(list(inputs)[error.index], error.problem) from error


def _kept(items: Items, length: int, truncation: Truncation | None) -> Items:
    return items[max(0, len(items) - length) :] if truncation and truncation.keeps_end else items[:length]
