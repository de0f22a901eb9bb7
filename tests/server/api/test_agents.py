"""What Codex and Claude Code send, through the protocols' own clients, with replies validated against their types."""

import json
import logging
import re

import anthropic
import lark
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseItem, ResponseStreamEvent

from server.api import agents
from tests.server.api.test_tools import NO_THINKING, STYLES, as_trained

QUESTION = [{"role": "user", "content": "Hi"}]
NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"type": "function", "name": "add", "parameters": NUMBER}
RUN = {"type": "custom", "name": "run", "description": "Runs code."}
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": [ADD, RUN]}
CODE = 'say("é\\n", 😀)\n\t{}'
EDITS = r"""
start: "Begin" LF edit+ ["End"i] -> edits
edit: (SIGN | "=" ~ 2..3) /[^\x00-`{-\U0010ffff]{1,3}/ "\"" DIGIT LF
SIGN: "*"..","
%import common.LF
%import common (DIGIT)
"""


@pytest.fixture
def client(scripted):
    return openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def claude(scripted):
    return anthropic.Anthropic(base_url=scripted.url, api_key="unused", max_retries=0)


def written(*calls):
    objects = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def offered(scripted):
    """The names of the tools in the last prompt."""
    found = re.match(r"<\|turn\|>tools\n(.*?)</s>", scripted.prompts[-1])
    return [each["function"]["name"] for each in json.loads(found[1])] if found else []


def events_of(stream):
    return [pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each.to_dict()) for each in stream]


def test_hosted_tools_and_their_calls_are_left_out_and_logged_once(scripted, client, claude, caplog):
    agents._log_once.cache_clear()
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
    with caplog.at_level(logging.INFO, "hloserve"):
        for _ in range(2):
            tools = [*hosted, ADD | {"defer_loading": True}]
            response = client.responses.create(
                model="any", input=[searched, *QUESTION], tools=tools, max_output_tokens=1
            )
    assert ([each.name for each in response.tools], offered(scripted)) == (["add"], ["add"])
    assert caplog.text.count("'web_search'") == 1

    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
        {"name": "add", "input_schema": NUMBER, "defer_loading": True},
    ]
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Found."},
    ]
    history = [*QUESTION, {"role": "assistant", "content": blocks}, *QUESTION]
    claude.messages.create(model="any", max_tokens=1, messages=history, tools=tools)
    assert (offered(scripted), "assistant\nFound.</s>" in scripted.prompts[-1]) == (["add"], True)


@pytest.mark.parametrize("place", ["tools", "input"])
def test_namespaces_and_custom_tools_are_called_and_answered(scripted, client, place):
    calls = written(("maths.add", {"a": 1}), ("maths.run", {"input": CODE}), ("run", {"input": ""}))
    added = {"type": "additional_tools", "role": "developer", "tools": [MATHS, RUN]}
    fields = {"tools": [MATHS, RUN], "input": QUESTION} if place == "tools" else {"input": [added, *QUESTION]}
    scripted.will_write(calls)
    events = events_of(client.responses.create(model="any", stream=True, **fields))
    response = events[-1].response
    assert [each.to_dict(exclude_none=True) | {"id": 0, "call_id": 0} for each in response.output] == [
        {"id": 0, "call_id": 0, "status": "completed"} | each
        for each in (
            {"type": "function_call", "namespace": "maths", "name": "add", "arguments": '{"a": 1}'},
            {"type": "custom_tool_call", "namespace": "maths", "name": "run", "input": CODE},
            {"type": "custom_tool_call", "name": "run", "input": ""},
        )
    ]
    deltas = [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 5) == (CODE, True)
    assert events_of(client.responses.retrieve(response.id, stream=True)) == events
    assert events_of(client.responses.retrieve(response.id, stream=True, starting_after=6)) == events[7:]

    shown = [{"type": "input_text", "text": "Look: "}, {"type": "input_image", "image_url": "data:,"}]
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": shown} for each in response.output]
    following = {"tools": fields.get("tools", []), "previous_response_id": response.id, "input": results}
    last = client.responses.create(model="any", max_output_tokens=1, **following)
    assert (offered(scripted), calls in scripted.prompts[-1]) == (["maths.add", "maths.run", "run"], True)
    assert scripted.prompts[-1].count(f"tool\nLook: {agents.UNSEEN}") == 3
    assert client.responses.input_tokens.count(model="any", **following).input_tokens == last.usage.input_tokens
    for item in client.responses.input_items.list(last.id):
        pydantic.TypeAdapter(ResponseItem).validate_python(item.to_dict())


