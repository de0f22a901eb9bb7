"""What is accepted, ignored and refused, and the parameters that other servers have taught clients to send."""

import json
import logging

import numpy as np
import openai
import pytest
import torch

from tests import models

PROMPT = list(range(20, 60))
HI = [{"role": "user", "content": "Hi"}]


def complete(http, **fields):
    reply = http.post("/v1/completions", json={"prompt": PROMPT, "temperature": 0} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def decode(ids):
    return models.train_tokenizer().decode(ids, skip_special_tokens=True)


def test_the_requests_of_real_clients(shared, smollm_http):
    for line in (shared / "requests.jsonl").read_text().splitlines():
        case = json.loads(line)
        reply = smollm_http.post(case["route"], json=case["body"])
        assert reply.status_code == 200, (case["what"], reply.text)


@pytest.mark.parametrize(
    ("path", "hint"), [("/chat/completions", "did you mean /v1/chat/completions?"), ("/zzzz", "/openapi.json lists")]
)
def test_an_unknown_route_is_told_where_to_look(tiny_http, path, hint):
    reply = tiny_http.post(path, json={})
    assert reply.status_code == 404
    assert hint in reply.json()["error"]


def test_an_unknown_field_is_ignored_and_logged_once(tiny_http, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hloserve"), "propagate", True)
    monkeypatch.setattr("server.api.body._logged_fields", set())
    with caplog.at_level(logging.INFO, "hloserve"):
        texts = [
            complete(tiny_http, **extra)["choices"] for extra in ({}, {"colour\n": 1}, {"colour\n": 2, "mirostat": 0})
        ]
    assert texts[0] == texts[1] == texts[2]
    assert [message for message in caplog.messages if "Ignoring" in message] == [
        "Ignoring the field 'colour\\n' in this and later requests."
    ]


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"modalities": ["text", "audio"]}, "modalities", "unsupported_parameter"),
        ({"extra_body": {"guided_json": {}}}, "guided_json", "unsupported_parameter"),
        ({"temperature": -1}, "temperature", "invalid_value"),
        ({"max_tokens": "5"}, "max_tokens", "invalid_type"),
        ({"messages": [{"content": "Hi"}]}, "messages.0.role", "missing_required_parameter"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
            "invalid_value",
        ),
        ({"max_tokens": 512}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 100_000}]}, "messages", "context_length_exceeded"),
    ],
)
def test_errors_carry_a_code_and_a_param(tiny_http, fields, param, code):
    client = openai.OpenAI(base_url=f"{tiny_http.base_url}/v1", api_key="unused", max_retries=0)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "any", "messages": HI} | fields)
    assert (refusal.value.param, refusal.value.code) == (param, code)


@pytest.mark.parametrize("length", [1, 40, 512])
def test_no_new_tokens_scores_the_prompt(tiny, tiny_http, length):
    prompt = (PROMPT * 13)[:length]
    reply = complete(tiny_http, prompt=prompt, max_tokens=0, echo=True, logprobs=1)
    (choice,) = reply["choices"]
    assert (reply["usage"]["completion_tokens"], choice["text"], choice["finish_reason"]) == (
        0,
        decode(prompt),
        "length",
    )
    expected = torch.tensor(tiny.logits(prompt)).log_softmax(-1)[range(length - 1), prompt[1:]]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], expected, atol=1e-3)


def test_minus_one_fills_the_context(tiny_http):
    assert complete(tiny_http, max_tokens=-1, ignore_eos=True)["usage"]["total_tokens"] == 512


def test_stop_token_ids_and_min_tokens_agree_with_transformers(tiny, tiny_http):
    end = tiny.greedy(PROMPT, 4)[-1]
    for minimum in (0, 10):
        options = {"max_new_tokens": 20, "min_new_tokens": minimum, "eos_token_id": [1, end], "pad_token_id": 1}
        expected = tiny.reference.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :].tolist()
        reply = complete(tiny_http, max_tokens=20, min_tokens=minimum, stop_token_ids=[end])
        assert reply["choices"][0]["text"] == decode([each for each in expected if each != end])
        assert reply["usage"]["completion_tokens"] == len(expected) > minimum


def test_a_stop_string_waits_for_min_tokens(scripted):
    scripted.will_write("1.2.3.4")
    assert complete(scripted.http, stop=".", min_tokens=3)["choices"][0]["text"] == "1.2"


def test_a_min_p_of_one_is_greedy_on_both_protocols(tiny, tiny_http):
    expected = decode(tiny.greedy(PROMPT, 8))
    assert complete(tiny_http, temperature=3, min_p=1, max_tokens=8)["choices"][0]["text"] == expected
    parameters = {"temperature": 3, "min_p": 1, "max_new_tokens": 8}
    assert (
        tiny_http.post("/generate", json={"inputs": PROMPT, "parameters": parameters}).json()["generated_text"]
        == expected
    )


def test_usage_can_come_in_every_chunk_and_counts_cached_tokens(tiny_http):
    complete(tiny_http, max_tokens=1)
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = tiny_http.post("/v1/completions", json=body | {"stream_options": options}).text.split("\n\n")[:-2]
    usages = [json.loads(line.removeprefix("data: "))["usage"] for line in lines]
    assert [each["completion_tokens"] for each in usages] == [1, 2, 3, 3]
    assert {each["prompt_tokens_details"]["cached_tokens"] for each in usages} == {32}


def test_alternatives_that_are_parts_of_a_character_stay_distinct(smollm_http):
    scores = complete(smollm_http, prompt="🦉🦊", max_tokens=0, echo=True, logprobs=5)["choices"][0]["logprobs"]
    assert (
        b"".join(bytes.fromhex(name.removeprefix("bytes:").replace("\\x", "")) for name in scores["tokens"])
        == "🦉🦊".encode()
    )
    for name, own, alternatives in list(
        zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    )[1:]:
        assert (len(alternatives) >= 5, alternatives[name]) == (True, own)
