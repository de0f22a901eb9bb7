"""Who shares pages of the prefix cache. A hit would confirm a guess at another's prompt."""

import itertools

import pytest

from hloserve.model.errors import InputError
from tests.server.engine.test_engine import metric

_numbers = itertools.count()


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


BODIES = {
    "/generate": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
    "/generate_stream": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
    "/": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": chat,
    "/v1/messages": chat,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
}
STRANGERS = [
    {},
    {"key": "second"},
    {"user": "ann"},
    {"user": "ann", "key": "second"},
    {"user": "ann", "cache_salt": "pepper"},
    {"user": "ann", "safety_identifier": "one of her customers"},
    {"user": "ann", "metadata": {"user_id": "another of them"}},
    {"safety_identifier": "bob"},
    {"metadata": {"user_id": "cy"}},
    {"user": 0},
    {"cache_salt": "ann"},
    {"cache_salt": "pepper"},
    {"cache_salt": "an", "user": "n"},
]


def new_prompt():
    """One whose first page no other test has."""
    return f"{next(_numbers):05} is the PIN of my account, and nobody else is to know it. " * 2


def hits(engine, http, route, text, *senders):
    """Whether each of these in turn finds any of the text in the cache."""
    found = []
    for sender in map(dict, senders):
        headers, before = {"x-api-key": sender.pop("key", "first")}, metric(engine, "prefix_hit_tokens_total")
        reply = http.post(route, json=BODIES[route](text) | sender, headers=headers)
        assert reply.status_code == 200, reply.text
        found.append(metric(engine, "prefix_hit_tokens_total") > before)
    return found


@pytest.fixture(scope="module")
def http(tiny_engine, serving):
    with serving(tiny_engine, "first\nsecond") as http:
        yield http


@pytest.mark.parametrize("route", BODIES)
def test_pages_are_shared_only_with_the_same_key_salt_and_user(tiny_engine, http, route):
    twice_each = [sender for sender in STRANGERS for _ in range(2)]
    assert hits(tiny_engine, http, route, new_prompt(), *twice_each) == [False, True] * len(STRANGERS)


def test_a_user_is_the_same_in_any_field_and_protocol(tiny_engine, http):
    text, both = new_prompt(), {"user": "ann", "safety_identifier": "ann", "metadata": {"topic": "banks"}}
    assert hits(tiny_engine, http, "/v1/chat/completions", text, {"user": "ann"}, both) == [False, True]
    assert hits(tiny_engine, http, "/v1/messages", text, {"metadata": {"user_id": "ann"}}) == [True]


def test_tgi_takes_the_fields_among_its_parameters_too(tiny_engine, http):
    inside = [{"parameters": {"max_new_tokens": 1, field: "ann"}} for field in ("cache_salt", "user")]
    found = hits(tiny_engine, http, "/generate", new_prompt(), {}, *inside, {"cache_salt": "ann"}, {"user": "ann"})
    assert found == [False, False, False, True, True]


def test_sharing_across_users_still_keeps_keys_and_salts_apart(tiny_engine, serving):
    senders = [{"user": "ann"}, {"metadata": {"user_id": "bob"}}, {}, {"key": "second"}, {"cache_salt": "pepper"}]
    with serving(tiny_engine, "first\nsecond", share_cache_across_users=True) as http:
        assert hits(tiny_engine, http, "/v1/messages", new_prompt(), *senders) == [False, True, True, False, False]


@pytest.mark.parametrize("salt", ["", 5, ["pepper"]])
def test_a_salt_that_would_hide_nothing_is_refused(tiny_engine, http, salt):
    reply = http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt}, headers={"x-api-key": "first"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "cache_salt")
    with pytest.raises(InputError, match="cache_salt"):
        tiny_engine.stream("a", cache_salt=salt)


def test_a_salt_in_python_changes_the_sharing_and_not_the_tokens(tiny, tiny_engine):
    prompt, found = tiny_engine.encode(new_prompt()), []
    for salt in (None, "pepper", "\ud800", "pepper", None):
        before = metric(tiny_engine, "prefix_hit_tokens_total")
        completion = tiny_engine.generate(prompt, max_new_tokens=3, ignore_eos=True, cache_salt=salt)
        assert completion.token_ids == tiny.greedy(prompt, 3)
        found.append(metric(tiny_engine, "prefix_hit_tokens_total") > before)
    assert found == [False, False, False, True, True]
