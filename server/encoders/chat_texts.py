"""The strings of an encoder that was trained on a chat template, as a language model that reranks is."""

from itertools import takewhile

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.checkpoint import Messages
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.errors import InputError

_ROLES = {1: ("user",), 2: ("query", "document")}  # By the number of strings, as sentence-transformers has them.


class ChatTexts:
    def __init__(self, tokenizer: Tokenizer, messages: Messages) -> None:
        if not tokenizer.chat_template:
            raise InputError("its texts go through a chat template, and its tokenizer has none")
        self._tokenizer, self._messages = tokenizer, messages

    def render(self, strings: tuple[str, ...], prompt: str) -> str:
        turns = [("system", prompt)] * bool(prompt) + list(zip(_ROLES[len(strings)], strings, strict=True))
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._messages.has_parts else text}
            for role, text in turns
        ]
        return render_chat(self._tokenizer, messages, add_generation_prompt=self._messages.add_generation_prompt)

    def ending(self, strings: int, prompt: str) -> list[int]:
        """The tokens that follow the last string, whatever that is."""
        samples = (self.render((word,) * strings, prompt) for word in ("a", "b"))
        first, second = (self._tokenizer.encode(each, add_special_tokens=False)[::-1] for each in samples)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return [token for token, _ in shared][::-1]
