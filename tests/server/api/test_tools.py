"""Tool calls and thinking through the `openai` client, for each way that chat templates write them."""

import json

import jsonschema
import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.scripted import JSON_CALL, TAGGED_JSON, THINKING, each_call, template

QUESTION = [{"role": "user", "content": "Weather?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "array", "items": {"type": "integer"}},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get"}},
]
CALLS = [("get_weather", {"city": '東京 "}{" \\ 😀\n<', "days": [1, 2], "unit": "C"}), ("get", {})]
SHORT_IDS = "{% for call in m.tool_calls or [] if call.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}"
ONE_CALL = "{% if (m.tool_calls or []) | length > 1 %}{{ raise_exception('one') }}{% endif %}"
ARGUMENT_TAGS = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
NO_THINKING = "{% if add_generation_prompt %}<think></think>{% endif %}"  # Or a random model may think without end.
STYLES = {
    "JSON in tags": template(TAGGED_JSON),
    "a list with ids": template(
        "[CALLS][" + each_call(JSON_CALL + ', "id": "{{ call.id }}"}', ", ") + "]", check=SHORT_IDS
    ),
    "control tokens": template(each_call("[CALLS]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}")),
    "argument tags": template(each_call(ARGUMENT_TAGS, "\n")),
    "one bare call": template(each_call(JSON_CALL.replace('"arguments"', '"parameters"') + "}"), check=ONE_CALL),
}


@pytest.fixture
def chat(scripted):
    """Asks twice, for the whole reply and for a stream, which must agree."""
    create = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0).chat.completions.create

    def chat(output, *, ends=True, **fields):
        fields = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 400} | fields
        scripted.will_write(output, ends=ends)
        chat.reply = create(**fields)
        scripted.will_write(output, ends=ends)
        chat.chunks, state = list(create(**fields, stream=True)), ChatCompletionStreamState()
        for chunk in chat.chunks:
            state.handle_chunk(chunk)
        whole, streamed = (summary(each.choices[0]) for each in (chat.reply, state.current_completion_snapshot))
        assert whole == streamed
        return whole

    return chat


