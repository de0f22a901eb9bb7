"""A tiny model that writes what a test tells it to, as far as the grammar lets it, and chat templates of each style."""

import dataclasses

import httpx
import numpy as np
import tokenizers

from hloserve.model.sampling import Sampler
from server.api.service import Service
from tests import models

CONTROL_TOKENS = ["<|turn|>", "<|tool_call|>", "[CALLS]", "[ID]", "[ARGS]", "[THINK]", "[/THINK]"]
ADDED_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def template(calls="", *, tools="{{ tools | tojson }}", thought="", opening="", check=""):
    """`calls` is the Jinja that writes the calls of the message `m`."""
    return (
        "{% if tools %}<|turn|>tools\n" + tools + "</s>{% endif %}"
        "{% for m in messages %}" + check + "<|turn|>{{ m.role }}\n" + thought + "{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + opening + "{% endif %}"
    )


def each_call(text, separator=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{text}{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}"
    )


JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
TAGGED_JSON = each_call("<tool_call>\n" + JSON_CALL + "}\n</tool_call>", "\n")
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THINKING = template(
    TAGGED_JSON, thought=THOUGHT, opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


def build_tokenizer():
    tokenizer = models.train_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(each, special=True) for each in CONTROL_TOKENS], special_tokens=True)
    tokenizer.add_tokens(ADDED_TOKENS)
    return tokenizer


class Scripted:
    """`prompts` has the text of each prompt that reached the engine, and `refused` each token that a grammar barred."""

    def __init__(self, engine, http: httpx.Client, service: Service, monkeypatch, tokenizer=build_tokenizer):
        self.engine, self.http, self.service, self._monkeypatch = engine, http, service, monkeypatch
        self.reference, self.prompts, self.refused, self._script = tokenizer(), [], [], []
        self.url = str(http.base_url)
        choose, submit = Sampler.choose, engine.submit

        def choose_as_told(sampler, logits, position):
            if self._script and np.isfinite(logits[self._script[0]]):
                return self._script.pop(0)
            self.refused += self._script[:1]
            self._script.clear()
            return choose(sampler, logits, position)

        def submit_noting_prompts(requests, delivers):
            self.prompts += [self.reference.decode(each.prompt) for each in requests]
            return submit(requests, delivers)

        monkeypatch.setattr(Sampler, "choose", choose_as_told)
        monkeypatch.setattr(engine, "submit", submit_noting_prompts)
        self.use(THINKING)

    def use(self, chat_template):
        self.reference.chat_template = chat_template
        tokenizer = dataclasses.replace(self.engine.tokenizer, chat_template=chat_template)
        self._monkeypatch.setattr(self.engine, "tokenizer", tokenizer)
        vars(self.service).pop("chats", None)

    def will_write(self, *replies, ends=True):
        """One for each coming request. After a reply that does not end, the model writes at random."""
        text = "".join(reply + ("</s>" if ends else "") for reply in replies)
        self._script[:] = self.reference.encode(text, add_special_tokens=False)

    def rendered(self, messages, tools=None, **variables):
        """The prompt as transformers makes it."""
        options = {"add_generation_prompt": not variables.get("continue_final_message")} | variables
        return self.reference.apply_chat_template(messages, tools, tokenize=False, **options)