@pytest.mark.parametrize("style", ["JSON in tags", "argument tags"])
def test_a_custom_tools_text_is_held_to_its_grammar(scripted, client, style):
    scripted.use(STYLES[style] + NO_THINKING)

    def text(syntax, definition, **fields):
        tool = RUN | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
        choice = {"type": "custom", "name": "run"}
        (call,) = client.responses.create(model="any", input="Hi", tools=[tool], tool_choice=choice, **fields).output
        return call.input

    assert re.fullmatch(r"\d\d-[ab]", text("regex", r"^[0-9]{2}-[ab]$", temperature=2))
    for seed in range(2):
        lark.Lark(EDITS).parse(
            text("lark", EDITS.replace("edit+", "edit~1..3"), temperature=2, extra_body={"seed": seed})
        )
    scripted.use(STYLES[style])
    for definition, wanted in [
        (EDITS, 'Begin\n,ab"1\n===z"0\neND'),
        ("start: /[\\s\\S]+/", CODE),
        ('start: "(" start? ")"', "(())"),  # No regular expression says this, so it is only described.
    ]:
        scripted.will_write(as_trained(scripted, [("run", {"input": wanted})]))
        assert text("lark", definition) == wanted
        assert json.dumps(definition.strip())[1:-1] in scripted.prompts[-1]


def test_chat_completions_take_custom_tools_too(scripted, client):
    fields = {"model": "any", "tools": [{"type": "custom", "custom": {"name": "run"}}]}
    scripted.will_write(call := written(("run", {"input": CODE})))
    reply = client.chat.completions.create(messages=QUESTION, **fields)
    message = ChatCompletion.model_validate(reply.to_dict()).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "run", "input": CODE}
    client.chat.completions.create(messages=[*QUESTION, message, *QUESTION], max_tokens=1, **fields)
    assert call in scripted.prompts[-1]


def test_a_deferred_tool_is_offered_once_the_clients_search_has_found_it(scripted, client):
    search = {"type": "tool_search", "execution": "client", "parameters": NUMBER}
    tools = [search, ADD | {"defer_loading": True}, RUN | {"defer_loading": True}]
    scripted.will_write(written(("tool_search", {"a": 1})))
    (call,) = events_of(client.responses.create(model="any", input="Hi", tools=tools, stream=True))[-1].response.output
    assert (call.type, call.arguments, offered(scripted)) == ("tool_search_call", {"a": 1}, ["tool_search"])
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": tools[1:2]}
    client.responses.create(model="any", input=[*QUESTION, call, found], tools=tools, max_output_tokens=1)
    assert offered(scripted) == ["tool_search", "add"]


def test_a_reference_or_an_addition_loads_a_deferred_tool(scripted, claude):
    tools = [{"name": f"t{n}", "input_schema": NUMBER, "defer_loading": n > 0} for n in range(200)]
    history = list(QUESTION)

    def offered_after(role, *blocks):
        history.append({"role": role, "content": list(blocks)})
        claude.beta.messages.create(model="any", max_tokens=1, messages=history, tools=tools)
        return offered(scripted)

    assert offered_after("assistant", {"type": "tool_use", "id": "a", "name": "t0", "input": {}}) == ["t0"]
    found = [{"type": "tool_reference", "tool_name": "t150"}, {"type": "image", "source": {}}]
    assert offered_after("user", {"type": "tool_result", "tool_use_id": "a", "content": found}) == ["t0", "t150"]
    assert re.search(r"tool\n[^<]*cannot see[^<]*t150</s>", scripted.prompts[-1])
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "t0"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "t7"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tools[0] | {"name": "new"}}},
    ]
    assert offered_after("system", *changes) == ["t150", "t7", "new"]


def test_the_billing_line_does_not_defeat_the_prefix_cache(scripted, client, claude):
    rules = "Be brief. " * 40
    lines = [f"x-anthropic-billing-header: cc_version=2.1.0; cch={each};" for each in ("11aa1", "22bb2")]
    for system in ([{"type": "text", "text": text} for text in (lines[0], rules)], f"{lines[1]}\n{rules}"):
        usage = claude.messages.create(model="any", max_tokens=1, messages=QUESTION, system=system).usage
    assert usage.input_tokens <= 16 < usage.cache_read_input_tokens

    messages = [{"role": "system", "content": f"{lines[0]}\n{rules}"}, {"role": "user", "content": lines[1]}]
    client.chat.completions.create(model="any", messages=messages, max_tokens=1)  # As a gateway passes it on.
    client.responses.create(model="any", input=messages, max_output_tokens=1)
    assert scripted.prompts[-2:] == [scripted.rendered([{"role": "system", "content": rules}, messages[1]])] * 2


def test_the_reported_requests(scripted, shared):
    cases = map(json.loads, (shared / "reported" / "requests.jsonl").read_text().splitlines())
    replies = [scripted.http.post(each["route"], json=each["body"]) for each in cases if "rerank" not in each["route"]]
    assert {each.status_code for each in replies} == {200}