def summary(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    fields = {"content": message.content, "reasoning": getattr(message, "reasoning_content", None), "calls": calls}
    return {key: value for key, value in fields.items() if value} | {"end": choice.finish_reason}


def as_json(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def calling(calls):
    entries = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


def as_trained(scripted, calls):
    """What a model that was trained on the template writes for these calls."""
    whole = scripted.rendered([*QUESTION, calling(calls)], TOOLS, add_generation_prompt=False)
    return whole.removeprefix(scripted.rendered(QUESTION, TOOLS)).removesuffix("</s>")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", STYLES)
def test_calls_are_read_in_the_templates_own_format(scripted, chat, style, choice):
    scripted.use(STYLES[style])
    calls = CALLS[:1] if style == "one bare call" else CALLS
    assert chat(as_trained(scripted, calls), tools=TOOLS, tool_choice=choice) == {
        "calls": as_json(calls),
        "end": "tool_calls",
    }
    assert scripted.prompts[0] == scripted.rendered(QUESTION, TOOLS)
    pieces = [each.function.arguments for chunk in chat.chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert len(pieces) > 20

    message = chat.reply.choices[0].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": "Sunny"} for each in message.tool_calls]
    assert chat("Fine.", messages=[*QUESTION, message, *results], tools=TOOLS) == {"content": "Fine.", "end": "stop"}
    assert "東京" in scripted.prompts[-1]
    assert not scripted.refused


@pytest.mark.parametrize("style", STYLES)
def test_a_model_that_writes_at_random_still_makes_valid_calls(scripted, chat, style):
    scripted.use(STYLES[style] + NO_THINKING)
    schema = {
        "type": "object",
        "properties": {"n": {"$ref": "#/$defs/n"}, "unit": {"enum": ["C", "F"]}, "is": {"type": "boolean"}},
        "required": ["n", "is"],
        "additionalProperties": False,
        "$defs": {"n": {"type": "integer", "minimum": 3, "maximum": 70}},
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}, TOOLS[1]]
    for seed in range(2):
        named = {"type": "function", "function": {"name": "f"}}
        reply = chat("", ends=False, tools=tools, tool_choice=named, temperature=2, seed=seed, max_tokens=900)
        ((name, arguments),) = reply["calls"]
        assert name == "f"
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    ("instructions", "output"),
    [
        ("Reply with <|tool_call|> and a list.", "<|tool_call|>[{0}, {1}]"),
        ("Put calls in <tool_call></tool_call>.", "<tool_call>\n{0}\n</tool_call>\n<tool_call>{1}</tool_call>"),
        (None, "<tool_call>[{0}, {1}]</tool_call>"),
        ("Reply with <|tool_call|> and a list.", "<tool_call>[{0}, {1}]"),
    ],
    ids=["a marker", "a pair of tags", "no word of tools", "not as it was told"],
)
def test_templates_that_do_not_write_calls(scripted, chat, instructions, output):
    scripted.use(template(tools=f"{instructions} {{{{ tools | tojson }}}}" if instructions else ""))
    objects = [json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in CALLS]
    reply = chat("Let me see.\n" + output.format(*objects), tools=TOOLS)
    assert reply == {"content": "Let me see.", "calls": as_json(CALLS), "end": "tool_calls"}
    assert "get_weather" in scripted.prompts[0]

    chat("Fine.", messages=[*QUESTION, chat.reply.choices[0].message], tools=TOOLS)
    assert all(
        text in scripted.prompts[-1]
        for text in [*objects, "<|tool_call|>[" if "|" in str(instructions) else "<tool_call>\n"]
    )


def test_a_template_that_takes_only_alternating_turns_gets_everything_as_text(scripted, chat):
    scripted.use(template(tools="", check="{{ raise_exception('no') if m.role != loop.cycle('user', 'assistant') }}"))
    results = [{"role": "tool", "tool_call_id": "a", "content": text} for text in ("Sunny", "Noon")]
    chat(
        "Fine.",
        messages=[{"role": "system", "content": "Be brief."}, *QUESTION, calling(as_json(CALLS)), *results],
        tools=TOOLS,
    )
    first, second, third, _ = scripted.prompts[0].split("</s>")
    assert all(text in first for text in ("Be brief.", "get_weather", "Weather?"))
    assert ("東京" in second, "Sunny" in third, "Noon" in third) == (True, True, True)


def test_a_result_is_marked_if_the_template_would_pass_it_off_as_the_users(scripted, chat):
    scripted.use(THINKING.replace("{{ m.role }}", "{{ m.role | replace('tool', 'user') }}"))
    chat("Fine.", messages=[*QUESTION, calling(as_json(CALLS[1:])), {"role": "tool", "content": "Noon"}], tools=TOOLS)
    assert "user\n<tool_response>Noon</tool_response>" in scripted.prompts[0]


def test_a_call_that_the_model_starts_by_itself_is_held_to_the_schema(scripted, chat):
    schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    reply = chat('Hm.<tool_call>{"name": "f", "arguments": {"city": 7', tools=tools, parallel_tool_calls=False)
    assert reply == {"content": "Hm.", "calls": [("f", '{"city": "Paris"}')], "end": "tool_calls"}


@pytest.mark.parametrize("text", ["a <tool b ", '{"name": "Ada", "age": 3}', " {", " \n", "So <think>a</think> "])
def test_text_that_only_looks_like_a_call_or_a_thought_is_kept(chat, text):
    assert chat(text, tools=TOOLS) == {"content": text, "end": "stop"}


def test_a_call_that_starts_outside_the_grammar_is_only_text(chat):
    text = '{ "name"   :"get", "arguments": 7}'
    assert chat(text, tools=TOOLS) == {"content": text, "end": "stop"}


def test_a_call_that_is_cut_off_ends_for_length(scripted, chat):
    start = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Ro'
    length = len(scripted.reference.encode(start, add_special_tokens=False))
    assert chat(start, tools=TOOLS, max_tokens=length) == {"calls": [("get_weather", '{"city": "Ro')], "end": "length"}


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("style", STYLES)
def test_a_call_that_is_cut_off_before_its_arguments_leaves_no_markup(scripted, chat, style, choice):
    scripted.use(STYLES[style])
    call = as_trained(scripted, CALLS[:1])
    to_name = len(scripted.reference.encode(call[: call.index("get_weather") + 5], add_special_tokens=False))
    for limit in (1, 2, to_name):
        assert chat(call, tools=TOOLS, tool_choice=choice, max_tokens=limit) == {"end": "length"}
    assert chat(call, tools=TOOLS, tool_choice="required", stop="get_w") == {"end": "stop"}


def test_a_tag_that_is_cut_off_is_left_out(scripted, chat):
    scripted.use(template(TAGGED_JSON, check="{# <thought></thought> #}"))
    for text, kept in [("<thou", {}), ("<thought>So.</thou", {"reasoning": "So."}), ("So. <tool_", {"content": "So."})]:
        length = len(scripted.reference.encode(text, add_special_tokens=False))
        assert chat(text, tools=TOOLS, max_tokens=length) == kept | {"end": "length"}


def test_a_tool_may_leave_out_what_the_template_takes_for_granted(scripted, chat):
    """The first template reads a tool as those of the Hermes models do."""
    signature = "{{ t.function.name + ': ' + t.function.description }}{{ t.function.parameters.properties | list }}"
    scripted.use(template(TAGGED_JSON, tools="{% for t in tools %}" + signature + "{% endfor %}"))
    assert chat(as_call := '<tool_call>{"name": "get", "arguments": {}}</tool_call>', tools=TOOLS[1:])["calls"]
    whole = {"name": "get", "description": "", "parameters": {"type": "object", "properties": {}}}
    assert scripted.prompts[-1] == scripted.rendered(QUESTION, [{"type": "function", "function": whole}])

    typed = "{% for p in t.function.parameters.properties.values() %}{{ 'a ' + p.type }}{% endfor %}"
    scripted.use(template(TAGGED_JSON, tools="{% for t in tools %}" + signature + typed + "{% endfor %}"))
    assert chat(as_call, tools=TOOLS)["calls"] == [("get", "{}")]
    assert json.dumps(TOOLS[0]["function"]) in scripted.prompts[-1]


def test_a_json_schema_without_a_schema_is_any_object(chat):
    output = {"type": "json_schema", "json_schema": {"name": "anything"}}
    assert chat('{"a": [1]}', response_format=output)["content"] == '{"a": [1]}'
    assert chat("Prose", response_format=output, max_tokens=1, reasoning_effort="none")["content"].startswith("{")


@pytest.mark.parametrize("style", ["JSON in tags", "one bare call"])
def test_tools_beside_a_response_format_give_a_call_or_json(scripted, chat, style):
    scripted.use(STYLES[style])
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False}
    fields = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
    }
    assert chat(as_trained(scripted, CALLS[:1]), **fields)["calls"] == as_json(CALLS[:1])
    assert chat('{"name": "Ada"}', **fields) == {"content": '{"name": "Ada"}', "end": "stop"}
    assert not scripted.refused
    chat("Sure", **fields | {"max_tokens": 2})
    assert scripted.reference.decode(scripted.refused) == "SS"


