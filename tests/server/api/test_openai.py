import json
import re
from typing import Literal

import huggingface_hub
import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers

from tests import models

PROMPT = list(range(20, 60))
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time"}},
]


def client_of(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def complete(tiny_http):
    return lambda **fields: client_of(tiny_http).completions.create(**{"model": "any", "prompt": PROMPT} | fields)


@pytest.fixture
def chat(smollm_http):
    defaults = {"model": "any", "messages": QUESTION, "temperature": 0, "max_tokens": 40}
    return lambda **fields: client_of(smollm_http).chat.completions.create(**defaults | fields)


def decode(ids):
    return models.train_tokenizer().decode(ids, skip_special_tokens=True)


def test_completions_agree_with_transformers(tiny, complete):
    reply = complete(prompt=[PROMPT, PROMPT[:5]], max_tokens=9, temperature=0, extra_body={"ignore_eos": True})
    assert [choice.text for choice in reply.choices] == [decode(tiny.greedy(each, 9)) for each in (PROMPT, PROMPT[:5])]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[1].finish_reason) == (
        45,
        18,
        "length",
    )


def test_n_choices_differ_and_stream_as_they_are_returned(complete):
    whole = complete(n=3, seed=-5)
    *chunks, last = complete(n=3, seed=-5, stream=True, stream_options={"include_usage": True})
    streamed = ["".join(each.choices[0].text for each in chunks if each.choices[0].index == i) for i in range(3)]
    assert streamed == [choice.text for choice in whole.choices]
    assert len(set(streamed)) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_echo_scores_the_prompt(tiny, complete):
    scores = complete(max_tokens=1, echo=True, logprobs=2, temperature=0).choices[0].logprobs
    expected = torch.tensor(tiny.logits(PROMPT)).log_softmax(-1)
    assert scores.token_logprobs[0] is None
    np.testing.assert_allclose(
        scores.token_logprobs[1:], [*expected[range(39), PROMPT[1:]], expected[39].max()], atol=1e-4
    )


