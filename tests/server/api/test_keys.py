"""API keys: how they are given, and what is kept apart by them."""

import json
import logging

import numpy as np
import pytest

from hloserve.model.errors import InputError
from server.api.openai import response_store
from server.api.service import Service
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.launch import http as launch
from server.launch.load import load
from server.launch.settings import Settings
from tests.commands import hloserve, server_process
from tests.hlo.coreml import programs

ANN, BOB = {"Authorization": "Bearer key-of-ann"}, {"x-api-key": "key-of-bob"}
BOTH = "key-of-ann\nkey-of-bob"


@pytest.fixture
def settings_for(monkeypatch):
    """What `hloserve serve` makes of its options and of HLOSERVE_API_KEY."""
    made = []
    monkeypatch.setattr(launch, "serve", made.append)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")  # Or the command would set its like for good.
    monkeypatch.delenv("HLOSERVE_API_KEY", raising=False)

    def settings_for(options, variable):
        if variable is not None:
            monkeypatch.setenv("HLOSERVE_API_KEY", variable)
        hloserve("serve", *(word for key in options for word in ("--api-key", key)))
        return made.pop()

    return settings_for


@pytest.mark.parametrize("blank", ["", " ", "\n", "\r\n", " \t\n ", "\N{BOM}\r\n"])
def test_an_empty_key_is_refused(settings_for, blank):
    for options, variable in ([blank], None), (["good", blank], None), ([blank], "good"), ([], blank):
        with pytest.raises(InputError, match="is empty"):
            settings_for(options, variable)


@pytest.mark.parametrize(
    ("options", "variable", "keys"),
    [
        ([], None, []),
        (["s3cret\n"], None, ["s3cret"]),
        ([], "\N{BOM}s3cret\r\n", ["s3cret"]),
        ([], "one key, with; all: sorts", ["one key, with; all: sorts"]),
        ([], "s3cret\r\n\r\n other \r\n", ["s3cret", "other"]),
        (["s3cret", "other\nthird"], "overridden", ["s3cret", "other", "third"]),
        (["s3cret"], "", ["s3cret"]),
    ],
)
def test_the_ways_to_give_keys(settings_for, options, variable, keys):
    settings = settings_for(options, variable)
    assert settings.api_keys == keys
    assert "s3cret" not in repr(settings)


def test_a_key_that_cannot_be_sent_is_refused_and_not_quoted(settings_for):
    with pytest.raises(InputError, match="control character") as error:
        settings_for(["s3cret\x1b[0m"], None)
    assert "s3cret" not in str(error.value)


def test_each_key_opens_the_server_and_none_is_recorded(tiny_engine, serving, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hloserve"), "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, "hloserve")
    with serving(tiny_engine, "key-of-ann\r\nkey-of-bob\nkey-of-zoë\n") as http:
        right = [ANN, BOB, {"x-api-key": "key-of-zoë".encode()}, ANN | {"x-api-key": "unused"}]
        wrong = [{}, {"x-api-key": ""}, {"Authorization": "Bearer"}, {"x-api-key": "key-of-"}]
        body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
        replies = [http.post("/generate", json=body, headers=each) for each in right + wrong]
        assert [each.status_code for each in replies] == [200] * 4 + [401] * 4
        replies += [http.get(path, headers=ANN) for path in ("/metrics", "/info")]
    assert "POST /generate 401" in caplog.text
    assert "key-of" not in repr([vars(each) for each in caplog.records] + [each.text for each in replies])


def test_a_stored_response_is_only_its_own_keys(tiny_engine, serving, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_RESPONSES", 3)
    with serving(tiny_engine, BOTH) as http:

        def create(headers, **fields):
            body = {"input": "Hi", "max_output_tokens": 3, "temperature": 0} | fields
            return http.post("/v1/responses", json=body, headers=headers)

        stored = create(ANN).json()

        def uses(headers):
            path = f"/v1/responses/{stored['id']}"
            replies = [
                http.get(path, headers=headers),
                create(headers, previous_response_id=stored["id"]),
                create(headers, input=[{"id": stored["output"][0]["id"]}, {"role": "user", "content": "And?"}]),
                http.delete(path, headers=headers),
            ]
            return [each.status_code for each in replies]

        assert uses(BOB) == [404, 400, 404, 404]
        assert [create(BOB).status_code for _ in range(4)] == [200] * 4  # Enough to displace it from a shared store.
        assert uses(ANN) == [200] * 4


def test_a_sequence_is_only_its_own_keys(serving, tmp_path):
    saved, service = programs.write_llama(tmp_path), Service()
    settings = Settings(sources=(str(tmp_path / "llama.mlmodelc"),), options=Options(max_batch=1), tuning=None)
    load(service, settings, find_peers(settings.options))
    anns, bobs = [5, 9, 200, 31], [77, 3, 8, 150]
    with serving(service, BOTH) as http:
        inputs = {each["name"]: each for each in http.get("/v2/models/llama", headers=ANN).json()["inputs"]}

        def step(headers, tokens, first, **parameters):
            arrays = programs.llama_inputs(tokens[first : first + 2], first)
            tensors = [
                inputs[name] | {"shape": each.shape, "data": np.nan_to_num(each).ravel().tolist()}
                for name, each in arrays.items()
            ]
            body = {"inputs": tensors, "parameters": {"sequence_id": 1} | parameters}
            return http.post("/v2/models/llama/infer", content=json.dumps(body), headers=headers)

        assert step(ANN, anns, 0, sequence_start=True).status_code == 200
        assert "has not started" in step(BOB, bobs, 2).json()["error"]
        assert step(BOB, bobs, 0, sequence_start=True).status_code == 200
        for headers, tokens in (BOB, bobs), (ANN, anns):
            logits = step(headers, tokens, 2, sequence_end=True).json()["outputs"][0]["data"]
            np.testing.assert_allclose(logits, saved.logits(tokens)[2:].ravel(), atol=0.03)
    service.close()


@pytest.mark.slow
def test_a_replica_has_the_keys_and_the_option_to_share(tiny, monkeypatch):
    monkeypatch.setenv("HLOSERVE_API_KEY", f"{BOTH}\r\n")
    with server_process(tiny.folder, "--replicas", 1, "--share-cache-across-users") as server, server.client() as http:

        def ask(headers, **fields):
            body = {"prompt": list(range(5, 45)), "max_tokens": 1} | fields
            return http.post("/v1/completions", json=body, headers=headers)

        replies = [ask(ANN), ask(BOB), ask(ANN, cache_salt="pepper"), ask(ANN, user="another")]
        assert [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 0, 32]
        assert ask({}).status_code == 401
        assert "key-of" not in server.log.read_text()
