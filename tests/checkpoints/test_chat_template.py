"""Chat templates give the prompts that transformers gives."""

import json

import pytest
import transformers

from hloserve.checkpoints.chat_template import render_chat
from hloserve.checkpoints.sources import open_tokenizer
from hloserve.model.errors import InputError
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


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_chosen_as_in_transformers(as_files, tmp_path):
    templates = {
        "default": "\n  {% if true %}plain{% endif %}\n  ",
        "tool_use": "{{ tools | length }} tools\n\n",
        "rag": "x",
    }
    ours, theirs = saved_pair(tmp_path, templates, save_jinja_files=as_files)
    for tools in (None, [], TOOLS):
        assert render_chat(ours, MESSAGES, tools) == theirs.apply_chat_template(MESSAGES, tools, tokenize=False)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_every_special_token_reaches_the_template_and_is_one_token(file, tmp_path):
    saved_pair(tmp_path, "{{ pad_token }}|{{ unk_token }}|{{ image_token }}|{{ mask_token is defined }}")
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"image_token": "</s>"}
    named = {"pad_token": "<s>", "unk_token": "he"}
    if file == "tokenizer_config.json":
        added = {"content": "<new>", "lstrip": False, "rstrip": True, "normalized": False, "special": True}
        settings |= named | {"added_tokens_decoder": {"300": added}}
    (tmp_path / file).write_text(json.dumps(named))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours, theirs = open_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert render_chat(ours, MESSAGES) == theirs.apply_chat_template(MESSAGES, tokenize=False) == "<s>|he|</s>|False"
    assert ours.encode("then the <new>  fox") == theirs("then the <new>  fox").input_ids


def test_variables_cannot_replace_the_conversation(tmp_path):
    ours, _ = saved_pair(tmp_path, "{{ messages | length }} {{ add_generation_prompt }}")
    variables = {"messages": [], "add_generation_prompt": True}
    assert render_chat(ours, MESSAGES, add_generation_prompt=False, variables=variables) == "2 False"


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__[1] }}", "{% if"])
def test_a_template_that_fails_is_an_input_error(template, tmp_path):
    with pytest.raises(InputError, match="cannot render"):
        render_chat(saved_pair(tmp_path, template)[0], MESSAGES)
