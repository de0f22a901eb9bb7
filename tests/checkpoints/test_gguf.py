import json
import math
import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from hloserve.checkpoints.sources import open_checkpoint, open_tokenizer
from hloserve.checkpoints.tokenizers.gguf_metadata import gguf_tokenizer
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import FORMATS
from server import Engine
from tests import models
from tests.checkpoints.gguf_writer import write_gguf
from tests.families import FAMILIES, PROMPT, errors_beside_transformers, save_random

TOKENS = list(range(5, 40))
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN_OPTIONS = [
    {"attn_factor": 0.8782488562869419, "extrapolation_factor": 0.5, "truncate": True},
    {"beta_fast": 8.0, "beta_slow": 0.5, "truncate": False},
]


def save_as_gguf_allows(folder, kind, **settings):
    """GGUF has no keys for some options, so those are set as llama.cpp assumes them."""
    scalings = [{"rope_type": "linear"}, {"rope_type": "yarn", "original_max_position_embeddings": 64}]
    scalings.append(scalings[1] | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0})
    rope = scalings[2 if kind in ("llama", "smollm3") else FAMILIES.index(kind) % 2] | {
        "factor": 8.0,
        "rope_theta": 500.0,
    }
    assumed = {} if kind in ("phi3", "gemma3_text") else {"rope_parameters": rope}
    assumed |= {
        "qwen3_moe": {"norm_topk_prob": True},
        "olmoe": {"norm_topk_prob": False},
        "smollm3": {"no_rope_layers": [1, 0, 0, 1, 1], "num_hidden_layers": 5},
        **dict.fromkeys(("gemma2", "gemma3_text"), {"head_dim": 16, "query_pre_attn_scalar": 16}),  # noqa: RUF024
    }.get(kind, {})
    return save_random(folder, kind, **assumed | settings)


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_agrees_with_transformers(kind, tmp_path):
    saved = save_as_gguf_allows(tmp_path, kind)
    checkpoint = open_checkpoint(write_gguf(tmp_path / "model.gguf", saved))
    np.testing.assert_allclose(models.dense_logits(checkpoint, PROMPT), saved.logits(PROMPT), rtol=0, atol=1e-3)


def test_experts_in_mixed_formats_run_on_the_kernels(tmp_path):
    """Every expert is chosen, so that rounding cannot tip a choice."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 2, "num_experts_per_tok": 2}
    saved = models.save_tiny(tmp_path, "mixtral", **sizes)
    path = write_gguf(tmp_path / "model.gguf", saved, list(FORMATS))
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(path), TOKENS), saved.logits(TOKENS), atol=1e-4)
    with Engine(path) as engine:
        stacks = {format.name for name, format in engine.loop._runner.plan.formats.items() if "expert" in name}
        assert (len(stacks), engine.facts.kernels != "plain XLA") == (6, True)
        # Rounding activations to 8 bits leaves from 0.02 to 0.1, depending on the instruction set.
        assert errors_beside_transformers(engine, saved).max() < 0.15


def test_every_type_that_gguf_dequantises_loads_and_a_conversion_is_announced(tmp_path, caplog):
    saved, rng, converted = (
        models.save_tiny(tmp_path, hidden_size=256, tie_word_embeddings=True),
        np.random.default_rng(0),
        [],
    )
    for type, (block, size) in gguf.GGML_QUANT_SIZES.items():
        # Bytes that are small as exponents, wherever a type keeps its scales.
        raw = rng.integers(0x20, 0x3C, (300, 256 // block * size), dtype=np.uint8) + np.uint8(
            0x48 * (type.name == "MXFP4")
        )
        try:
            expected = gguf.dequantize(raw, type)
        except NotImplementedError:
            continue
        caplog.clear()
        path = write_gguf(tmp_path / "model.gguf", saved, tensors={"output.weight": (raw, type)})
        head = open_checkpoint(path).tensors["head"]
        assert np.linalg.norm(head.floats() - expected) <= 0.01 * np.linalg.norm(expected) > 0, type.name
        if head.format.ggml_type != type:
            assert f"{type.name}, for which there are no kernels" in caplog.text
            converted.append(type.name)
    assert {"Q2_K", "Q3_K", "IQ4_XS", "IQ1_S", "TQ1_0", "MXFP4"} <= set(converted)


def test_a_split_file_opens_by_any_part_or_by_its_folder(tiny, tmp_path):
    write_gguf(tmp_path / "model.gguf", tiny, split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for source in (parts[0], parts[2], tmp_path):
        np.testing.assert_array_equal(
            open_checkpoint(source).tensors["head"].floats(), tiny.reference.lm_head.weight.detach()
        )
    assert open_tokenizer(parts[1]).chat_template == models.TEMPLATE
    parts[1].unlink()
    with pytest.raises(InputError, match=r"00002-of-00003\.gguf: No such file"):
        open_checkpoint(parts[0])


def llama_cpp_source():
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    return Path(source)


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
    # Activations in 8 bits move these by 0.02, as a standard deviation.
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=0.1)


def test_rope_factors_are_applied_on_top_of_linear_scaling(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 6.0}
    saved = models.save_tiny(tmp_path, rope_parameters=rope)
    factors = {"rope_freqs.weight": (np.full(8, 3, np.float32), None)}
    path = write_gguf(tmp_path / "model.gguf", saved, keys={"llama.rope.scaling.factor": 2.0}, tensors=factors)
    np.testing.assert_allclose(models.dense_logits(open_checkpoint(path), TOKENS), saved.logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize("options", YARN_OPTIONS)
def test_yarn_is_that_of_transformers_from_a_folder_and_from_its_gguf(tmp_path, options):
    saved = models.save_tiny(tmp_path, "qwen3", head_dim=16, rope_parameters=YARN | options)
    for source in (tmp_path, write_gguf(tmp_path / "model.gguf", saved)):
        checkpoint = open_checkpoint(source)
        assert checkpoint.spec.ropes[0].scale == pytest.approx(1.139, abs=1e-3)
        np.testing.assert_allclose(models.dense_logits(checkpoint, PROMPT), saved.logits(PROMPT), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("rope", "scale"), [(None, 1), (YARN, 1 + 0.1 * math.log(4))])
def test_attn_factor_multiplies_the_scale_of_any_rope_as_in_llama_cpp(tmp_path, rope, scale):
    saved = models.save_tiny(tmp_path, rope_parameters=rope and dict(rope))
    path = write_gguf(tmp_path / "model.gguf", saved, keys={"llama.rope.scaling.attn_factor": 0.5})
    assert [each.scale for each in open_checkpoint(path).spec.ropes] == [pytest.approx(0.5 * scale)]


def test_keys_that_earlier_converters_left_out_have_the_values_of_llama_cpp(tmp_path):
    def layers(kind, **left_out):
        saved = models.save_tiny(tmp_path, kind, num_hidden_layers=5, pad_token_id=None)
        vars(saved.reference.config).update(left_out)
        return open_checkpoint(write_gguf(tmp_path / "model.gguf", saved)).spec.layers

    assert [bool(each.rope) for each in layers("smollm3", no_rope_layers=None)] == [True, True, True, False, True]
    windows = [each.window for each in layers("gemma2", sliding_window=None, layer_types=None)]
    assert windows == [4096, None, 4096, None, 4096]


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
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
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
        ({"keys": {"llama.attention.rope_pattern": [True, False]}}, "llama.attention.rope_pattern"),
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
