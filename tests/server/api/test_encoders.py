"""Embeddings and reranking over HTTP, from one server that has two decoders as well."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from prometheus_client.parser import text_string_to_metric_families

from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import instruction_sets
from server.encoders import loop
from server.launch.http import finish_requests
from tests import encoders, models
from tests.commands import hloserve
from tests.encoders import SCRIPTS, loaded
from tests.server.api.test_faults import connect, eventually, request_bytes

LONG = "the fox " * 100
QUERY = {"query": "the fox", "documents": SCRIPTS}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    saved = encoders.save_encoder(tmp_path_factory.mktemp("models") / "embedder")
    encoders.add_modules(saved.folder, Pooling={"pooling_mode_mean_tokens": True}, Normalize=None)
    encoders.write_json(saved.folder / "config_sentence_transformers.json", {"prompts": {"query": "q: "}})
    return saved


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return encoders.save_reranker(tmp_path_factory.mktemp("models") / "reranker")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("models") / "second", num_hidden_layers=1)


@pytest.fixture(scope="module")
def service(tiny, embedder, reranker, second):
    with loaded(embedder.folder, tiny.folder, reranker.folder, second.folder, max_batch=2) as service:
        yield service


@pytest.fixture(scope="module")
def http(service, serving):
    with serving(service) as http:
        yield http


@pytest.fixture(scope="module")
def client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def held_steps(service, embedder, monkeypatch):
    """The embedder's steps wait until the event is set. Gives that, and the lengths of each step's texts."""
    runner, may_run, steps = service.encoders[str(embedder.folder)].loop._runner, threading.Event(), []

    def run(texts, run=runner.run):
        steps.append([len(text.tokens) for text in texts])
        may_run.wait(60)
        return run(texts)

    monkeypatch.setattr(runner, "run", run)
    yield may_run, steps
    may_run.set()


def embed(http, given, **fields):
    reply = http.post("/v1/embeddings", json={"input": given} | fields)
    assert reply.status_code == 200, reply.text
    return np.array([each["embedding"] for each in reply.json()["data"]], np.float32)


def metric(http, name, **labels):
    samples = (each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples)
    (value,) = [each.value for each in samples if (each.name, each.labels) == (f"hloserve_{name}", labels)]
    return value


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_transformers_embeddings(client, embedder, options):
    reply = client.embeddings.create(model="text-embedding-3-small", input=SCRIPTS, **options)
    assert_near([each.embedding for each in reply.data], [embedder.embedding(text) for text in SCRIPTS])
    tokens = sum(map(len, embedder.tokenizer(SCRIPTS).input_ids))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (str(embedder.folder), tokens, tokens)
    assert [each.index for each in reply.data] == list(range(len(SCRIPTS)))


def test_token_ids_dimensions_and_prompts(http, embedder):
    ids, whole = embedder.tokenizer(SCRIPTS[:2]).input_ids, embedder.embedding(SCRIPTS[0])
    assert_near(embed(http, ids)[1], embedder.embedding(SCRIPTS[1]))
    assert_near(embed(http, ids[0]), [whole])
    assert_near(embed(http, SCRIPTS[0], dimensions=8), [whole[:8] / np.linalg.norm(whole[:8])])
    assert_near(embed(http, "a", prompt_name="query"), [embedder.embedding("q: a")])


def test_long_text_is_refused_unless_the_client_asks_for_it_to_be_cut(http, embedder):
    error = http.post("/v1/embeddings", json={"input": ["a", LONG]}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "text 1 is too long" in error["message"]
    for fields, length in [({"truncate": True}, 100), ({"truncate": "END"}, 100), ({"truncate_prompt_tokens": 7}, 7)]:
        assert_near(embed(http, LONG, **fields), [embedder.embedding(LONG, truncation=True, max_length=length)])


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/embeddings", {"input": ""}, "empty"),
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": [[5], []]}, "text 1 is empty"),
        ("/v1/embeddings", {"input": ["a", 5]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "2048"),
        ("/v1/embeddings", {"input": [5] * 101}, "too long"),
        ("/v1/embeddings", {"input": [-1]}, "vocabulary"),
        ("/v1/embeddings", {"input": [10**30]}, "vocabulary"),
        ("/v1/embeddings", {"input": "\ud800"}, "surrogate"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "48"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "absent"}, "query"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "special tokens"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents.0"),
        ("/v1/rerank", QUERY | {"rank_fields": ["title"]}, "rank_fields"),
        ("/v2/rerank", QUERY | {"top_n": 0}, "top_n"),
        ("/v2/rerank", {"query": "a", "documents": [LONG]}, "too long"),
    ],
)
def test_bad_requests_get_a_400_that_says_why(http, path, body, named):
    reply = http.post(path, content=json.dumps(body))
    assert (reply.status_code, named in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_gives_transformers_scores_best_first(http, reranker, path):
    scores = [reranker.score("the fox", each) for each in SCRIPTS]
    results = http.post(path, json=QUERY | {"top_n": 4}).json()["results"]
    assert [each["index"] for each in results] == np.argsort(scores)[::-1][:4].tolist()
    assert_near([each["relevance_score"] for each in results], sorted(scores)[::-1][:4])
    assert results[0].get("document") == ({"text": SCRIPTS[results[0]["index"]]} if path == "/v1/rerank" else None)


def test_raw_scores_are_the_logits_on_every_route(http, reranker):
    scores = np.array([reranker.score("the fox", each) for each in SCRIPTS], np.float64)
    order, logits = np.argsort(-scores).tolist(), np.sort(np.log(scores / (1 - scores)))[::-1]
    for path, fields in [("/v1/rerank", {"raw_scores": True}), ("/v2/rerank", {"use_activation": False})]:
        assert_near(
            [each["relevance_score"] for each in http.post(path, json=QUERY | fields).json()["results"]], logits
        )

    body = {"query": "the fox", "texts": SCRIPTS}
    plain = http.post("/rerank", json=body).json()
    assert plain == [{"index": index, "score": pytest.approx(scores[index], abs=1e-4)} for index in order]
    raw = http.post("/rerank", json=body | {"raw_scores": True, "return_text": True}).json()
    assert [each["text"] for each in raw] == [SCRIPTS[index] for index in order]
    assert_near([each["score"] for each in raw], logits)


def test_documents_may_be_objects_and_may_be_cut(http, reranker):
    def score(**fields):
        body = {"query": "the fox", "documents": [{"text": LONG}]} | fields
        return http.post("/v1/rerank", json=body).json()["results"][0]["relevance_score"]

    assert_near(score(truncation=True), reranker.score("the fox", LONG, truncation=True, max_length=100))
    assert score(max_tokens_per_doc=4096) == score(truncate=True)
    assert_near(score(max_tokens_per_doc=4), reranker.score("the fox", "the fox"))


def test_feature_extraction_and_text_generation_share_the_root(http, embedder, tiny_http):
    hub = InferenceClient(str(http.base_url))
    assert_near(hub.feature_extraction("a b"), [embedder.embedding("a b")])
    assert_near(hub.feature_extraction(["a", "b"], normalize=False)[1], embedder.states("b").mean(axis=0))
    by_name = InferenceClient(f"{http.base_url}/embed?model=embedder")
    assert_near(by_name.feature_extraction(LONG, truncate=True), embed(http, LONG, truncate=True))
    assert isinstance(hub.text_generation("a b"), str)
    assert "generated_text" in http.post("/", json={"inputs": "a b"}).json()[0]
    with pytest.raises(BadRequestError, match="for embeddings this server has no model"):
        InferenceClient(str(tiny_http.base_url)).feature_extraction("a b")


def test_model_picks_one_of_several(http, client, tiny, second):
    tasks = {each.id.rpartition("/")[2]: each.task for each in client.models.list()}
    assert tasks == {tiny.folder.name: "generate", "second": "generate", "embedder": "embed", "reranker": "rerank"}
    before = metric(http, "generated_tokens_total")
    for name, saved in [(str(second.folder), second), ("second", second), (None, tiny)]:
        body = {"model": name, "inputs": [5, 6, 7], "parameters": {"max_new_tokens": 3, "details": True}}
        tokens = http.post("/generate", json=body).json()["details"]["tokens"]
        assert [each["id"] for each in tokens] == saved.greedy([5, 6, 7], 3)
    assert http.post("/generate", json={"model": "gpt-4", "inputs": [5]}).status_code == 404
    eventually(lambda: metric(http, "generated_tokens_total") == before + 9)
    assert metric(http, "queue_seconds_count", model=str(second.folder)) == 2


@pytest.mark.parametrize(
    ("path", "body", "right"),
    [
        ("/v1/embeddings", {"model": "second", "input": "a"}, "embedder"),
        ("/v2/rerank", {"model": "embedder"} | QUERY, "reranker"),
        ("/v1/completions", {"model": "reranker", "prompt": "a"}, "second"),
        (
            "/v1/messages",
            {"model": "embedder", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]},
            "second",
        ),
        ("/generate", {"model": "embedder", "inputs": "a"}, "second"),
    ],
)
def test_the_wrong_kind_of_model_gets_a_400_that_names_the_right_ones(http, path, body, right):
    reply = http.post(path, json=body)
    assert (reply.status_code, f"/{right}" in reply.text.partition("this server has")[2]) == (400, True)


def test_texts_of_all_clients_share_steps_and_get_the_vectors_that_they_get_alone(service, http, embedder, held_steps):
    (may_run, steps), bulk = held_steps, ["the fox " * (1 + index % 24) for index in range(200)]
    with ThreadPoolExecutor(1 + len(SCRIPTS)) as pool:
        first = pool.submit(embed, http, bulk)
        eventually(lambda: steps)
        others = pool.map(lambda text: embed(http, text), SCRIPTS)
        eventually(lambda: metric(http, "texts_waiting", model=str(embedder.folder)) == 210 - len(steps[0]))
        may_run.set()
        together = np.concatenate([*others, first.result()[:24]])
    # They did not wait for the long request, and no row was padding.
    assert {len(ids) for ids in embedder.tokenizer(SCRIPTS).input_ids} <= set(steps[1])
    assert sum(map(sum, steps)) == sum(map(len, embedder.tokenizer(bulk + SCRIPTS).input_ids))
    alone = np.concatenate([embed(http, text) for text in SCRIPTS + bulk[:24]])
    np.testing.assert_allclose(together, alone, rtol=0, atol=0 if instruction_sets() else 1e-6)


def test_the_texts_of_a_client_that_has_gone_are_dropped(service, http, held_steps):
    may_run, steps = held_steps
    with connect(http, request_bytes("/v1/embeddings", {"input": ["the fox"] * 2000})):
        eventually(lambda: steps)
    eventually(lambda: service.requests_in_flight == 0)
    may_run.set()
    embed(http, "a")
    assert steps[1:] == [[3]]


def test_a_full_queue_gives_429(http, held_steps, monkeypatch):
    monkeypatch.setattr(loop, "MAX_HELD_TEXTS", 3)
    with connect(http, request_bytes("/v1/embeddings", {"input": ["a", "b"]})):
        eventually(lambda: held_steps[1])
        reply = http.post("/v1/embeddings", json={"input": ["a", "b"]})
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")


def test_a_step_that_fails_fails_only_its_requests(service, http, embedder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(service.encoders[str(embedder.folder)].loop._runner, "run", lambda _: 1 / 0)
        assert http.post("/v1/embeddings", json={"input": "a"}).status_code == 500
    assert_near(embed(http, "a"), [embedder.embedding("a")])


def test_a_server_of_encoders_alone_and_its_drain(embedder, serving, tmp_path):
    (other := tmp_path / "other").symlink_to(embedder.folder)
    with loaded(embedder.folder, other, quant="q8_0") as service, serving(service) as http:
        assert embed(http, SCRIPTS[0], model="other")[0] @ embedder.embedding(SCRIPTS[0]) > 0.999
        assert http.get("/info").json()["encoders"][str(other)]["dtype"] == "q8_0"
        assert len(http.post("/", json={"inputs": "a"}).json()[0]) == 48
        assert http.post("/v1/embeddings", json={"input": "a", "model": "misspelt"}).status_code == 404
        reply = http.post("/v1/completions", json={"prompt": "a"})
        assert (reply.status_code, "other for embeddings" in reply.text) == (400, True)

        started, may_end = threading.Event(), threading.Event()
        service.encoders[str(other)].loop._runner.run = lambda _: started.set() or may_end.wait(60) / 0
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(http.post, "/v1/embeddings", json={"input": "a", "model": "other"})
            started.wait(60)
            finish_requests(service, 0)
            assert (waiting.result().status_code, "stopping" in waiting.result().text) == (503, True)
        may_end.set()


def test_the_plan_covers_all_the_models(tiny, embedder, reranker, second):
    sources = [each.folder for each in (tiny, embedder, reranker, second)]
    plan = json.loads(hloserve("plan", *sources, "--json", "--quant", "q8_0").stdout)
    parts = [plan["models"][str(each)] for each in sources]
    assert (plan["total"], plan["cache"]) == (
        sum(each["total"] for each in parts),
        parts[0]["cache"] + parts[3]["cache"],
    )
    parameters = sum(each.numel() for name, each in embedder.reference.named_parameters() if "pooler" not in name)
    assert list(parts[1]["weights"]) == ["float32"]
    assert 4 * parameters <= parts[1]["weights"]["float32"] < 6 * parameters  # Small matrices are padded.

    def fits(*sources):
        memory = (500_000_000 + plan["total"] - parts[1]["total"] // 2) / 1e9
        sizes = ["--max-batch", 16, "--max-context", 512, "--quant", "q8_0", "--device-memory", memory]
        return "would be refused" not in hloserve("plan", *sources, *sizes).stdout

    assert (fits(*sources), fits(*sources[::3])) == (False, True)


@pytest.mark.slow
def test_an_encoder_in_4_bits(embedder, serving):
    with loaded(embedder.folder, quant="q4_0") as service, serving(service) as http:
        assert 0.9 < embed(http, SCRIPTS[0])[0] @ embedder.embedding(SCRIPTS[0]) < 0.99999


def test_a_source_may_not_be_named_twice(embedder):
    with pytest.raises(InputError, match="named twice"), loaded(embedder.folder, embedder.folder):
        pass
