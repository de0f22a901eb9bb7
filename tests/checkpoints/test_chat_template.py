"""Chat templates give the prompts that transformers gives."""

import pytest
import transformers

from checkpoints.chat_template import render_chat
from checkpoints.sources import open_tokenizer
from model.errors import InputError
from tests import models

MESSAGES = [
    {"role": "user", "content": "Où est <b>Zürich</b>?", "name": None},
    {"role": "assistant", "content": "In Switzerland.", "reasoning": "A city."},
]
TOOLS = [{"type": "function", "function": {"name": "größe", "parameters": {"b": "<", "a": 1}}}]
TEMPLATES = {
    "tojson": "{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ tools | tojson(true) }}",
    "generation": "{% for m in messages %}\n {% generation %}\n{{ m.content }}\n {% endgeneration %}\n{% endfor %}",
    "date": "{{ strftime_now('%Y') }}",
    "loop controls": "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}",
    "fields": "{% for m in messages %}{{ 'name' in m }} {{ m.thinking }} {{ m.reasoning_content }}{% endfor %}",
    "variables": "{{ enable_thinking }} {{ documents is none }} {{ bos_token }} {{ eos_token }}",
}


def saved_pair(folder, template, **options):
    tokenizer = models.train_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder, **options)
    return open_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(name, tmp_path):
    ours, theirs = saved_pair(tmp_path, TEMPLATES[name])
    variables = {"enable_thinking": False, "eos_token": "END"}
    expected = theirs.apply_chat_template(MESSAGES, TOOLS, tokenize=False, **variables)
    assert render_chat(ours, MESSAGES, TOOLS, variables=variables) == expected


def test_variables_cannot_replace_the_conversation(tmp_path):
    ours, _ = saved_pair(tmp_path, "{{ messages | length }} {{ add_generation_prompt }}")
    variables = {"messages": [], "add_generation_prompt": True}
    assert render_chat(ours, MESSAGES, add_generation_prompt=False, variables=variables) == "2 False"


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__[1] }}", "{% if"])
def test_a_template_that_fails_is_an_input_error(template, tmp_path):
    with pytest.raises(InputError, match="cannot render"):
        render_chat(saved_pair(tmp_path, template)[0], MESSAGES)
