import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file

from hloserve.checkpoints.sources import open_checkpoint, open_tokenizer
from hloserve.model.errors import InputError
from tests import models

TOKENS = list(range(5, 40))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shards_in_16_bits(tmp_path, dtype):
    saved = models.save_tiny(tmp_path, shard="40KB", dtype=dtype)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    checkpoint = open_checkpoint(tmp_path)
    assert f"torch.{checkpoint.tensors['layers.1.wq'].format.name}" == str(dtype)
    np.testing.assert_allclose(models.dense_logits(checkpoint, TOKENS), saved.logits(TOKENS), atol=1e-4)


def test_files_saved_on_windows(tiny, folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    checkpoint, clean = open_checkpoint(folder), open_checkpoint(tiny.folder)
    assert checkpoint.spec == clean.spec
    assert checkpoint.tokenizer.chat_template == models.TEMPLATE
    assert checkpoint.tokenizer.encode(models.CORPUS[1]) == clean.tokenizer.encode(models.CORPUS[1])


def test_a_run_of_spaces_that_is_an_added_token_reads_as_spaces(tmp_path):
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    reference = transformers.GemmaTokenizer({"<unk>": 0, "a": 1, space: 2, space * 2: 3}, [(space, space)])
    reference.add_tokens([tokenizers.AddedToken(space * 2, normalized=False)])
    reference.save_pretrained(tmp_path)
    ours = open_tokenizer(tmp_path)
    assert ours.encode("a  a") == reference("a  a").input_ids == [1, 3, 1]
    assert b"".join(map(ours.token_bytes, [1, 3, 1])).decode() == reference.decode([1, 3, 1]) == "a  a"


def test_every_end_token_counts(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    assert open_checkpoint(folder).tokenizer.end_ids == {1, 7, 8}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'.*gemma2, .*qwen3_moe"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.*dynamic"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"factor": 4}}, "factor and a type"),
        ({"rope_scaling": {"type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"num_local_experts": 4}, "num_local_experts"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"intermediate_size": 97}, r"gate_proj.weight has shape \[96, 64\].*\[97, 64\]"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "no place.*model.layers.1"),
    ],
)
def test_a_configuration_that_does_not_hold_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(InputError, match=named):
        open_checkpoint(folder)


def test_an_unknown_tensor_type(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight": np.ones(64, np.int8)}))
    with pytest.raises(InputError, match=r"model\.norm\.weight has type I8"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["truncated", "pointer"])
def test_a_damaged_file_is_named(folder, name, damage):
    data = (folder / name).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    (folder / name).write_bytes(pointer if damage == "pointer" else data[: len(data) // 2])
    with pytest.raises(InputError, match=name + (".*git lfs pull" if damage == "pointer" else "")):
        open_checkpoint(folder)


def test_an_index_cannot_leave_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../outside.safetensors"}}))
    with pytest.raises(InputError, match="outside its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize("source", ["./missing", "/missing/model", "missing", "models/missing.gguf", ""])
def test_a_missing_path(source):
    with pytest.raises(InputError, match="no such file or folder"):
        open_checkpoint(source)


def test_a_head_that_differs_from_its_tied_embedding_is_used_as_transformers_uses_it(tmp_path):
    models.save_tiny(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    reference = models.Saved(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    tokens = list(range(5, 12))
    np.testing.assert_allclose(
        models.dense_logits(open_checkpoint(tmp_path), tokens), reference.logits(tokens), atol=1e-4
    )
