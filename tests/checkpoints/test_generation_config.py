"""A model's defaults for generating: read from each format, and kept by each way that a model travels."""

import json
import shutil
from pathlib import Path

import pytest

from hlo.formats.bundle import read_manifest
from hlo.verify.source import open_source
from hlo.verify.weights import own_tokenizer
from hloserve.checkpoints.sources import open_checkpoint, open_tokenizer
from hloserve.checkpoints.tokenizers.generation_config import gguf_defaults
from tests.checkpoints.gguf_writer import write_gguf
from tests.commands import hloserve

DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.05}


def with_config(tiny, folder, text):
    shutil.copytree(tiny.folder, folder)
    (folder / "generation_config.json").write_bytes(text.encode())
    return folder


def defaults_of(checkpoint):
    return checkpoint.tokenizer.generation_defaults.given()


def test_generation_config_is_read_as_vllm_reads_it(tiny, tmp_path):
    others = {"do_sample": False, "max_length": 20, "repetition_window": 4, "max_new_tokens": None, "top_k": 20.0}
    text = "\N{BOM}" + json.dumps(DEFAULTS | others, indent=1).replace("\n", "\r\n")
    folder = with_config(tiny, tmp_path / "model", text)
    assert defaults_of(open_checkpoint(folder)) == DEFAULTS
    (folder / "tokenizer.json").unlink()
    assert defaults_of(open_checkpoint(folder)) == DEFAULTS
    (folder / "generation_config.json").unlink()
    assert defaults_of(open_checkpoint(folder)) == {}


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", float("nan")), ("temperature", "hot"), ("top_p", 95), ("top_k", 2.5), ("repetition_penalty", 0)],
)
def test_a_senseless_value_is_left_out_with_a_warning(tiny, tmp_path, caplog, key, value):
    folder = with_config(tiny, tmp_path / "model", json.dumps({key: value, "min_p": 0.1}))
    assert defaults_of(open_checkpoint(folder)) == {"min_p": 0.1}
    assert f"The {key} of {value!r} in generation_config.json is left out" in caplog.text


def test_a_gguf_file_has_them_in_float32(tiny, tmp_path):
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_repeat": 1.05}
    file = write_gguf(tmp_path / "m.gguf", tiny, keys={f"general.sampling.{key}": each for key, each in keys.items()})
    expected = DEFAULTS | {"repetition_window": 64}
    assert defaults_of(open_checkpoint(file)) == open_tokenizer(file).generation_defaults.given() == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"temp": -1.0, "top_k": -5, "top_p": 1.5}, {"temperature": 0, "top_k": 0, "top_p": 1}),
        ({"penalty_repeat": 1.0}, {"repetition_penalty": 1}),
        ({"penalty_repeat": 1.2, "penalty_last_n": -1}, {"repetition_penalty": 1.2}),
        ({"penalty_repeat": 1.2, "penalty_last_n": 0}, {}),
        ({"temp": float("nan"), "min_p": 3.0, "top_k": 5}, {"top_k": 5}),
        ({"mirostat": 2, "sequence": "top_k;temp"}, {}),
    ],
)
def test_llama_cpps_special_values(keys, expected):
    assert gguf_defaults({f"general.sampling.{key}": each for key, each in keys.items()}).given() == expected


def test_they_survive_convert_and_export_and_come_with_weights_or_a_tokenizer(tiny, tmp_path):
    folder = with_config(tiny, tmp_path / "model", json.dumps(DEFAULTS))
    other = with_config(tiny, tmp_path / "other", json.dumps({"temperature": 2, "max_new_tokens": 5}))
    hloserve("convert", folder, tmp_path / "orbax")
    hloserve("export", tmp_path / "orbax", bundle := tmp_path / "bundle", "--length", 4, "--max-context", 8)
    assert defaults_of(open_checkpoint(tmp_path / "orbax")) == DEFAULTS
    assert own_tokenizer(bundle).generation_defaults.given() == DEFAULTS
    assert defaults_of(open_source(bundle, weights=other)) == {"temperature": 2, "max_new_tokens": 5}
    assert defaults_of(open_source(tiny.folder, tokenizer=folder)) == DEFAULTS
    assert defaults_of(open_source(folder, tokenizer=other)) == DEFAULTS  # They belong to the weights.


def test_what_was_stored_before_there_were_any_has_none():
    tests = Path(__file__).parents[1]
    assert read_manifest(tests / "hlo/stored/version_1").generation_defaults.given() == {}
    for version in ("version_1", "version_2"):
        assert defaults_of(open_checkpoint(tests / "checkpoints/stored" / version)) == {}
