"""OpenAI's Responses API through its own client, with every reply validated against the client's types."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from server.api.openai import response_store

TOOL = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CHAT_TOOL = {"type": "function", "function": {"name": "add", "parameters": TOOL["parameters"]}}
CALLS = "".join(f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>\n' for a in (1, 22)).strip()
EVERYTHING = f"<think>\nHm.\n</think>\n\nAdding.\n{CALLS}"


@pytest.fixture
def responses(scripted):
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0)
    return client.responses


def validated(response):
    return Response.model_validate(response.to_dict(), strict=False)


def test_text(scripted, responses):
    scripted.will_write("Hello.")
    response = validated(responses.create(model="any", instructions="Be brief.", input="Hi", metadata={"a": "b"}))
    assert (response.output_text, response.status, response.metadata) == ("Hello.", "completed", {"a": "b"})
    prompt = scripted.rendered([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert scripted.prompts == [prompt]
    lengths = [len(scripted.reference.encode(each, add_special_tokens=False)) for each in (prompt, "Hello.</s>")]
    assert [response.usage.input_tokens, response.usage.output_tokens] == lengths


def test_the_stream_builds_the_same_response_from_valid_events(scripted, responses):
    scripted.will_write(EVERYTHING)
    with responses.stream(model="any", input="Hi", tools=[TOOL]) as stream:
        final = stream.get_final_response()
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (final.output[0].content[0].text, final.output_text) == ("Hm.", "Adding.")
    assert [item.arguments for item in final.output[2:]] == ['{"a": 1}', '{"a": 22}']

    scripted.will_write(EVERYTHING)
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    stream = responses.create(model="any", input="Hi", tools=[TOOL], stream=True)
    events = [adapter.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[-1].response.output
    for index, expected in enumerate(["Hm.", "Adding.", '{"a": 1}', '{"a": 22}']):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == expected


@pytest.mark.parametrize("way", ["items", "references", "previous_response_id"])
def test_a_conversation_goes_on_after_its_calls(scripted, responses, way):
    scripted.will_write(EVERYTHING, "Done.")
    first = validated(responses.create(model="any", instructions="Only once.", input="Hi", tools=[TOOL]))
    calls, question = first.output[2:], {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    outputs = [{"type": "function_call_output", "call_id": each.call_id, "output": "5"} for each in calls]
    fields = {
        "items": {"input": [question, *first.output, *outputs]},
        "references": {"input": [question, *({"id": item.id} for item in first.output), *outputs]},
        "previous_response_id": {"input": outputs, "previous_response_id": first.id},
    }
    assert responses.create(model="any", tools=[TOOL], **fields[way]).output_text == "Done."
    tool_calls = [{"function": {"name": "add", "arguments": {"a": a}}} for a in (1, 22)]
    answer = {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": tool_calls}
    history = [{"role": "user", "content": "Hi"}, answer, *[{"role": "tool", "content": "5"}] * 2]
    assert scripted.prompts[-1] == scripted.rendered(history, [CHAT_TOOL])


def test_the_input_items_are_listed_page_by_page(scripted, responses):
    scripted.will_write(EVERYTHING)
    first = responses.create(model="any", input="Hi", tools=[TOOL])
    more = [{"role": "user", "content": str(n), "id": "same"} for n in range(3)]
    second = responses.create(model="any", input=more, previous_response_id=first.id, max_output_tokens=1)
    adapter = pydantic.TypeAdapter(ResponseItem)
    items = [adapter.validate_python(each.to_dict()) for each in responses.input_items.list(second.id, limit=3)][::-1]
    assert [each.id for each in items[1:5]] == [each.id for each in first.output]
    assert [each.content[0].text for each in items if each.type == "message"] == ["Hi", "Adding.", "0", "1", "2"]
    after = responses.input_items.list(second.id, order="asc", after=items[5].id)
    assert ([each.id for each in after.data], after.has_more) == ([each.id for each in items[6:]], False)


def test_structured_output(scripted, responses):
    class Answer(pydantic.BaseModel):
        is_sunny: bool

    scripted.will_write("Prose")
    response = responses.parse(model="any", input="Hi", text_format=Answer, reasoning={"effort": "none"})
    assert isinstance(response.output_parsed, Answer)


def test_the_length_limit_leaves_it_incomplete(scripted, responses):
    scripted.will_write("A long answer")
    response = validated(responses.create(model="any", input="Hi", max_output_tokens=2))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_long_conversation_is_refused_or_loses_its_start(scripted, responses):
    history = [{"role": role, "content": f"{n}{'x' * 300}"} for n in range(9) for role in ("user", "assistant")][:-1]
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(model="any", input=history)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    responses.create(model="any", instructions="Stay.", input=history, truncation="auto", max_output_tokens=1)
    assert scripted.prompts[-1] == scripted.rendered([{"role": "system", "content": "Stay."}, *history[-5:]])
    counts = [
        responses.input_tokens.count(model="any", input=history, truncation=each) for each in ("disabled", "auto")
    ]
    prompts = [scripted.rendered(each) for each in (history, history[-5:])]
    assert [each.input_tokens for each in counts] == [
        len(scripted.reference.encode(each, add_special_tokens=False)) for each in prompts
    ]


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_CHARACTERS", 5000)])
def test_the_store_is_bounded(responses, monkeypatch, limit, value):
    monkeypatch.setattr(response_store, limit, value)
    oldest, _, newest = (responses.create(model="any", input="x" * 900, max_output_tokens=1) for _ in range(3))
    assert responses.retrieve(newest.id) == newest
    unstored = responses.create(model="any", input="Hi", max_output_tokens=1, store=False)
    responses.delete(newest.id)
    for gone in (oldest, newest, unstored):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            responses.create(model="any", input="Hi", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "background"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [TOOL | {"name": f"f{n}"} for n in range(129)]}, "limit is 128"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input_image"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": []}, "no messages"),
        ({"tool_choice": {"type": "function", "name": "absent"}, "tools": [TOOL]}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(responses, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        responses.create(**{"model": "any", "input": "Hi"} | fields)
