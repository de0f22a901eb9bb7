import numpy as np
import pytest
import torch
import transformers

from hloserve.checkpoints.sources import open_checkpoint
from server import Engine
from tests import models

TOKENS = np.random.default_rng(0).integers(300, size=150).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
ARCHITECTURES = {
    "llama2": {"num_key_value_heads": 4},
    "grouped_and_tied": {"tie_word_embeddings": True, "rms_norm_eps": 1e-2},
    "wide_heads": {"head_dim": 24},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
    "linear_scaling": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "qwen2": {"kind": "qwen2", "hidden_size": 112, "num_attention_heads": 14, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_agree_with_transformers(name, tmp_path):
    saved = models.save_tiny(tmp_path, **ARCHITECTURES[name])
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(tmp_path), TOKENS), saved.logits(TOKENS), atol=2e-4)


def test_the_real_model_agrees_with_transformers():
    checkpoint = open_checkpoint(models.SMOLLM)
    text = " ".join(models.CORPUS)
    tokens = checkpoint.tokenizer.encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(models.SMOLLM)(text).input_ids
    reference = models.Saved(
        None, transformers.AutoModelForCausalLM.from_pretrained(models.SMOLLM, dtype=torch.float32)
    )
    np.testing.assert_allclose(models.dense_logits(checkpoint, tokens), reference.logits(tokens), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_qwen2_at_the_size_of_its_smallest_model(tmp_path):
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
    saved = models.save_tiny(
        tmp_path, "qwen2", "1GB", torch.bfloat16, **sizes, num_attention_heads=14, tie_word_embeddings=True
    )
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(tmp_path), TOKENS), saved.logits(TOKENS), atol=1e-3)
    with Engine(tmp_path) as engine:
        assert engine.generate(TOKENS, max_new_tokens=4, ignore_eos=True).token_ids == saved.greedy(TOKENS, 4, 300)
