import json
from pathlib import Path

import psutil
import pytest

from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.errors import InputError
from hloserve.model.kernels.cpu import CpuKernels
from hloserve.model.kernels.gpu import GpuKernels
from hloserve.model.kernels.xla import XlaKernels
from server import Engine
from server.engine.options import Options
from server.engine.plan import make_plan
from tests import models

GB, TUNED = 10**9, CpuKernels("portable", 1)
LLAMA2_7B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
LLAMA2_7B |= {"num_attention_heads": 32, "max_position_embeddings": 4096, "torch_dtype": "float16"}
QWEN2 = {"model_type": "qwen2", "num_hidden_layers": 24, "hidden_size": 896, "intermediate_size": 4864}
QWEN2 |= {"vocab_size": 151936, "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
QWEN2 |= {"max_position_embeddings": 131072}
PARAMETERS, BYTES_PER_TOKEN = 6_738_415_616, 2 * 32 * 4096 * 2


@pytest.fixture
def plan(tmp_path):
    def make(config, memory, kernels=TUNED, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return make_plan(open_checkpoint(tmp_path, needs_weights=False), Options(**options), memory, kernels)

    return make


@pytest.mark.parametrize(("quant", "bits"), [(None, 16), ("q8_0", 8.5), ("q4_0", 4.5)])
def test_weights_take_their_formats_bits(plan, quant, bits):
    assert plan(LLAMA2_7B, 64 * GB, quant=quant).weight_bytes.total() == pytest.approx(PARAMETERS * bits / 8, rel=1e-3)


@pytest.mark.parametrize("memory", [6 * GB, 24 * GB])
def test_the_default_cache_takes_at_most_a_quarter_of_memory(plan, memory):
    made = plan(LLAMA2_7B, memory, quant="q4_0")
    assert memory / 6 < made.cache_bytes <= memory / 4
    assert made.max_batch >= 8
    assert made.max_context == min(4096, made.cache_bytes // BYTES_PER_TOKEN)
    assert not made.shortfall


def test_sizes_that_are_asked_for_are_kept_or_refused(plan):
    assert plan(LLAMA2_7B, 24 * GB, max_batch=8, max_context=1024).cache_bytes == 8 * 1024 * BYTES_PER_TOKEN
    assert "lower --max-context or --max-batch" in plan(LLAMA2_7B, 24 * GB, max_batch=8, max_context=4096).shortfall
    assert "--quant" in plan(LLAMA2_7B, 8 * GB).shortfall
    with pytest.raises(InputError, match=r"5000.*4096"):
        plan(LLAMA2_7B, 24 * GB, max_context=5000)


def test_plain_xla_widens_weights_only_where_they_fit(plan):
    assert plan(LLAMA2_7B, 64 * GB, kernels=XlaKernels()).formats["head"].name == "float32"
    assert plan(LLAMA2_7B, 24 * GB, kernels=XlaKernels()).formats["head"].name == "float16"


def test_qwen2_with_its_whole_context(plan):
    made = plan(QWEN2, 24 * GB, quant="q8_0", max_context=131072)
    assert made.cache_bytes == 131072 * 24 * 2 * 128 * 2
    assert made.total_bytes < 2.3 * GB


def test_window_layers_are_given_only_their_windows(plan):
    gemma = LLAMA2_7B | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 512, "head_dim": 128}
    gemma |= {"num_key_value_heads": 1, "max_position_embeddings": 32768}
    layer_bytes = plan(gemma, 64 * GB, max_batch=2, max_context=32768).cache_bytes / (2 * 128 * 2)
    assert 2 * (32768 + 5 * 512) < layer_bytes < 2 * (32768 + 5 * 640)

    mistral = LLAMA2_7B | {"model_type": "mistral", "max_position_embeddings": 131072}
    made = plan(mistral, 8 * GB, quant="q4_0")  # One whole context would take 17 GB.
    assert (made.max_context, made.shortfall, made.cache_bytes <= 2 * GB) == (131072, None, True)


def test_only_a_small_model_gets_longer_steps_for_prompts(plan):
    small = plan(LLAMA2_7B | {"num_hidden_layers": 2, "hidden_size": 512}, 8 * GB, max_batch=8)
    large = plan(LLAMA2_7B, 64 * GB, max_batch=8)
    assert small.step_tokens - small.step_logits == 256
    assert small.mixed_step_tokens == large.mixed_step_tokens == large.step_tokens == large.step_logits + 64


def test_every_expert_is_counted_and_routers_stay_float32(plan):
    made = plan(LLAMA2_7B | {"model_type": "mixtral", "intermediate_size": 14336}, 64 * GB, quant="q4_0")
    assert made.weight_bytes.total() == pytest.approx(46_702_792_704 * 4.5 / 8, rel=1e-3)
    assert (made.formats["layers.0.router"].name, made.formats["layers.0.expert_up"].name) == ("float32", "q4_0")


def test_an_accelerator_gets_bfloat16_and_a_cache_that_fills_most_of_what_is_free(plan):
    made = plan(LLAMA2_7B, 60 * GB, GpuKernels(capability=90))
    assert (made.formats["layers.0.wq"].name, made.cache_dtype.name) == ("bfloat16", "bfloat16")
    assert 30 * GB < made.cache_bytes < 60 * GB - 2 * PARAMETERS


def test_llama2_70b_fits_on_eight_devices_and_not_on_one(plan):
    config = json.loads((Path(__file__).parents[3] / "docs/llama2-70b/config.json").read_text())
    assert "--tensor-parallel" in plan(config, 80 * GB, GpuKernels(capability=90)).shortfall
    made = plan(config, 80 * GB, GpuKernels(capability=90), tensor_parallel=8, max_batch=16, max_context=4096)
    assert made.weight_bytes.total() == pytest.approx(68_976_648_192 * 2 / 8, rel=1e-3)
    assert (made.cache_bytes, made.shortfall) == (16 * 4096 * 80 * 2 * 128 * 2, None)
    with pytest.raises(InputError, match=r"it can be 1, 2, 4, 8$"):
        plan(config, 80 * GB, tensor_parallel=3)


def test_a_long_context_shrinks_until_its_scratch_leaves_room_on_a_small_gpu(plan):
    config = LLAMA2_7B | {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
    made = plan(config, 18 * GB, GpuKernels(capability=90))
    assert (made.max_context >= 8192, made.shortfall) == (True, None)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{}, {"max_context": 512}])
def test_a_cache_takes_no_memory_until_it_is_used(tmp_path, sizes):
    folder = models.save_tiny(tmp_path, num_hidden_layers=1, head_dim=512).folder
    cache = 256 * 512 * 2 * 2 * 512 * 4  # Requests, tokens, keys and values, heads, their width, and bytes.

    before = psutil.Process().memory_info()
    with Engine(folder, max_batch=256, **sizes):
        after = psutil.Process().memory_info()
    assert after.rss - before.rss < cache / 2 < after.vms - before.vms


def test_a_q8_0_cache_takes_its_formats_bits_and_needs_the_cpu_kernels(plan):
    made = plan(LLAMA2_7B, 24 * GB, max_batch=8, max_context=1024, kv_cache="q8_0")
    assert made.cache_bytes == 8 * 1024 * BYTES_PER_TOKEN * 8.5 / 16
    with pytest.raises(InputError, match="q8_0 KV cache needs the CPU kernels, and this runs on plain XLA"):
        plan(LLAMA2_7B, 24 * GB, kernels=XlaKernels(), kv_cache="q8_0")


def test_a_draft_models_weights_and_cache_come_out_of_the_same_memory(tmp_path):
    checkpoints = []
    for layers in (32, 8):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA2_7B | {"num_hidden_layers": layers}))
        checkpoints.append(open_checkpoint(tmp_path, needs_weights=False))
    model, draft = checkpoints
    alone, small = (make_plan(each, Options(quant="q4_0"), 24 * GB, TUNED) for each in checkpoints)
    both = make_plan(model, Options(quant="q4_0"), 24 * GB, TUNED, draft=draft)
    assert both.weight_bytes == alone.weight_bytes + small.weight_bytes
    assert both.cache_bytes == both.pages * 16 * BYTES_PER_TOKEN * (32 + 8) / 32 <= 6 * GB
    assert both.pages == pytest.approx(alone.pages * 32 / (32 + 8), abs=1)
    assert sum(size for _, size, _ in both.rows()) == both.total_bytes
