"""Each format of calls and thinking through each protocol's own client: whole, streamed, and sent back with results."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.dialects import CALLS, DIALECTS, END_TOKENS, SCHEMAS, dialect_tokenizer
from tests.server.scripted import Scripted

pytestmark = pytest.mark.slow

QUESTION = {"role": "user", "content": "Weather?"}
PARAMETERS = {name: schema or {"type": "object", "properties": {}} for name, schema in SCHEMAS.items()}


@pytest.fixture(scope="module")
def served(serving_tokenizer):
    tokenizer = dialect_tokenizer()
    end_ids = tokenizer.convert_tokens_to_ids(END_TOKENS)
    with serving_tokenizer(tokenizer, max_position_embeddings=8192, eos_token_id=end_ids) as served:
        yield served


@pytest.fixture
def scripted(served, monkeypatch):
    return Scripted(*served, monkeypatch, dialect_tokenizer)


def chat_completions(url, history, choice, streams):
    """Like the other two, gives the thinking, the text, the calls, and the messages that answer those."""
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).chat.completions.create
    reply = create(
        model="any",
        messages=history,
        tools=[{"type": "function", "function": {"name": k, "parameters": v}} for k, v in PARAMETERS.items()],
        tool_choice={"type": "function", "function": {"name": "get_it"}} if choice == "named" else choice,
        reasoning_effort="high",
        stream=streams,
    )
    if streams:
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    return (
        getattr(message, "reasoning_content", ""),
        message.content or "",
        [(each.function.name, json.loads(each.function.arguments)) for each in calls],
        [message, *({"role": "tool", "tool_call_id": each.id, "content": "Sunny"} for each in calls)],
    )


def responses(url, history, choice, streams):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).responses
    reply = client.create(
        model="any",
        input=history,
        tools=[{"type": "function", "name": k, "parameters": v, "strict": False} for k, v in PARAMETERS.items()],
        tool_choice={"type": "function", "name": "get_it"} if choice == "named" else choice,
        reasoning={"effort": "high"},
        stream=streams,
    )
    events = list(reply) if streams else []
    reply = events[-1].response if streams else reply
    calls = [each for each in reply.output if each.type == "function_call"]
    deltas = [each.delta for each in events if each.type == "response.function_call_arguments.delta"]
    assert not streams or "".join(deltas) == "".join(each.arguments for each in calls)
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Sunny"} for each in calls]
    return (
        "".join(part.text for each in reply.output if each.type == "reasoning" for part in each.content),
        reply.output_text,
        [(each.name, json.loads(each.arguments)) for each in calls],
        [*reply.output, *results],
    )


def messages(url, history, choice, streams):
    client = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
    choices = {"auto": {"type": "auto"}, "required": {"type": "any"}, "named": {"type": "tool", "name": "get_it"}}
    fields = {
        "model": "any",
        "messages": history,
        "tools": [{"name": name, "input_schema": schema} for name, schema in PARAMETERS.items()],
        "tool_choice": choices[choice],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "high"},
        "max_tokens": 2000,
    }
    if streams:
        with client.stream(**fields) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.create(**fields)
    calls = [each for each in reply.content if each.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Sunny"} for each in calls]
    return (
        "".join(each.thinking for each in reply.content if each.type == "thinking"),
        "".join(each.text for each in reply.content if each.type == "text"),
        [(each.name, each.input) for each in calls],
        [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}],
    )


@pytest.mark.parametrize("choice", ["auto", "required", "named"])
@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_every_protocol_reads_the_calls_and_sends_back_the_same_prompt(scripted, dialect, choice):
    scripted.use(dialect.template)
    start, thought = (dialect.thought, "So.") if dialect.thought else ("", "")
    count, second_prompts = 2 if dialect.second and choice != "named" else 1, set()
    for ask in (chat_completions, responses, messages):
        for streams in (False, True):
            scripted.will_write(start + dialect.calls(count) + dialect.end, ends=False)
            *found, more = ask(scripted.url, [QUESTION], choice, streams)
            assert found == [thought, "", CALLS[:count]]

        scripted.will_write(start + dialect.answer)
        assert ask(scripted.url, [QUESTION, *more], "auto", False)[1:3] == ("Fine.", [])
        second_prompts.add(scripted.prompts[-1])
    (prompt,) = second_prompts
    assert ("東京" in prompt, prompt.count("Sunny"), scripted.refused) == (True, count, [])