def test_penalties_and_bias_follow_the_documented_formula(tiny, complete):
    tokens, bias = list(PROMPT), np.zeros(300)
    bias[[70, 71, 1]] = 7, 6, -100
    for _ in range(30):
        counts = np.bincount(np.array(tokens[40:], int), minlength=300)
        tokens.append(int((tiny.logits(tokens)[-1] + bias - 0.4 * counts - 1.5 * (counts > 0)).argmax()))
    fields = {"frequency_penalty": 0.4, "presence_penalty": 1.5, "logit_bias": {"70": 7, "71": 6, "1": -100}}
    assert complete(max_tokens=30, temperature=0, **fields).choices[0].text == decode(tokens[40:])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"logit_bias": dict.fromkeys(map(str, range(2000)), 0)}, "limit of 1024"),
        ({"best_of": 3}, "best_of"),
        ({"logit_bias": {"300": 1}}, "token id 300"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"prompt": [PROMPT, [999]]}, "token id 999"),
        ({"prompt": ["a"] * 9, "n": 4}, "limit of 32"),
        ({"extra_body": {"mirostat": 1}}, "mirostat is not supported"),
        ({"extra_body": {"stop_token_ids": [300]}}, "stop_token_ids has token id 300"),
        ({"max_tokens": 2, "extra_body": {"min_tokens": 3}}, "min_tokens"),
    ],
)
def test_refusals_have_the_shape_that_the_client_knows(complete, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(**fields)
    assert named in refusal.value.body["message"]


def test_models(smollm_http):
    models_route = client_of(smollm_http).models
    assert [model.id for model in models_route.list()] == [models_route.retrieve(models.SMOLLM).id] == [models.SMOLLM]


def test_chat_uses_the_template_as_transformers_does(chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM)
    reply = chat(logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert reply.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    )
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
    assert all(
        each.top_logprobs[0].logprob == each.logprob > each.top_logprobs[1].logprob for each in choice.logprobs.content
    )
    chunks = [chunk.choices[0] for chunk in chat(stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].delta.role, chunks[-1].finish_reason) == ("assistant", "stop")


def test_a_template_or_a_prompt_with_bos_gets_exactly_one(tiny_http):
    text = "<s>user: hi\nassistant:"
    expected = len(models.train_tokenizer()(text, add_special_tokens=False).input_ids)
    for route, body in [
        ("chat/completions", {"messages": [{"role": "user", "content": "hi"}]}),
        ("completions", {"prompt": text}),
    ]:
        assert (
            tiny_http.post(f"/v1/{route}", json=body | {"max_tokens": 1}).json()["usage"]["prompt_tokens"] == expected
        )


def test_no_part_of_a_stop_string_leaks_into_the_stream(chat):
    whole = chat().choices[0].message.content
    chunks = [chunk.choices[0] for chunk in chat(stop="nce is Pa", stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == whole[: whole.index("nce is Pa")]
    assert chunks[-1].finish_reason == "stop"


def test_response_format(chat, smollm_http):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Lyon"]
        is_large: bool

    parse = client_of(smollm_http).chat.completions.parse
    assert isinstance(parse(model="any", messages=QUESTION, response_format=Capital).choices[0].message.parsed, Capital)
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    reply = chat(response_format={"type": "regex", "regex": "[A-Z]{4}"}, n=2, temperature=1)
    assert all(re.fullmatch("[A-Z]{4}", choice.message.content) for choice in reply.choices)


def test_a_tool_call_and_its_result(chat):
    choice = chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "get_weather"}}).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert (
        chat(messages=[*QUESTION, choice.message, result], tools=TOOLS, tool_choice="none").choices[0].message.content
    )

    deltas = [chunk.choices[0].delta for chunk in chat(tools=TOOLS, tool_choice="required", stream=True)]
    assert not any(delta.content for delta in deltas)
    assert next(delta for delta in deltas if delta.tool_calls).tool_calls[0].function.name in (
        "get_weather",
        "get_time",
    )


def test_echoed_offsets_count_characters(smollm_http):
    body = {"prompt": "<|im_start|>語😀 ok", "echo": True, "logprobs": 0, "max_tokens": 1}
    offsets = smollm_http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["text_offset"]
    assert (offsets[:2], offsets[-2:]) == ([0, 12], [14, 17])


def test_a_pattern_that_fails_midway_is_the_requests_fault(smollm_http):
    body = {"prompt": "Hi", "response_format": {"type": "regex", "regex": r"[ab]\x04c"}}
    assert smollm_http.post("/v1/completions", json=body).status_code == 400


def test_the_hub_client_can_send_a_reply_back(smollm_http):
    client = huggingface_hub.InferenceClient(base_url=str(smollm_http.base_url))
    first = client.chat_completion(QUESTION, max_tokens=3).choices[0].message
    assert client.chat_completion([*QUESTION, first, *QUESTION], max_tokens=3).choices[0].message.role == "assistant"


def test_streamed_choices_keep_their_own_scores(smollm_http):
    fields = {"model": "any", "messages": QUESTION, "max_tokens": 3, "n": 2, "logprobs": True, "seed": 1}
    with client_of(smollm_http).chat.completions.stream(**fields) as stream:
        snapshot = list(stream) and stream.current_completion_snapshot
    for choice in snapshot.choices:
        assert choice.message.role == "assistant"
        assert "".join(each.token for each in choice.logprobs.content) == choice.message.content


def test_the_hubs_client_keeps_its_schema(smollm_http):
    format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    client = huggingface_hub.InferenceClient(base_url=str(smollm_http.base_url))
    reply = client.chat_completion(QUESTION, response_format=format, max_tokens=40, temperature=0)
    jsonschema.validate(json.loads(reply.choices[0].message.content), WEATHER)
