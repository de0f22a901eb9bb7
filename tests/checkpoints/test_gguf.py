import itertools
import json
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from checkpoints.sources import open_checkpoint, open_tokenizer
from checkpoints.tokenizers.gguf_metadata import gguf_tokenizer
from model.errors import InputError
from model.weights.formats import FORMATS
from server import Engine
from tests import models
from tests.model.quantised import random_tensor

TOKENS = list(range(5, 40))


def write_gguf(path, saved, formats=None, keys=(), tensors=()):
    """As llama.cpp's converter would. With `formats`, the reference's matrices become random blocks of each in turn."""
    config, rng = saved.reference.config, np.random.default_rng(0)
    kind = config.model_type
    writer = gguf.GGUFWriter(path, kind)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    bpe = json.loads((saved.folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(bpe["vocab"]) - 2))
    writer.add_token_merges([" ".join(merge) for merge in bpe["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_chat_template(models.TEMPLATE)
    for key, value in dict(keys).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    formats = itertools.cycle(formats or [None])
    for name, weight in saved.reference.named_parameters():
        data, type = weight.detach().numpy(), None
        if data.ndim == 2 and (format := next(formats)):
            tensor, values = random_tensor(rng, format, *data.shape)
            weight.data = torch.tensor(values)
            data, type = tensor.data.view(np.uint8), tensor.format.ggml_type
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=type)
    for name, (data, type) in dict(tensors).items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_every_format_mixed_in_one_file(kind, tmp_path):
    saved = models.save_tiny(
        tmp_path, kind, hidden_size=256, intermediate_size=512, tie_word_embeddings=kind == "qwen2"
    )
    path = write_gguf(tmp_path / "model.gguf", saved, list(FORMATS))
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(path), TOKENS), saved.logits(TOKENS), atol=1e-4)

    with Engine(path) as engine:
        assert set(engine.loop._runner.plan.weight_bytes) == set(FORMATS)
        tokens = engine.generate(TOKENS, max_new_tokens=8, temperature=1, seed=0, ignore_eos=True).tokens
    ids = [token.id for token in tokens]
    expected = torch.tensor(saved.logits(TOKENS + ids)[len(TOKENS) - 1 : -1]).log_softmax(-1)[range(8), ids]
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=0.05)


def test_rope_factors_are_applied(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 6.0}
    saved = models.save_tiny(tmp_path, rope_parameters=rope)
    factors = {"rope_freqs.weight": (np.full(8, 3, np.float32), None)}
    path = write_gguf(tmp_path / "model.gguf", saved, keys={"llama.rope.scaling.factor": 2.0}, tensors=factors)
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(path), TOKENS), saved.logits(TOKENS), atol=1e-4)


def test_the_files_own_tokenizer_and_template(tiny, tmp_path):
    tokenizer = open_checkpoint(write_gguf(tmp_path / "model.gguf", tiny)).tokenizer
    for text in [*models.CORPUS, "a</s>b"]:
        assert tokenizer.encode(text) == models.train_tokenizer()(text).input_ids
    assert (tokenizer.end_ids, tokenizer.chat_template) == ({1}, models.TEMPLATE)


def test_a_real_vocabulary_tokenises_as_its_own_tokenizer():
    reference = transformers.AutoTokenizer.from_pretrained(models.SMOLLM)
    bpe = json.loads(reference.backend_tokenizer.to_str())["model"]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": sorted(bpe["vocab"], key=bpe["vocab"].get)}
    keys["merges"] = [" ".join(merge) for merge in bpe["merges"]]
    tokenizer = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in [*models.CORPUS, Path(__file__).read_text()]:
        assert tokenizer.encode(text) == open_tokenizer(models.SMOLLM).encode(text)


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "refact", "starcoder", "phi-3"])
def test_token_ids_equal_those_of_llama_cpp(name):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp, whose test vocabularies this reads")
    path = Path(source) / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = open_tokenizer(path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "'mamba'; the ones that hloserve runs are gemma, "),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "llama.rope.scaling.type is 'dynamic'"),
        ({"keys": {"llama.expert_count": 8}}, "ffn_gate_inp.weight is missing"),
        ({"keys": {"llama.expert_gating_func": 2}}, "llama.expert_gating_func"),
        ({"keys": {"llama.final_logit_softcapping": 8.0}}, "llama.final_logit_softcapping"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "dimension_count"),
        ({"keys": {"llama.block_count": 10**9}}, "1000000000 layers"),
        ({"keys": {"tokenizer.ggml.pre": "jais"}}, "jais"),
        ({"keys": {"split.count": 2}}, "split in 2"),
        ({"tensors": {"extra.weight": (np.ones(4, np.float32), None)}}, "no place.*extra.weight"),
        ({"tensors": {"x": (np.zeros(4, np.int32), None)}}, "x has type I32"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, change, named):
    with pytest.raises(InputError, match=named):
        open_checkpoint(write_gguf(tmp_path / "model.gguf", tiny, **change))


@pytest.mark.parametrize("length", [0, 10, 500, 9000, -100])
def test_a_truncated_file(tiny, tmp_path, length):
    path = write_gguf(tmp_path / "model.gguf", tiny)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="truncated"):
        open_checkpoint(path)


def test_padding_at_the_end_of_the_vocabulary_is_left_out():
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "[PAD2]", "<unused>"], "token_type": [1, 1, 4, 5]}
    assert gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).size == 2
