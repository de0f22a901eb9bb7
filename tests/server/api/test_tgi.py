import json
import re

import huggingface_hub
import jsonschema
import numpy as np
import pytest
import torch
from huggingface_hub.errors import ValidationError

from tests import models

PROMPT = list(range(20, 60))
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture
def client(smollm_http):
    return huggingface_hub.InferenceClient(str(smollm_http.base_url))


def generate(http, inputs, **parameters):
    reply = http.post("/generate", json={"inputs": inputs, "parameters": {"details": True} | parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()


def ids(reply):
    return [token["id"] for token in reply["details"]["tokens"]]


def test_the_real_client_streaming_or_not(client):
    whole = client.text_generation("The capital of France is", max_new_tokens=8, details=True)
    assert whole.generated_text.startswith(" Paris")
    assert (whole.details.finish_reason, whole.details.generated_tokens) == ("length", 8)
    events = list(client.text_generation("The capital of France is", max_new_tokens=8, details=True, stream=True))
    assert [event.token.id for event in events] == [token.id for token in whole.details.tokens]
    assert "".join(event.token.text for event in events) == events[-1].generated_text == whole.generated_text
    assert (events[-1].details.input_length, events[0].details, events[0].index) == (5, None, 1)
    full = client.text_generation(
        "The capital of France is", max_new_tokens=8, return_full_text=True, temperature=0, top_p=1
    )
    assert full == "The capital of France is" + whole.generated_text


def test_the_real_client_gets_its_own_kind_of_error(client):
    with pytest.raises(ValidationError, match="watermark"):
        client.text_generation("a", watermark=True)


def test_structured_output(client):
    for seed in range(3):
        text = client.text_generation("Ada:", grammar={"type": "json", "value": PERSON}, temperature=1.5, seed=seed)
        jsonschema.validate(json.loads(text), PERSON)
    pattern = r"(\d{1,3}\.){3}\d{1,3}"
    assert re.fullmatch(pattern, client.text_generation("My address is ", grammar={"type": "regex", "value": pattern}))


def test_characters_split_over_tokens_are_streamed_whole(client):
    grammar = {"type": "regex", "value": "😀日本語🎉"}
    events = list(client.text_generation("Say:", grammar=grammar, stream=True, details=True))
    assert "".join(event.token.text for event in events if not event.token.special) == "😀日本語🎉"
    assert any(event.token.text == "" for event in events)
    assert (events[-1].details.finish_reason, events[-1].token.special) == ("eos_token", True)


def test_a_stop_string_ends_the_text_inside_a_token(smollm_http):
    reply = generate(smollm_http, "The capital of France is", stop=["is. Pa", "never"])
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" Paris. Pa", "stop_sequence")


def test_log_probabilities_agree_with_transformers(tiny, tiny_http):
    reply = generate(tiny_http, PROMPT, max_new_tokens=5, decoder_input_details=True, top_n_tokens=3)
    details, tokens = reply["details"], PROMPT + ids(reply)
    expected = torch.tensor(tiny.logits(tokens)).log_softmax(-1)
    assert [token["id"] for token in details["prefill"]] == PROMPT
    first, *rest = [token["logprob"] for token in details["prefill"] + details["tokens"]]
    assert first is None
    np.testing.assert_allclose(rest, expected[range(len(tokens) - 1), tokens[1:]], atol=1e-4)
    assert [[each["id"] for each in top] for top in details["top_tokens"]] == expected[39:44].topk(3).indices.tolist()


def test_repetition_penalty_agrees_with_transformers(tiny, tiny_http):
    expected = tiny.reference.generate(torch.tensor([PROMPT]), max_new_tokens=40, repetition_penalty=1.8)[
        0, 40:
    ].tolist()
    assert ids(generate(tiny_http, PROMPT, max_new_tokens=40, repetition_penalty=1.8)) == expected
    assert expected != tiny.greedy(PROMPT, len(expected))


def test_truncate_keeps_the_end(tiny, tiny_http):
    assert ids(generate(tiny_http, PROMPT * 50, max_new_tokens=4, truncate=7)) == tiny.greedy(PROMPT[-7:], 4)


def test_sampling_is_greedy_unless_asked_for_and_its_seed_is_reported(tiny, tiny_http):
    greedy = tiny.greedy(PROMPT, 12)
    assert ids(generate(tiny_http, PROMPT, max_new_tokens=12, seed=3)) == greedy
    assert ids(generate(tiny_http, PROMPT, max_new_tokens=12, temperature=5, do_sample=False)) == greedy
    assert ids(generate(tiny_http, PROMPT, max_new_tokens=12, temperature=1e-6)) == greedy
    sampled = generate(tiny_http, PROMPT, max_new_tokens=12, temperature=5)
    assert ids(sampled) != greedy
    assert generate(tiny_http, PROMPT, max_new_tokens=12, temperature=5, seed=sampled["details"]["seed"]) == sampled


def test_tokenize_and_info(tiny_http):
    tokens = tiny_http.post("/tokenize", json={"inputs": models.CORPUS[0]}).json()
    assert [token["id"] for token in tokens] == models.train_tokenizer()(models.CORPUS[0]).input_ids
    assert "".join(models.CORPUS[0][token["start"] : token["stop"]] for token in tokens) == models.CORPUS[0]
    info = tiny_http.get("/info").json()
    assert (info["max_total_tokens"], info["model_dtype"], info["module"]) == (512, "float32", None)


@pytest.mark.parametrize("route", ["/generate", "/generate_stream", "/"])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "empty"),
        ({"inputs": []}, "empty"),
        ({"inputs": [1, -1]}, "token id -1"),
        ({"inputs": [2**70]}, "token id"),
        ({"inputs": [1.5]}, "inputs"),
        ({"inputs": [True]}, "inputs"),
        ({"inputs": [5] * 513}, "513 tokens.*512"),
        ({"inputs": "\ud83d"}, "surrogate|unicode"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 10**30}}, "512"),
        ({"inputs": "a", "parameters": {"temperature": -1}}, "temperature"),
        ({"inputs": "a", "parameters": {"temperature": float("nan")}}, "temperature"),
        ({"inputs": "a", "parameters": {"top_p": 1.5}}, "top_p"),
        ({"inputs": "a", "parameters": {"seed": 2**64}}, "seed"),
        ({"inputs": "a", "parameters": {"stop": ["x"] * 17}}, "stop"),
        ({"inputs": "a", "parameters": {"best_of": 2}}, "best_of"),
        ({"inputs": "a", "parameters": {"typical_p": 1.5}}, "typical_p"),
        ({"inputs": "a", "parameters": {"adapter_id": "absent"}}, "adapter_id"),
        ({"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}, "cannot be used"),
        ({"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {"type": "word"}}}}, "Invalid type"),
        ({"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {"const": "x" * 10**5}}}}, "limit"),
    ],
)
def test_a_bad_request_is_told_its_cause(tiny_http, route, body, named):
    reply = tiny_http.post(route, content=json.dumps(body))
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert re.search(named, reply.json()["error"])
    assert tiny_http.get("/health").status_code == 200