@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "^(?!a)"},
        {"not": {"type": "string"}},
        {"$ref": "#/nowhere"},
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(chat, awkward):
    schema = {"type": "object", "properties": {"pattern": {"type": "integer"}, "x": awkward}}
    function = {"name": "odd", "parameters": schema}
    output = '<tool_call>{"name": "odd", "arguments": {"pattern": 1}}</tool_call>'
    assert chat(output, tools=[{"type": "function", "function": function}])["calls"] == [("odd", '{"pattern": 1}')]
    with pytest.raises(openai.BadRequestError, match="the parameters of odd: "):
        chat(output, tools=[TOOLS[0], {"type": "function", "function": function | {"strict": True}}])


@pytest.mark.parametrize(
    ("low", "high"), [(-(2**63), 2**63 - 1), (-5, 2**63 - 1), (2**62 + 1, 2**62 + 5000), (-(10**18) - 1, -(10**17) - 1)]
)
def test_large_integer_bounds_hold(chat, low, high):
    schema = {"type": "integer", "minimum": low, "maximum": high}
    output = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}
    assert chat(str((low + high) // 2), response_format=output)["content"] == str((low + high) // 2)
    for outside in (low - 1, high + 1):
        assert low <= int(chat(str(outside), response_format=output)["content"]) <= high


@pytest.mark.parametrize(
    ("chat_template", "output"),
    [
        (THINKING, "<think>\nSo <tool_call> it is.\n</think>\n\n"),
        (template(TAGGED_JSON, opening="<think>\n"), "So <tool_call> it is.\n</think>\n\n"),
        (
            template(TAGGED_JSON, thought="{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}"),
            "[THINK]So it is.[/THINK]",
        ),
        (template(TAGGED_JSON, check="{# <thought></thought> #}"), "\n<thought>So it is.</thought>"),
    ],
    ids=["opened by the model", "opened by the prompt", "control tokens", "plain text"],
)
def test_thinking_comes_apart_from_the_answer(scripted, chat, chat_template, output):
    scripted.use(chat_template)
    thought = output[output.index("So") : output.index("is.") + 3]
    assert chat(output + "Rain.") == {"reasoning": thought, "content": "Rain.", "end": "stop"}
    usage, answer = chat.reply.usage, scripted.reference.encode("Rain.</s>", add_special_tokens=False)
    assert 0 < usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens - len(answer)

    call = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
    assert chat(output + call, tools=TOOLS) == {"reasoning": thought, "calls": [("get", "{}")], "end": "tool_calls"}
    output, thought = (each.replace("<tool_call> ", "") for each in (output.lstrip(), thought))
    assert chat(output + call, tools=TOOLS, tool_choice="required")["reasoning"] == thought
    reply = chat(output + '{"a": 1}', response_format={"type": "json_object"})
    assert reply == {"reasoning": thought, "content": '{"a": 1}', "end": "stop"}
    assert not scripted.refused


def test_thinking_that_is_cut_off_is_not_the_answer(chat):
    assert chat("<think>abcdef", max_tokens=3).keys() == {"reasoning", "end"}


def test_template_variables_and_earlier_thinking_reach_the_template(scripted, chat):
    history = [*QUESTION, {"role": "assistant", "content": "Rain.", "reasoning_content": "Clouds."}, *QUESTION]
    chat("No.", messages=history, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    chat("No.", messages=history, reasoning_effort="none")
    assert set(scripted.prompts) == {scripted.rendered(history, enable_thinking=False)}
    assert scripted.prompts[0] != scripted.rendered(history)


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_the_last_message_can_be_continued(scripted, chat, content):
    scripted.use(THINKING.replace("{{ m.content }}", content))
    history = [*QUESTION, {"role": "assistant", "content": "It will "}]
    assert chat(" rain.", messages=history, extra_body={"continue_final_message": True})["content"] == " rain."
    assert scripted.prompts[0] == scripted.rendered(history, continue_final_message=True)


@settings(derandomize=True, max_examples=12, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(['"', "\\", "{", "}", "\n", " ", "é", "😀", "</param", "<", "a"])).map("".join))
@pytest.mark.parametrize("style", ["JSON in tags", "argument tags"])
def test_any_string_survives_as_an_argument(scripted, chat, style, city):
    scripted.use(STYLES[style])
    calls = [("get_weather", {"city": city})]
    assert chat(as_trained(scripted, calls), tools=TOOLS)["calls"] == as_json(calls)
