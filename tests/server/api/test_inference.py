"""The Open Inference Protocol, through Triton's own client, and generating with a module itself."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from hlo.formats.sources import open_program
from hlo.run.model import load_model
from hloserve.model.errors import InputError
from server.api.service import Service
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.engine.scheduling.timeshare import Timeshare
from server.launch.load import load
from server.launch.settings import Settings
from server.modules.served import ModuleMetrics, ServedModel
from tests import models
from tests.hlo import encoders
from tests.hlo.coreml import programs
from tests.hlo.mutations import dump_text
from tests.hlo.test_weights import SIZES

WEIGHT = np.random.default_rng(0).standard_normal((4, 3), np.float32)
X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8


@pytest.fixture(scope="module")
def start(serving):
    @contextlib.contextmanager
    def start(*sources, options=None, **settings):
        service, settings = (
            Service(),
            Settings(sources=tuple(map(str, sources)), options=options or Options(), **settings),
        )
        load(service, settings, find_peers(settings.options))
        try:
            with serving(service, settings.api_key) as http:
                http.service = service
                yield http
        finally:
            service.close()

    return start


def infer(http, model, arrays, binary=True, outputs=(), **options):
    inputs = [triton.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array, binary)
    wanted = [triton.InferRequestedOutput(name, binary) for name in outputs] or None
    with triton.InferenceServerClient(http.base_url.netloc.decode(), network_timeout=200) as client:
        return client.infer(model, inputs, outputs=wanted, **options)


def save(path, function, *arguments):
    path.write_bytes(jax.export.export(jax.jit(function))(*arguments).serialize())
    return path


@pytest.fixture(scope="module")
def http(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    np.savez(folder / "weights.npz", input_1=WEIGHT)
    kinds = (np.zeros(2, bool), np.zeros(2, np.int8), np.zeros(2, np.float16), np.zeros(2, np.complex64))
    sources = [
        save(folder / "dense.bin", lambda x, w: {"y": x @ w, "sums": x.sum(1)}, X, WEIGHT),
        save(folder / "fixed.bin", lambda x, gain: jnp.tanh(x @ WEIGHT) * gain, np.tile(X, (4, 1)), np.float32(1)),
        save(folder / "any.bin", lambda x: jnp.tanh(x @ WEIGHT), rows),
        save(folder / "kinds.bin", lambda a, b, c, d: (~a, b + b, c.astype(jnp.bfloat16), d * 1j), *kinds),
    ]
    with start(*sources, batch_axes=("fixed=0", "any=0"), inputs=(f"dense={folder}/weights.npz",)) as http:
        yield http


def test_health_and_metadata(http):
    with triton.InferenceServerClient(http.base_url.netloc.decode()) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        assert [client.is_model_ready(*each) for each in (("dense",), ("dense", "1"), ("dense", "2"), ("x",))] == [
            1,
            1,
            0,
            0,
        ]
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        dense, fixed = map(client.get_model_metadata, ("dense", "fixed"))
    assert dense["inputs"] == [{"name": "input_0", "datatype": "FP32", "shape": [2, 4]}]
    assert [each["name"] for each in dense["outputs"]] == ["sums", "y"]
    assert [each["shape"] for each in fixed["inputs"] + fixed["outputs"]] == [[-1, 4], [], [-1, 3]]
    assert http.get("/info").json()["models"] == ["dense", "fixed", "any", "kinds"]


@pytest.mark.parametrize("options", [{}, {"binary": False}, {"request_compression_algorithm": "gzip"}])
def test_infer(http, options):
    reply = infer(http, "dense", {"input_0": X}, outputs=["y", "output_0"], request_id="7", **options)
    np.testing.assert_allclose(reply.as_numpy("y"), X @ WEIGHT, rtol=1e-6)
    assert (reply.as_numpy("output_0").tolist(), reply.get_response()["id"]) == (X.sum(1).tolist(), "7")


def test_types_that_the_protocol_has_and_lacks(http):
    arrays = [np.array([True, False]), np.int8([1, -3]), np.float16([1.5, 2]), np.float32([[1, 0], [2, 3]])]
    reply = infer(http, "kinds", {f"input_{index}": each for index, each in enumerate(arrays)})
    actual = [reply.as_numpy(f"output_{index}").tolist() for index in range(4)]
    assert actual == [[False, True], [2, -6], [1.5, 2], [[0, 1], [-3, 2]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"datatype": "INT32"}, "it is INT32 [2, 4], but the model takes FP32 [2, 4]"),
        ({"shape": [4, 2]}, "it is FP32 [4, 2]"),
        ({"data": [1, 2]}, "calls for 8 values, and it has 2"),
        ({"data": ["1"] * 8}, "not an array of FP32"),
        ({"data": [[1] * 5, [1] * 3]}, "not an array of FP32"),
        ({"data": None, "parameters": {"binary_data_size": 32}}, "within the body"),
        ({"name": "x"}, "no input named x"),
        ({"shape": [-2, -4]}, "shape"),
    ],
)
def test_bad_tensors_are_refused(http, change, message):
    tensor = {"name": "input_0", "datatype": "FP32", "shape": [2, 4], "data": X.tolist()} | change
    reply = http.post("/v2/models/dense/infer", json={"inputs": [tensor]})
    assert reply.status_code == 400
    assert message in reply.json()["error"]


@pytest.mark.parametrize("body", [b"", b"[" * 100_000, b'{"inputs": []}', b"\xff"])
def test_bad_bodies_are_refused(http, body):
    assert http.post("/v2/models/dense/infer", content=body).status_code == 400


def count(http, name, model):
    samples = (each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples)
    return next(each.value for each in samples if (each.name, each.labels) == (name, {"model": model}))


@pytest.mark.parametrize("model", ["fixed", "any"])
def test_concurrent_requests_share_runs_and_get_what_they_would_alone(http, model, monkeypatch):
    rng = np.random.default_rng(0)
    requests = [{"input_0": rng.standard_normal((1 + i % 3, 4), np.float32)} for i in range(12)]
    if model == "fixed":
        requests = [each | {"input_1": np.array(1 + i % 2, np.float32)} for i, each in enumerate(requests)]
    worker, arrived = http.service.models[model].worker, threading.Semaphore(0)
    submit, runs = worker.submit, count(http, "hloserve_infer_runs_total", model)

    def submit_together(task):
        """The first run lasts until all have arrived."""
        run = task.run
        task.run = lambda arrays: everyone.wait() and run(arrays)
        future = submit(task)
        arrived.release()
        return future

    everyone = threading.Event()
    monkeypatch.setattr(worker, "submit", submit_together)
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = pool.map(lambda arrays: infer(http, model, arrays).as_numpy("output_0"), requests)
        assert all(arrived.acquire(timeout=60) for _ in requests)
        everyone.set()
        for arrays, reply in zip(requests, replies, strict=True):
            np.testing.assert_allclose(reply, np.tanh(arrays["input_0"] @ WEIGHT) * arrays.get("input_1", 1), atol=2e-6)
    assert count(http, "hloserve_infer_runs_total", model) - runs <= 6


def test_more_rows_than_the_batch_are_refused(http):
    with pytest.raises(InferenceServerException, match="9 rows, and the module takes 1 to 8"):
        infer(http, "fixed", {"input_0": np.zeros((9, 4), np.float32), "input_1": np.array(1, np.float32)})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x + np.float32([[0], [1]]),
        jnp.sum,
        lambda x: x / jnp.maximum(abs(x).max(), 1),
        lambda x: jnp.where(jnp.isnan(x).any(), 0, x),
    ],
)
def test_an_axis_that_is_not_a_batch_is_refused_at_start(start, tmp_path, function):
    with (
        pytest.raises(InputError, match="axis 0 is not a batch"),
        start(save(tmp_path / "m.bin", function, X), batch_axes=("0",)),
    ):
        pass


def rare(x, usual, otherwise):
    """A choice that no random trial sees."""
    return jnp.where(x == 12345, otherwise, usual)


@pytest.mark.parametrize(
    ("rows", "function"),
    [
        ("4", lambda x: rare(x, x, x[::-1])),
        ("n", lambda x: rare(x, x, x[::-1])),
        ("4", lambda x: rare(x, x, jnp.arange(len(x), dtype=x.dtype)[:, None])),
    ],
)
def test_requests_run_alone_unless_their_rows_are_proved_independent(tmp_path, rows, function):
    file = save(tmp_path / "m.bin", function, jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 2"), "f4"))
    model = load_model(open_program(file), jax.devices()[0])
    served = ServedModel("m", model, 0, Options(), ModuleMetrics(), Timeshare())
    requests = [np.float32([[12345, 1]]), np.float32([[7, 8], [12345, 9], [5, 6]])] * 2

    async def infer_all():
        return await asyncio.gather(*(served.infer({"input_0": each}, None, 60) for each in requests))

    try:
        asyncio.run(infer_all())  # The first requests are held up unequally.
        replies = asyncio.run(infer_all())
    finally:
        served.worker.stop()
    for x, reply in zip(requests, replies, strict=True):
        alone = x if rows == "n" else np.pad(x, [(0, 4 - len(x)), (0, 0)], "edge")
        np.testing.assert_array_equal(reply["output_0"], function(alone)[: len(x)])


def test_every_bucket_must_have_the_batch(start, tmp_path):
    def scale(_, x):
        return x if x.shape[1] == 4 else rare(x, x, x.max(0))

    inputs = {f"n{n}": {"x": np.ones((2, n), np.float32)} for n in (4, 8)}
    with (
        pytest.raises(InputError, match="axis 0 is not a batch"),
        start(encoders.write_buckets(tmp_path / "m", scale, {}, inputs), batch_axes=("0",)),
    ):
        pass


def test_buckets_with_a_batch_take_one_row_without_a_mask(start, tmp_path):
    def centre(_, x, mask):
        return x - (x * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True)

    inputs = {f"n{n}": dict.fromkeys(["x", "mask"], np.ones((4, n), np.float32)) for n in (4, 8)}
    with start(encoders.write_buckets(tmp_path / "m", centre, {}, inputs), batch_axes=("0",)) as http:
        assert infer(http, "m", {"x": np.float32([[1, 2, 6]])}).as_numpy("output_0").tolist() == [[-2, -1, 3]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": Options(kv_cache="q8_0")}, "that the engine runs a token at a time"),
        ({"batch_axes": ("0", "1")}, "given twice"),
        ({"inputs": ("n=in.npz",)}, "takes one of m"),
    ],
)
def test_options_that_would_do_nothing_are_refused(start, tmp_path, settings, message):
    with pytest.raises(InputError, match=message), start(save(tmp_path / "m.bin", jnp.sin, X), **settings):
        pass


def test_generate_answers_with_the_reason(http):
    reply = http.post("/generate", json={"inputs": [1]})
    assert reply.status_code == 422
    assert "dense.bin did not verify. CANNOT CHECK: no matrix is looked up" in reply.json()["error"]


def test_the_key_guards_models_and_not_health(start, tmp_path):
    with start(save(tmp_path / "m.bin", jnp.sin, X), api_key="k") as http:
        assert [http.get(path).status_code for path in ("/v2/health/ready", "/v2/models/m")] == [200, 401]


@pytest.mark.slow
def test_a_core_ml_encoder_is_served_through_its_buckets(start, tmp_path):
    indices = encoders.random_indices(layers=1)
    ids = np.random.default_rng(1).standard_normal((1, 20, encoders.WIDTH)).astype(np.float16)
    with start(programs.write_encoder(tmp_path / "encoder.mlmodelc", indices)) as http:
        metadata = http.get("/v2/models/encoder").json()
        assert [each["shape"] for each in metadata["inputs"] + metadata["outputs"]] == [
            [1, -1, 352],
            [1, -1],
            [1, -1, 8342],
        ]
        actual = infer(http, "encoder", {"ids": ids}).as_numpy("logits")
    np.testing.assert_allclose(actual, encoders.reference(indices, ids), rtol=0, atol=4e-3)


def generated(http, prompt, count):
    body = {"inputs": list(map(int, prompt)), "parameters": {"max_new_tokens": count, "details": True}}
    return [token["id"] for token in http.post("/generate", json=body).json()["details"]["tokens"]]


def test_a_core_ml_llama_keeps_its_state_over_a_sequence_and_generates(start, tmp_path):
    saved, tokens = programs.write_llama(tmp_path), [5, 9, 200, 31, 7]
    expected = saved.logits(tokens)
    with start(tmp_path / "llama.mlmodelc", options=Options(max_batch=2)) as http:

        def step(first, last, sequence, **options):
            arrays = programs.llama_inputs(tokens[first:last], first)
            return infer(http, "llama", arrays, sequence_id=sequence, **options).as_numpy("logits")[0]

        for sequence in (1, 2, 3):
            np.testing.assert_allclose(step(0, 3, sequence, sequence_start=True), expected[:3], atol=0.03)
        np.testing.assert_allclose(step(3, 5, 2, sequence_end=True), expected[3:], atol=0.03)
        for sequence in (1, 2):
            with pytest.raises(InferenceServerException, match="sequence_start"):
                step(3, 5, sequence)
        assert http.service.no_engine == ""
        info = http.get("/info").json()
        assert (info["model_dtype"], info["max_total_tokens"]) == ("q4_0", 40)
        assert generated(http, tokens, 3) == saved.greedy(tokens, 3)


@pytest.mark.parametrize("execute_module", [False, True])
def test_a_dump_with_weights_generates_and_runs_as_it_is(start, tmp_path, execute_module):
    saved, tokens = models.save_tiny(tmp_path / "weights", **SIZES), np.arange(3, 15).reshape(2, 6)
    (tmp_path / "dump.mlir").write_text(dump_text("xla_prefill"))
    with start(tmp_path / "dump.mlir", weights=str(saved.folder), execute_module=execute_module) as http:
        info, inputs = http.get("/info").json(), http.get("/v2/models/dump").json()["inputs"]
        assert info["module"]["verdict"] == "match"
        assert info["kernels"] != "the module itself"
        arrays = {each["name"]: tokens if len(each["shape"]) == 2 else np.arange(6) for each in inputs}
        logits = infer(http, "dump", arrays).as_numpy("output_0")
        np.testing.assert_allclose(logits, [saved.logits(row) for row in tokens.tolist()], atol=1e-4)
        prompts = [[3], [4, 5], [6, 7, 8]]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda each: generated(http, each, 3), prompts)) == [
                saved.greedy(each, 3) for each in prompts
            ]


def test_any_causal_module_generates_by_itself(start, tmp_path):
    def count_up(tokens):
        return jax.nn.one_hot(jnp.cumsum(tokens, 1) % 7, 7)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n"), np.int32)
    with start(save(tmp_path / "sums.bin", count_up, spec)) as http:
        assert generated(http, [1, 2], 18) == [3, 6, 5] * 6
    ahead = save(tmp_path / "ahead.bin", lambda tokens: count_up(tokens[:, ::-1])[:, ::-1], spec)
    with start(ahead) as http:
        assert "not a causal language model" in http.post("/generate", json={"inputs": [1]}).json()["error"]
    with pytest.raises(InputError, match="not a causal language model"), start(ahead, execute_module=True):
        pass


def test_a_module_is_given_its_attention_mask_and_positions(start, tmp_path):
    def count_tokens(tokens, mask, positions):
        return jax.nn.one_hot(tokens + jnp.cumsum(mask, 1) + 10 * positions, 99)

    with start(save(tmp_path / "m.bin", count_tokens, *[np.zeros((2, 6), np.int32)] * 3), execute_module=True) as http:
        assert generated(http, [4], 3) == [4 + 1, 5 + 2 + 10, 17 + 3 + 20]


def test_a_module_that_averages_over_all_tokens_is_not_causal(start, tmp_path):
    def pooled(tokens, mask):
        own = jax.nn.one_hot(tokens, 7)
        return own + (own * mask[..., None]).sum(1, keepdims=True) / mask.sum()

    file = save(tmp_path / "m.bin", pooled, *[np.zeros((1, 6), np.int32)] * 2)
    with pytest.raises(InputError, match="not a causal language model"), start(file, execute_module=True):
        pass


@pytest.mark.slow
def test_a_core_ml_program_generates_by_itself_within_its_range(start, tmp_path):
    saved, tokens = programs.write_llama(tmp_path), list(range(3, 36))
    with start(tmp_path / "llama.mlmodelc", execute_module=True) as http:
        assert http.get("/info").json()["max_total_tokens"] == 40
        assert generated(http, tokens, 2) == saved.greedy(tokens, 2)


def test_weights_go_to_every_dump_also_beside_a_checkpoint(start, tmp_path, tiny):
    saved, tokens = models.save_tiny(tmp_path / "weights", **SIZES), np.arange(3, 15).reshape(2, 6)
    (tmp_path / "dump.mlir").write_text(dump_text("xla_prefill"))
    with start(tiny.folder, tmp_path / "dump.mlir", weights=str(saved.folder)) as http:
        inputs = http.get("/v2/models/dump").json()["inputs"]
        arrays = {each["name"]: tokens if len(each["shape"]) == 2 else np.arange(6) for each in inputs}
        logits = infer(http, "dump", arrays).as_numpy("output_0")
        np.testing.assert_allclose(logits[0], saved.logits(tokens[0].tolist()), atol=1e-4)
        assert generated(http, [5, 6], 2) == tiny.greedy([5, 6], 2)


def test_a_function_does_not_take_another_modules_name(start, tmp_path):
    function = "func.func @{}(%x: tensor<f32>) -> tensor<f32> {{ return %x : tensor<f32> }}\n".format
    (tmp_path / "a.mlir").write_text(function("main") + function("v2"))
    (tmp_path / "a.v2.mlir").write_text(function("main"))
    with (
        pytest.raises(InputError, match=r"both be served as a\.v2"),
        start(tmp_path / "a.v2.mlir", tmp_path / "a.mlir"),
    ):
        pass


@pytest.mark.slow
def test_the_real_bundles_generate_by_themselves(start, shared):
    case = np.load(shared / "exports/hf_gpt2_tiny.io.npz")
    with start(shared / "exports/hf_gpt2_tiny") as http:
        assert [generated(http, case["input_0"][0, :n], 1)[0] for n in range(1, 12)] == case["output_0"][0, :11].argmax(
            1
        ).tolist()
        assert "length is 12" in http.post("/generate", json={"inputs": [1] * 12}).json()["error"]
    texts = []
    for execute_module in (False, True):
        with start(shared / "exports/llama2_tiny", execute_module=execute_module) as http:
            texts.append(generated(http, [5, 6], 10))
    assert texts[0] == texts[1]


def test_a_token_outside_the_table_is_refused(start, tmp_path):
    with start(save(tmp_path / "lookup.bin", lambda ids: jnp.asarray(WEIGHT)[ids], np.zeros(2, np.int32))) as http:
        np.testing.assert_array_equal(
            infer(http, "lookup", {"input_0": np.int32([3, 0])}).as_numpy("output_0"), WEIGHT[[3, 0]]
        )
        for token in (4, -1):
            with pytest.raises(triton.InferenceServerException, match=f"holds {token}, but the table"):
                infer(http, "lookup", {"input_0": np.int32([0, token])})
