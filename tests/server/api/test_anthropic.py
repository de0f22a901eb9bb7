"""Anthropic's Messages API through its own client, with every reply validated against the client's types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

QUESTION = [{"role": "user", "content": "Hi"}]
TOOL = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CHAT_TOOL = {"type": "function", "function": {"name": "add", "parameters": TOOL["input_schema"]}}
CALLS = "".join(f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>\n' for a in (1, 22)).strip()
THINKING = {"type": "enabled", "budget_tokens": 1024}


def client_of(url, key="unused"):
    return anthropic.Anthropic(base_url=str(url), api_key=key, max_retries=0)


@pytest.fixture
def create(scripted):
    """Asks twice, for the whole message and for a stream, which must agree."""
    messages = client_of(scripted.url).messages

    def create(output, *, ends=True, **fields):
        fields = {"model": "any", "messages": QUESTION, "max_tokens": 4096, "extra_body": {"temperature": 0}} | fields
        scripted.will_write(output, ends=ends)
        whole = Message.model_validate(messages.create(**fields).to_dict())
        scripted.will_write(output, ends=ends)
        with messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        assert comparable(whole) == comparable(streamed)
        return whole

    return create


def comparable(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True, warnings=False) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens, prompt_tokens(message)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_text_and_its_count(scripted, create):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    message = create("Hello.", system=system)
    assert (message.content[0].text, message.stop_reason) == ("Hello.", "end_turn")
    prompt = scripted.rendered([{"role": "system", "content": "Be brief."}, *QUESTION], enable_thinking=False)
    assert scripted.prompts[0] == prompt
    count = client_of(scripted.url).messages.count_tokens(model="any", system=system, messages=QUESTION)
    assert (
        count.input_tokens == prompt_tokens(message) == len(scripted.reference.encode(prompt, add_special_tokens=False))
    )


def test_thinking_tool_use_and_results(scripted, create):
    first = create(f"<think>\nHm.\n</think>\n\nAdding.\n{CALLS}", tools=[TOOL], thinking=THINKING)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, [each.input for each in calls]) == ("Hm.", "Adding.", [{"a": 1}, {"a": 22}])
    assert (first.stop_reason, bool(thought.signature)) == ("tool_use", True)

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "5"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "too large", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert create("Done.", messages=history, tools=[TOOL], thinking=THINKING).content[0].text == "Done."
    tool_calls = [{"function": {"name": "add", "arguments": {"a": a}}} for a in (1, 22)]
    expected = [
        *QUESTION,
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": tool_calls},
        {"role": "tool", "content": "5"},
        {"role": "tool", "content": "Error: too large"},
        {"role": "user", "content": "Go on."},
    ]
    assert scripted.prompts[-1] == scripted.rendered(expected, [CHAT_TOOL])


def test_the_events_are_valid_and_in_order(scripted):
    scripted.will_write(f"<think>Hm.</think>Adding.{CALLS}")
    fields = {"model": "any", "messages": QUESTION, "max_tokens": 200, "tools": [TOOL], "thinking": THINKING}
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    stream = client_of(scripted.url).messages.create(**fields, stream=True)
    types = [adapter.validate_python(event.to_dict()).type for event in stream]
    frame = [each for each in types if each != "content_block_delta"]
    assert frame == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "add"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_forced_call_is_the_only_block(create, choice):
    assert [block.input for block in create(CALLS, tools=[TOOL], tool_choice=choice).content] == [{"a": 1}]


def test_thinking_ends_at_its_budget(create):
    message = create("<think>ABCDEFGH", thinking={"type": "enabled", "budget_tokens": 7})
    assert (message.content[0].thinking, message.content[1].text) == ("ABCDEF", "GH")


def test_the_ways_to_stop(create):
    stopped = create("One. Two. Three.", stop_sequences=["never", ". Tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ". Tw")
    assert create("One. Two.", max_tokens=2).stop_reason == "max_tokens"
    long = [{"role": "user", "content": "x" * 2000}]
    assert create("y" * 50, messages=long).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistants_is_continued(scripted, create):
    history = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert create(" so.", messages=history).content[0].text == " so."
    assert scripted.prompts[0] == scripted.rendered(history, continue_final_message=True)


def test_structured_output(scripted):
    class Answer(pydantic.BaseModel):
        is_sunny: bool

    scripted.will_write("Prose")
    message = client_of(scripted.url).messages.parse(
        model="any", messages=QUESTION, max_tokens=50, output_format=Answer
    )
    assert isinstance(message.parsed_output, Answer)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"extra_body": {"thread": {"type": "continue"}}}, "thread"),
        ({"messages": [{"role": "system", "content": "x", "clear_at": "next_user_message"}]}, "clear_at"),
    ],
)
def test_errors_have_the_protocols_shape(create, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create("", **fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert (error.type, named in error.message) == ("invalid_request_error", True)


def test_the_models_are_listed_in_this_protocol_too(scripted):
    models = client_of(scripted.url).models
    (listed,) = (anthropic.types.ModelInfo.model_validate(each.to_dict()) for each in models.list(limit=1))
    assert (listed.id, listed.max_input_tokens) == (scripted.engine.name, 2048)
    assert models.retrieve(listed.id).display_name == listed.display_name
    assert not models.list(after_id=listed.id).data


def test_the_key_goes_in_its_own_header(tiny_engine, serving):
    fields = {"model": "any", "messages": QUESTION, "max_tokens": 1}
    with serving(tiny_engine, "s3cret") as http:
        assert client_of(http.base_url, "s3cret").messages.create(**fields).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client_of(http.base_url, "wrong").messages.create(**fields)
    assert refusal.value.body["error"]["type"] == "authentication_error"
