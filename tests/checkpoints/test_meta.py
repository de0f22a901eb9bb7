import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hloserve.checkpoints.formats import meta
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.checkpoints.tokenizers.sentencepiece_model import read_sentencepiece
from hloserve.model.errors import InputError
from hloserve.model.rope import frequencies
from tests import models

TOKENS = list(range(5, 40))
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "vocab_size": -1}
PARAMS |= {"multiple_of": 32, "ffn_dim_multiplier": 0.5}
RENAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{f"mlp.{part}_proj": f"feed_forward.w{number}" for number, part in enumerate(("gate", "down", "up"), 1)},
}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Trained with the settings of Llama 2's tokenizer."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*models.CORPUS, *Path(os.__file__).read_text().splitlines()]),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (path := tmp_path_factory.mktemp("pieces") / "tokenizer.model").write_bytes(model.getvalue())
    return path


def write_meta(folder, saved, shards):
    parts = [{"rope.freqs": torch.ones(8)} for _ in range(shards)]
    for name, weight in saved.reference.state_dict().items():
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        if ".wq." in name or ".wk." in name:
            weight = weight.reshape(-1, 2, 8, 64).transpose(1, 2).reshape(-1, 64)
        axis = int(any(part in name for part in (".wo.", ".w2.", "tok_embeddings")))
        # These slices are views, so the file holds offsets and strides into larger storages.
        for part, piece in zip(
            parts, weight.chunk(shards, axis) if weight.ndim == 2 else [weight] * shards, strict=True
        ):
            part[name] = piece
    for index, part in enumerate(parts):
        torch.save(part, folder / f"consolidated.{index:02}.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS))


@pytest.mark.parametrize("shards", [1, 2])
def test_logits_agree_with_transformers(tiny, tmp_path, pieces, shards):
    (folder := tmp_path / "llama-2-7b").mkdir()
    write_meta(folder, tiny, shards)
    (tmp_path / "tokenizer.model").write_bytes(pieces.read_bytes())
    checkpoint = open_checkpoint(folder)
    np.testing.assert_allclose(models.dense_logits(checkpoint, TOKENS), tiny.logits(TOKENS), atol=1e-4)
    assert (checkpoint.tokenizer.encode("")[0], checkpoint.tokenizer.end_ids) == (1, {2})


@pytest.mark.parametrize(
    ("dim", "layers", "heads", "keys", "factor", "high"),
    [
        (2048, 16, 32, {}, 32.0, 4.0),  # Llama 3.2 1B
        (3072, 28, 24, {}, 32.0, 4.0),  # Llama 3.2 3B
        (4096, 32, 32, {}, 8.0, 4.0),  # Llama 3.1 8B
        (2048, 16, 32, {"rope_scale_factor": 16, "high_freq_factor": 2}, 16.0, 2.0),
    ],
)
def test_scaled_rope_is_that_of_the_published_config(tmp_path, monkeypatch, dim, layers, heads, keys, factor, high):
    params = {"dim": dim, "n_layers": layers, "n_heads": heads, "vocab_size": 128256, "rope_theta": 5e5}
    (tmp_path / "params.json").write_text(json.dumps(params | {"use_scaled_rope": True} | keys))
    # The weights of these sizes would take gigabytes.
    monkeypatch.setattr(meta, "_joined_shards", lambda *_: {"tok_embeddings.weight": object()})
    monkeypatch.setattr(meta, "match_tensors", lambda *_: {})
    (rope,) = meta.open_meta(tmp_path, "llama").spec.ropes
    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    scaling |= {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
    config = transformers.LlamaConfig(
        hidden_size=dim, num_attention_heads=heads, max_position_embeddings=131072, rope_parameters=scaling
    )
    np.testing.assert_allclose(frequencies(rope), LlamaRotaryEmbedding(config).inv_freq, rtol=1e-5)


def test_bfloat16_state_dicts(tiny, tmp_path):
    write_meta(tmp_path, tiny, 1)
    file = tmp_path / "consolidated.00.pth"
    state = torch.nn.Module().state_dict()
    state.update({name: torch.nn.Parameter(weight.bfloat16()) for name, weight in torch.load(file).items()})
    torch.save(state, file)
    np.testing.assert_array_equal(
        open_checkpoint(tmp_path).tensors["head"].floats(), state["output.weight"].detach().float()
    )


def test_code_in_the_pickle_is_not_run(tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_meta(tmp_path, tiny, 1)
    torch.save({"output.weight": Trap()}, tmp_path / "consolidated.00.pth")
    with pytest.raises(InputError, match=r"asks to run posix\.mkdir"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_unknown_key_and_a_missing_shard_are_refused(tiny, tmp_path):
    write_meta(tmp_path, tiny, 2)
    (tmp_path / "consolidated.01.pth").unlink()
    with pytest.raises(InputError, match=r"tok_embeddings\.weight has shape \[300, 32\]"):
        open_checkpoint(tmp_path)
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"sliding_window": 8}))
    with pytest.raises(InputError, match="sliding_window"):
        open_checkpoint(tmp_path)


def test_ids_and_bytes_equal_those_of_sentencepiece(pieces):
    reference, tokenizer = sentencepiece.SentencePieceProcessor(str(pieces)), read_sentencepiece(pieces)

    @settings(derandomize=True, max_examples=300, deadline=None, database=None)
    @given(st.lists(st.sampled_from([*" ".join(models.CORPUS).split(" "), " ", "     ", "path", "self"]), min_size=1))
    def check(words):
        text = "".join(words) + "."
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text, add_bos=True)
        assert b"".join(map(tokenizer.token_bytes, ids[1:])).decode() == " " + text

    check()
