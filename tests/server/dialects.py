"""A small chat template in each of the formats that models use, with what such a model writes.

The outputs are spelt out as the formats' documentation has them, and do not come from the templates.
"""

from dataclasses import dataclass, replace

import tokenizers

from tests.server.scripted import THOUGHT, build_tokenizer, each_call, template

TEXT = '東京 "}{" it\'s \\ 😀\n<a, b=1)'
ARGUMENTS = {
    "code": "007",
    "is": True,
    "more": {"by": {"x": False}, "tags": ["a", None, -1.5]},
    "note": None,
    "text": TEXT,
}
CALLS = [("get_it", ARGUMENTS), ("get", {})]
MORE = {
    "type": "object",
    "properties": {
        "by": {"type": "object"},
        "tags": {"type": "array", "items": {"type": ["string", "null", "number"]}},
    },
}
PROPERTIES = {
    "code": {"type": "string"},
    "is": {"type": "boolean"},
    "more": MORE,
    "note": {"type": ["string", "null"]},
    "text": {"type": "string", "description": "Any."},
}
SCHEMAS = {"get_it": {"type": "object", "properties": PROPERTIES, "required": ["text"]}, "get": None}

ESCAPED = '"東京 \\"}{\\" it\'s \\\\ 😀\\n<a, b=1)"'
NESTED = '{"by": {"x": false}, "tags": ["a", null, -1.5]}'
JSON = f'{{"code": "007", "is": true, "more": {NESTED}, "note": null, "text": {ESCAPED}}}'

END_TOKENS = ["</s>", "<|call|>", "<|return|>", "<|tool_response>", "<|observation|>"]
CONTROL_TOKENS = [
    *END_TOKENS,
    *("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|assistant|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<calls>", "</calls>", "<call>", "</call>", "<sep>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]


def dialect_tokenizer():
    tokenizer = build_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(each, special=True) for each in CONTROL_TOKENS], special_tokens=True)
    return tokenizer


@dataclass(frozen=True, kw_only=True)
class Dialect:
    template: str
    first: str  # The first of CALLS, as a model writes it.
    second: str | None  # What it adds for the second, if it can.
    closing: str = ""
    thought: str | None = None  # What comes before either, for the thought "So.".
    answer: str = "Fine."
    preface: str = "Hm."  # Text before calls.
    end: str = "</s>"  # The token after calls.

    def calls(self, count):
        return self.first + (self.second if count > 1 else "") + self.closing


def each_argument(text, separator="", items="f.arguments | items"):
    return f"{{% for key, value in {items} %}}{text}{{{{ '' if loop.last else {separator!r} }}}}{{% endfor %}}"


def tagged(pattern, yes, nothing):
    values = {"code": "007", "is": yes, "more": NESTED, "note": nothing, "text": TEXT}
    return "".join(pattern.format(key, value) for key, value in values.items())


XML = Dialect(
    template=template(
        each_call(
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument(
                "<parameter={{ key }}>\n{{ value | tojson if value is mapping else value }}\n</parameter>\n"
            )
            + "</function>\n</tool_call>",
            "\n",
        ),
        thought=THOUGHT,
        opening="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
    ),
    first="<tool_call>\n<function=get_it>\n"
    + tagged("<parameter={}>\n{}\n</parameter>\n", "True", "None")
    + "</function>\n</tool_call>",
    second="\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
    thought="So.\n</think>\n\n",
)

KEYS_AND_VALUES = Dialect(
    template="{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}"
    "{{ '\\n' }}<think>{{ m.reasoning_content }}</think>{% endif %}{{ '\\n' ~ m.content if m.content }}"
    "{% if m.tool_calls %}"
    + each_call(
        "{{ '\\n' }}<tool_call>{{ f.name }}\n"
        + each_argument(
            "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n"
        )
        + "</tool_call>"
    )
    + "{% endif %}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:"
    "{{ '\\n<think></think>' if enable_thinking is false }}{% endif %}",
    first="\n<tool_call>get_it\n"
    + tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", "true", "null")
    + "</tool_call>",
    second="\n<tool_call>get\n</tool_call>",
    thought="\n<think>So.</think>",
    answer="\nFine.",
    end="<|observation|>",
)

TAGS_FOR_QUOTES = Dialect(
    template="{% macro write(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    + each_argument("{{ key }}:{{ write(value) }}", ",", "v | dictsort")
    + "}{% elif v is sequence %}[{% for each in v %}{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + template(
        each_call("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>") + "<|tool_response>",
        thought="{% if m.thinking and m.tool_calls %}<|channel>thought\n{{ m.thinking }}\n<channel|>{% endif %}",
    ),
    first='<|tool_call>call:get_it{code:<|"|>007<|"|>,is:true,more:{by:{x:false},tags:[<|"|>a<|"|>,null,-1.5]},'
    f'note:null,text:<|"|>{TEXT}<|"|>}}<tool_call|>',
    second="<|tool_call>call:get{}<tool_call|>",
    thought="<|channel>thought\nSo.\n<channel|>",
    end="<|tool_response>",
)

PYTHON = Dialect(
    template=template(
        "<|tool_call_start|>["
        + each_call("{{ f.name }}(" + each_argument("{{ key }}={{ value | pprint }}", ", ") + ")", ", ")
        + "]<|tool_call_end|>"
    ),
    first="<|tool_call_start|>[get_it(code='007', is=True, more={'by': {\"x\": false}, 'tags': ['a', None, -1.5]}, "
    f"note=None, text={TEXT!r})",
    second=", get()",
    closing="]<|tool_call_end|>",
)

# It takes only text for the arguments, only without content, and closes only a second call.
FENCED_JSON = Dialect(
    template="{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is none %}<calls>"
    + each_call("<call>function<sep>{{ f.name }}\n```json\n{{ f.arguments + '\\n' }}```</call>", "\n")
    + "{{ '</calls></s>' if m.tool_calls | length > 1 }}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}",
    first=f"<calls><call>function<sep>get_it\n```json\n{JSON}\n```</call>",
    second="\n<call>function<sep>get\n```json\n{}\n```</call>",
    closing="</calls>",
)

NAME_AS_METADATA = Dialect(
    template="{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}"
    "<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
    first=f"get_it\n{JSON}",
    second="<|assistant|>get\n{}",
    answer="\nFine.",
    preface="\nHm.<|assistant|>",
    end="<|observation|>",
)

NEXT = "<|end|><|start|>assistant"
CHANNELS = Dialect(
    template="Effort: {{ reasoning_effort | default('medium') }} {{ tools | tojson }}{% for m in messages %}"
    "{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}",
    first=f"<|channel|>commentary to=functions.get_it <|constrain|>json<|message|>{JSON}",
    second=None,
    thought=f"<|channel|>analysis<|message|>So.{NEXT}",
    answer="<|channel|>final<|message|>Fine.",
    preface=f"<|channel|>commentary<|message|>Hm.{NEXT}",
    end="<|call|>",
)

DIALECTS = {
    "XML": XML,
    "keys and values": KEYS_AND_VALUES,
    "tags for quotes": TAGS_FOR_QUOTES,
    "Python": PYTHON,
    "Python by the vocabulary": replace(PYTHON, template=template()),
    "fenced JSON": FENCED_JSON,
    "name as metadata": NAME_AS_METADATA,
    "channels": CHANNELS,
}
