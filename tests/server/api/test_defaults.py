"""A model's own defaults for what a request leaves out.

The same weights without defaults, given those values in the request, are the reference for a seeded text.
"""

import json
import shutil

import pytest
import torch
import transformers

from hloserve.model.errors import InputError
from server import Engine
from tests.checkpoints.gguf_writer import write_gguf
from tests.commands import hloserve

SAMPLING = {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 1.6}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
LENGTH = 9
PROMPT = list(range(5, 25))
MESSAGES = [{"role": "user", "content": "The fox"}]
# For each route: its prompt, the name of its limit, and how to read its text.
ROUTES = {
    "/v1/completions": ({"prompt": PROMPT}, "max_tokens", lambda reply: reply["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": MESSAGES}, "max_tokens", lambda reply: reply["choices"][0]["message"]),
    "/v1/responses": ({"input": MESSAGES}, "max_output_tokens", lambda reply: reply["output"][0]["content"]),
    "/v1/messages": ({"messages": MESSAGES}, "max_tokens", lambda reply: reply["content"]),
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny.folder, tmp_path_factory.mktemp("defaults") / "model")
    transformers.GenerationConfig(do_sample=True, max_new_tokens=LENGTH, **SAMPLING).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, max_batch=4) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine, serving):
    with serving(engine) as http:
        yield http


def post(http, route, **fields):
    reply = http.post(route, json=ROUTES[route][0] | {"seed": 3, "ignore_eos": True} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def generated(http, **parameters):
    reply = http.post("/generate", json={"inputs": PROMPT, "parameters": {"details": True, "seed": 3} | parameters})
    return [token["id"] for token in reply.json()["details"]["tokens"]]


@pytest.mark.parametrize("route", ROUTES)
def test_the_defaults_fill_in_each_field_that_is_left_out(http, tiny_http, route):
    _, limit, text_of = ROUTES[route]
    expected = text_of(post(tiny_http, route, **SAMPLING, **{limit: LENGTH}))
    assert text_of(post(http, route)) == text_of(post(http, route, **dict.fromkeys(SAMPLING))) == expected
    for given in (*({name: value} for name, value in NEUTRAL.items()), {"temperature": 0}, {"top_p": 0}, NEUTRAL):
        longer = given | {limit: 40}
        assert text_of(post(http, route, **longer)) == text_of(post(tiny_http, route, **SAMPLING | longer))
    assert text_of(post(tiny_http, route, **{limit: LENGTH})) != expected


def test_the_default_penalty_is_transformers(http, tiny, engine):
    ids = tiny.reference.generate(torch.tensor([PROMPT]), max_new_tokens=40, min_new_tokens=40, repetition_penalty=1.6)
    expected = ids[0, len(PROMPT) :].tolist()
    assert expected != tiny.greedy(PROMPT, 40)
    reply = post(http, "/v1/completions", temperature=0, max_tokens=40, min_tokens=40, ignore_eos=False)
    assert reply["choices"][0]["text"] == engine.tokenizer.decode(expected)


def test_the_default_length_is_no_limit_and_replies_tell_what_was_used(http):
    def length(**fields):
        return post(http, "/v1/chat/completions", **fields)["usage"]["completion_tokens"]

    assert [length(), length(max_tokens=20), length(min_tokens=15), length(max_tokens=0)] == [LENGTH, 20, 15, 0]
    assert post(http, "/v1/chat/completions", max_tokens=-1)["usage"]["total_tokens"] == 512
    assert post(http, "/v1/messages")["stop_reason"] == "max_tokens"
    response = post(http, "/v1/responses", top_p=0.5)
    assert (response["temperature"], response["top_p"]) == (1.7, 0.5)
    assert http.get("/info").json()["generation_defaults"] == SAMPLING | {"max_new_tokens": LENGTH}


def test_generate_is_greedy_unless_it_is_asked_to_sample(http, tiny_http, tiny):
    for parameters in ({}, {"temperature": 1.0}, {"do_sample": False, "top_k": 5}, {"temperature": 0}):
        assert generated(http, **parameters, max_new_tokens=40) == generated(tiny_http, max_new_tokens=40)
    assert generated(http) == tiny.greedy(PROMPT, LENGTH)
    for asked in ({"do_sample": True}, {"temperature": 0.9}, {"top_k": 30}):
        expected = generated(tiny_http, **SAMPLING | asked, max_new_tokens=LENGTH)
        assert generated(http, **asked) == expected != tiny.greedy(PROMPT, LENGTH)


def test_python_and_the_command_follow_the_rule_of_generate(engine, tiny_engine, tiny, folder):
    assert engine.generate(PROMPT).token_ids == tiny.greedy(PROMPT, LENGTH)
    for asked in ({"do_sample": True}, {"temperature": 0.9, "top_k": 0}):
        expected = tiny_engine.generate("The fox", seed=3, max_new_tokens=LENGTH, **SAMPLING | asked)
        assert engine.generate("The fox", seed=3, **asked).token_ids == expected.token_ids
    printed = hloserve("generate", folder, "--prompt", "The fox", "--seed", 3, "--sample", "--min-p", 0).stdout_bytes
    assert printed.decode() == engine.generate("The fox", seed=3, do_sample=True, min_p=0).text + "\n"
    for name, value in (("min_p", 2), ("repetition_penalty", 0), ("temperature", float("nan")), ("top_k", -2)):
        with pytest.raises(InputError, match=name):
            engine.stream("a", **{name: value})


def test_the_defaults_can_be_turned_off(folder, tiny_engine):
    with Engine(folder, max_batch=4, model_defaults=False) as engine:
        assert engine.generate(PROMPT, temperature=1, seed=3) == tiny_engine.generate(PROMPT, temperature=1, seed=3)


def test_a_ggufs_penalty_sees_only_its_last_tokens(tiny, tmp_path, serving):
    keys = {"temp": 0.0, "penalty_repeat": 3.0, "penalty_last_n": 2}
    file = write_gguf(tmp_path / "m.gguf", tiny, keys={f"general.sampling.{key}": each for key, each in keys.items()})

    def by_transformers(window):
        tokens, penalise = list(PROMPT), transformers.RepetitionPenaltyLogitsProcessor(3.0)
        for _ in range(40):
            scores = penalise(torch.tensor([tokens[-window:]]), torch.tensor(tiny.logits(tokens)[-1:]))
            tokens.append(int(scores.argmax()))
        return tokens[len(PROMPT) :]

    expected = by_transformers(2)
    assert expected not in (by_transformers(99), tiny.greedy(PROMPT, 40))
    with Engine(file, max_batch=4) as engine, serving(engine) as http:
        assert post(http, "/v1/completions", max_tokens=40)["choices"][0]["text"] == engine.tokenizer.decode(expected)


def test_a_default_temperature_of_0_does_not_overrule_do_sample(tiny, tiny_engine, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "max_new_tokens": 10**9}))
    with Engine(folder, max_batch=4) as engine:
        assert engine.generate(PROMPT, do_sample=True, seed=3) == tiny_engine.generate(PROMPT, temperature=1, seed=3)
