"""Each family's real step, at the sizes of transformers' default configuration, for devices that are not here."""

import re
from dataclasses import replace
from importlib.util import find_spec

import pytest
import transformers

from benchmarks.offline import GPUS, compile_step, lower_step, plan_for
from hloserve.model.families import read_config
from tests.families import FAMILIES

KERNEL_CALLS = {"cuda": "__gpu$xla.gpu.ptx", "tpu": "tpu_custom_call"}
both_platforms = pytest.mark.parametrize("platform", KERNEL_CALLS)


def real_plan(kind, platform, format, **options):
    """With one layer of each kind that the model has."""
    spec = read_config(transformers.AutoConfig.for_model(kind).to_dict()).spec()
    spec = replace(spec, layers=tuple(dict.fromkeys(spec.layers)))
    return plan_for(spec, platform, format, 16 * 10**9, **{"max_batch": 16, "max_context": 2048} | options)


def shapes(plan):
    return plan.kernels.step_shapes(plan.limits)


def assert_lowers(plan, shape, platform):
    text = lower_step(plan, shape, platform).as_text()
    main = re.search(r"func\.func public @main.*", text)[0]
    assert len(re.findall(r"xbf16> {[^%]*tf\.aliasing_output", main)) == len(plan.spec.attentions)  # The KV caches.
    assert set(re.findall(r'custom_call @"?([\w$.]+)', text)) == {KERNEL_CALLS[platform]}
    assert "paged_attention" in text
    is_quantised = plan.formats["embedding"].name == "q4_0"
    assert not is_quantised or "product" in text
    assert "stablehlo.while" not in text  # On a GPU, the host would wait for each of its turns.


@both_platforms
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_quantised_decode_lowers_with_its_kernels_and_its_caches_in_place(kind, platform):
    plan = real_plan(kind, platform, "q4_0")
    assert_lowers(plan, shapes(plan)[0], platform)


@pytest.mark.slow
@both_platforms
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("format", ["bfloat16", "q4_0"])
def test_a_prompt_lowers_too(kind, platform, format):
    plan = real_plan(kind, platform, format)
    assert_lowers(plan, shapes(plan)[-1], platform)


@pytest.mark.slow
@both_platforms
@pytest.mark.parametrize("format", ["q8_0", "q5_1", "q4_k", "q6_k"])
def test_every_size_of_step_lowers_in_the_other_formats(platform, format):
    plan = real_plan("llama", platform, format)
    for shape in shapes(plan):
        assert_lowers(plan, shape, platform)


def test_a_page_table_that_a_tpu_cannot_hold_is_refused_with_the_cure():
    plan = real_plan("qwen3", "tpu", "bfloat16", max_batch=256, max_context=16384)
    with pytest.raises(ValueError, match="lower --max-context or --max-batch"):
        lower_step(plan, shapes(plan)[0], "tpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "kind", "format"),
    [
        ("H100", "mistral", "q4_0"),
        ("H100", "qwen3_moe", "bfloat16"),
        ("A100", "phi3", "q5_k"),
        ("L4", "gemma2", "q8_0"),
        ("L4", "mixtral", "bfloat16"),
        ("B200", "olmoe", "q4_k"),
        ("RTX 5090", "gemma3_text", "q6_k"),
    ],
)
def test_xla_compiles_a_step_for_a_gpu_that_copies_neither_its_cache_nor_its_weights(gpu, kind, format):
    if not any(map(find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        pytest.skip("needs JAX's CUDA plugin, though no GPU")
    plan = real_plan(kind, "cuda", format, capability=GPUS[gpu].capability)
    decode, prompt = (compile_step(plan, shapes(plan)[index], GPUS[gpu]).memory_analysis() for index in (0, -1))
    assert decode.alias_size_in_bytes == prompt.alias_size_in_bytes == plan.cache_bytes
    assert decode.temp_size_in_bytes < 48 * 2**20  # Less than one layer's cache, or its largest matrix in bfloat16.
    assert prompt.temp_size_in_bytes < plan.scratch_bytes + 256 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("format", ["bfloat16", "q4_0"])
def test_triton_compiles_the_kernels_within_each_gpus_shared_memory(gpu, format):
    plan = real_plan("mistral", "cuda", format, capability=GPUS[gpu].capability)
    for shape in (shapes(plan)[0], shapes(plan)[-1]):
        asked = re.findall(r"shared_mem_bytes = (\d+)", lower_step(plan, shape, "cuda").as_text())
        assert max(map(int, asked)) <= 1024 * GPUS[gpu].shared_memory
