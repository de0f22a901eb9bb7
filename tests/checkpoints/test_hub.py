"""Fetching from the hub, with the real client against a hub of our own on loopback."""

import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from hloserve.checkpoints.sources import open_any_checkpoint, open_checkpoint, open_tokenizer
from hloserve.model.errors import InputError
from tests import encoders, models
from tests.checkpoints.gguf_writer import write_gguf


def commit_of(repository, branch):
    return hashlib.sha1(f"{repository} {branch}".encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """The server's `models` maps a repository to its branches, and each of those to its files."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, action, revision, file = re.fullmatch(r"(?:/api/models)?/(\w+/\w+)/(\w+)/(\w+)/?(.*)", path).groups()
        self.server.requests += 1
        if name not in self.server.models:
            return self.reply(
                403 if "gated" in name else 404, X_Error_Code="GatedRepo" if "gated" in name else "RepoNotFound"
            )
        branch = next((each for each in self.server.models[name] if revision in (each, commit_of(name, each))), None)
        if not branch:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = self.server.models[name][branch]
        if action == "tree":
            listing = [{"type": "file", "path": each, "size": len(data), "oid": "0"} for each, data in files.items()]
            return self.reply(200, json.dumps(listing).encode())
        if last := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[file][: int(last[1]) + 1])
        if self.command == "GET":
            self.server.downloaded.append(file)
        etag = f'"{hashlib.sha1(files[file]).hexdigest()}"'
        return self.reply(200, files[file], X_Repo_Commit=commit_of(name, branch), ETag=etag)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.downloaded, server.requests = {}, [], 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize(("name", "advice"), [("owner/gated", "accept its licence"), ("owner/mispelt", "spelling")])
def test_a_refusal_is_one_helpful_sentence(hub, name, advice):
    with pytest.raises(InputError, match=f"^{name} [^\n]*{advice}[^\n]*$"):
        open_checkpoint(name)


@pytest.mark.parametrize(
    ("change", "named"), [({"model_type": "mamba"}, "mamba.*gemma2"), ({"clip_qkv": 1}, "clip_qkv")]
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, tiny, change, named):
    hub.models["owner/model"] = {"main": with_config(files_of(tiny.folder), **change)}
    with pytest.raises(InputError, match=named):
        open_checkpoint("owner/model")
    assert hub.downloaded == ["config.json"]


def test_only_the_files_that_are_read_are_fetched(hub, tmp_path):
    files = files_of(models.save_tiny(tmp_path / "model", shard="100KB").folder)
    index = json.loads(files["model.safetensors.index.json"])
    index["weight_map"]["model.rotary_emb.inv_freq"] = "model-spare.safetensors"
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    unused = ["model-spare.safetensors", "consolidated.safetensors", "pytorch_model.bin", "tokenizer.model", "m.gguf"]
    hub.models["owner/model"] = {"main": files | dict.fromkeys(unused, save({"x": np.zeros(1)}))}
    open_checkpoint("owner/model", needs_weights=False)
    assert hub.downloaded == ["config.json"]
    assert open_checkpoint("owner/model").tokenizer.chat_template == models.TEMPLATE
    assert sorted(hub.downloaded) == sorted(files)


def test_a_revision_is_honoured_and_offline_the_cache_answers(hub, tiny, monkeypatch):
    files = files_of(tiny.folder)
    hub.models["owner/model"] = {"main": files, "old": with_config(files, rms_norm_eps=0.5), "unseen": files}
    hub.models["owner/planned"] = {"main": files}
    with pytest.raises(InputError, match="no branch, tag or commit typo"):
        open_checkpoint("owner/model", revision="typo")
    with pytest.raises(InputError, match="is a path here"):
        open_checkpoint(tiny.folder, revision="old")
    open_checkpoint("owner/planned", needs_weights=False)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        hub.requests = 0
        revisions = (None, "old", commit_of("owner/model", "old"))
        assert [open_checkpoint("owner/model", revision=each).spec.norm_eps for each in revisions] == [1e-6, 0.5, 0.5]
    for name, revision in (("owner/model", "unseen"), ("owner/planned", None)):
        with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
            open_checkpoint(name, revision=revision)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("source", "fetched"),
    [
        ("owner/gguf", ["m-Q4_K_M.gguf"]),
        ("owner/gguf:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("hf.co/owner/gguf:F16", ["m.f16.gguf"]),
        ("owner/gguf:Q4_0", ["big-model-Q4_0.gguf"]),
        ("owner/gguf/m-BF16.gguf", ["m-BF16.gguf"]),
        ("owner/gguf:Q8_0", [f"Q8_0/m-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)]),
    ],
)
def test_a_tag_picks_a_gguf_file(hub, tiny, tmp_path, monkeypatch, source, fetched):
    whole = write_gguf(tmp_path / "whole.gguf", tiny).read_bytes()
    write_gguf(tmp_path / "m-Q8_0.gguf", tiny, split_max_tensors=8)
    names = ["mmproj-F16", "m-BF16", "m.f16", "m-Q4_0_4_4", "big-model-Q4_0", "m-Q4_K_M"]
    parts = {f"Q8_0/{name}": data for name, data in files_of(tmp_path).items() if "Q8_0" in name}
    hub.models["owner/gguf"] = {"main": {f"{name}.gguf": whole for name in names} | parts | {"config.json": b"{}"}}
    assert (open_checkpoint(source).name, hub.downloaded) == (source, fetched)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(source).tokenizer.chat_template == open_tokenizer(source).chat_template == models.TEMPLATE


def test_a_wrong_tag_or_architecture_costs_no_download(hub, tiny, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", tiny, keys={"general.architecture": "mamba"})
    hub.models["owner/gguf"] = {"main": {"m-Q8_0.gguf": other.read_bytes()}}
    with pytest.raises(InputError, match=r"for Q2_K; it has m-Q8_0\.gguf"):
        open_checkpoint("owner/gguf:Q2_K")
    with pytest.raises(InputError, match="'mamba'; the ones that hloserve runs"):
        open_checkpoint("owner/gguf:Q8_0")
    assert hub.downloaded == []


def test_an_encoder_comes_with_the_files_of_its_modules(hub, tmp_path):
    folder = encoders.save_encoder(tmp_path / "model").folder
    encoders.add_modules(folder, Pooling={"pooling_mode": "cls"}, Normalize=None)
    files = files_of(folder) | {"1_Pooling/config.json": (folder / "1_Pooling/config.json").read_bytes()}
    hub.models["owner/model"] = {"main": files | {"onnx/model.onnx": b"", "vocab.txt": b""}}
    pipeline = open_any_checkpoint("owner/model", needs_weights=False).pipeline
    assert (pipeline.modes, pipeline.normalises, "model.safetensors" in hub.downloaded) == (("cls",), True, False)
    open_any_checkpoint("owner/model")
    assert sorted(hub.downloaded) == sorted(files)


def test_the_defaults_for_generating_are_fetched_with_a_model_and_with_its_tokenizer(hub, tiny):
    files = files_of(tiny.folder) | {"generation_config.json": b'{"temperature": 0.6}'}
    hub.models |= {"owner/model": {"main": files}, "owner/tokenizer": {"main": files}}
    for tokenizer in (open_checkpoint("owner/model").tokenizer, open_tokenizer("owner/tokenizer")):
        assert tokenizer.generation_defaults.given() == {"temperature": 0.6}
