"""Adapters that are loaded and unloaded while the server runs, against PEFT."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hloserve.model.errors import InputError
from hloserve.model.kernels.xla import XlaKernels
from server.engine.options import Options
from server.engine.request import Request
from server.engine.runners.decoder_runner import DecoderRunner
from tests.commands import hloserve
from tests.server.api.test_inference import start  # noqa: F401 (a fixture)
from tests.server.engine.test_adapters import CONFIGS, PROMPT, save_adapter


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loadable")
    configs = {"first": CONFIGS["all"], "alike": CONFIGS["all"], "tables": CONFIGS["tables"]}
    return {name: save_adapter(tiny, folder / "allowed" / name, **config) for name, config in configs.items()}


@pytest.fixture(scope="module")
def serve(start, tiny, saved):  # noqa: F811
    def serve(**options):
        folder = str(saved["first"].folder.parent)
        return start(tiny.folder, options=Options(max_batch=2, max_context=256, **options), lora_folder=folder)

    return serve


def load(http, name, path, **fields):
    return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | fields)


def tokens(http, adapter):
    return http.service.engine.generate(PROMPT, max_new_tokens=6, ignore_eos=True, adapter=adapter).token_ids


@pytest.mark.parametrize("devices", ["the CPU kernels", pytest.param("two, as accelerators", marks=pytest.mark.slow)])
def test_adapters_come_and_go_while_requests_run(serve, tiny, saved, monkeypatch, devices):
    if devices != "the CPU kernels":
        monkeypatch.setattr("server.engine.startup.start.choose_kernels", lambda *_: XlaKernels(is_accelerated=True))
    expected = {name: each.greedy(PROMPT, 6) for name, each in {None: tiny, **saved}.items()}
    assert len(set(map(tuple, expected.values()))) == len(expected)
    options = {} if devices == "the CPU kernels" else {"tensor_parallel": 2, "dtype": "float32"}
    with serve(**options) as http, ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, http, "mine", "first")
        while not loading.done():
            assert tokens(http, None) == expected[None]
            time.sleep(0.05)
        assert (loading.result().status_code, tokens(http, "mine")) == (200, expected["first"])
        assert [each["id"] for each in http.get("/v1/models").json()["data"]] == [str(tiny.folder), "mine"]
        assert "load_inplace" in load(http, "mine", "alike").json()["error"]["message"]

        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "mine"}).status_code == 200
        assert http.post("/v1/completions", json={"model": "mine", "prompt": "a"}).status_code == 404
        with monkeypatch.context() as patch:  # It takes the other's place, and none of its cached pages.
            patch.delattr(DecoderRunner, "compile")
            assert load(http, "mine", saved["alike"].folder).status_code == 200
        assert tokens(http, "mine") == expected["alike"]

        # A request that has begun keeps its adapter, although that is replaced and its slot is wanted.
        engine, output, has_loaded, has_ended = http.service.engine, [], threading.Event(), threading.Event()

        def deliver(token):
            output.append(token.id)
            has_loaded.wait(120)
            if token.finish_reason:
                has_ended.set()

        greedy = engine.defaults.sampling_on_request(False, None)
        engine.submit(
            [Request(prompt=PROMPT, max_new_tokens=6, ignore_eos=True, adapter="mine", sampling=greedy)], [deliver]
        )
        statuses = [
            load(http, "mine", "tables", load_inplace=True).status_code,
            load(http, "more", "first").status_code,
        ]
        assert len(output) <= 1
        has_loaded.set()
        assert (statuses, has_ended.wait(60), output) == ([200, 200], True, expected["alike"])
        assert [tokens(http, each) for each in ("mine", "more", None)] == [
            expected[x] for x in ("tables", "first", None)
        ]


def test_only_adapters_within_the_folder_are_loaded(serve, tiny, saved, tiny_http, monkeypatch):
    allowed = saved["first"].folder.parent
    outside = shutil.copytree(saved["first"].folder, allowed.with_name("allowed2"))
    (allowed / "link").symlink_to(outside)
    shutil.copytree(outside, allowed / "linked files", copy_function=os.symlink)
    (shutil.copytree(outside, allowed / "cut") / "adapter_model.safetensors").write_bytes(b"cut")
    with serve() as http:
        refusals = [load(http, "x", each) for each in (outside, "../allowed2", "link", "linked files", "absent", "a\0")]
        assert len({(each.status_code, each.text) for each in refusals}) == 1
        assert (refusals[0].status_code, refusals[0].json()["error"]["param"]) == (404, "lora_path")
        assert [load(http, *each).status_code for each in [("x", "cut"), (str(tiny.folder), "first")]] == [400, 400]
        monkeypatch.setattr("server.engine.plan.PROCESS_BYTES", 1 << 50)
        assert "more memory" in load(http, "x", "first").text
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "x"}).status_code == 404
        assert len(http.get("/v1/models").json()["data"]) == 1
    assert load(tiny_http, "x", saved["first"].folder).status_code == 403


def test_the_folder_must_exist_and_be_for_one_process(tiny, tmp_path):
    for arguments, message in [((tmp_path / "absent",), "not one"), ((tmp_path, "--replicas", 2), "one process")]:
        with pytest.raises(InputError, match=message):
            hloserve("serve", tiny.folder, "--lora-folder", *arguments)
