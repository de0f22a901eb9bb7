"""Text to token ids, and token ids back to bytes."""

import re
from dataclasses import dataclass, field
from functools import cached_property

import tokenizers
from gguf.vocab import bytes_to_unicode

from hloserve.model.errors import InputError
from hloserve.model.sampling import GenerationDefaults

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
_CHARACTER_OF_SPACE = bytes_to_unicode()[ord(" ")]
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def one_template(default: str | None, tool_use: str | None) -> str | None:
    """Joins a model's named chat templates into one, which chooses between them as transformers does."""
    if not tool_use:
        return default
    # Jinja drops the newline at a template's end and the one after a tag. A plus keeps the spaces before a tag.
    otherwise = default or "{{ raise_exception('the model has a template only for requests with tools') }}"
    tool_use, otherwise = tool_use.removesuffix("\n"), otherwise.removesuffix("\n")
    return f"{{% if tools is not none %}}\n{tool_use}{{%+ else %}}\n{otherwise}{{%+ endif %}}"


def check_encodable(text: str) -> None:
    """Refuses a string that is not Unicode. JSON can spell one, and the tokenizer would fail without saying why."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text has half of a surrogate pair at character {error.start}") from error


@dataclass(frozen=True)
class Tokenizer:
    """A decoder's tokenizer, with all else that its files say about generating text.

    Without a `backend`, only token ids go in, and the text that comes out is empty.
    """

    backend: tokenizers.Tokenizer | None = None
    end_ids: frozenset[int] = frozenset()
    chat_template: str | None = None
    template_tokens: dict[str, str] = field(default_factory=dict)  # Such as bos_token.
    generation_defaults: GenerationDefaults = field(default_factory=GenerationDefaults)

    def __post_init__(self) -> None:
        if self.backend:  # A saved tokenizer may carry its training's settings, which would cut prompts silently.
            self.backend.no_truncation()
            self.backend.no_padding()

    @cached_property
    def size(self) -> int | None:
        return self.backend.get_vocab_size() if self.backend else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.encoding(text, add_special_tokens=add_special_tokens).ids

    def encoding(self, text: str, *, add_special_tokens: bool = True) -> tokenizers.Encoding:
        if not self.backend:
            raise InputError("this model has no tokenizer; send a list of token ids, or name one with --tokenizer")
        check_encodable(text)
        # Unlike encode, encode_batch lets other threads run meanwhile.
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""
        return max(map(len, self.backend.get_vocab())) if self.backend else 1

    def refuse_if_longer(self, text: str, tokens: int) -> None:
        """Spares the seconds that it takes to tokenise a text that is plainly too long."""
        if self.backend and len(text) > tokens and (fewest := len(text) // self.longest_token) > tokens:
            raise InputError(f"the text has at least {fewest} tokens, and the limit is {tokens}")

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens) if self.backend else ""

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to the text before it. That may be only part of a character."""
        piece = (self.backend.id_to_token(token) if self.backend else None) or ""
        if byte := not self._is_byte_level and _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if not self._is_byte_level:  # Added tokens too: Gemma's runs of spaces are such.
            return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        if token not in self._added and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return piece.encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    @cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder() if self.backend else {}

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self.backend and self.backend.decoder
        return bool(decoder and decoder.decode(["a", _CHARACTER_OF_SPACE + "b"]) == "a b")
