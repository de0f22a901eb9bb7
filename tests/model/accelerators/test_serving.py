"""Whole models served through the accelerators' kernels, in Triton's and Pallas' interpreters, against transformers."""

import sys

import numpy as np
import pytest

from hloserve.model.kernels.gpu import GpuKernels
from hloserve.model.kernels.interface import KernelLimitError
from hloserve.model.kernels.tpu import TpuKernels
from tests.families import save_random
from tests.server.engine.test_accelerated import start
from tests.server.engine.test_engine import PROMPT, assert_follows_transformers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreted")]


@pytest.mark.parametrize(
    ("kind", "kernels", "options"),
    [
        ("gemma2", GpuKernels(capability=90), {"quant": "q8_0"}),
        ("qwen3_moe", GpuKernels(capability=90), {"dtype": "float32", "tensor_parallel": 2}),
        ("mixtral", TpuKernels(["products"]), {"dtype": "float32"}),
    ],
)
def test_a_family_gives_the_log_probabilities_of_transformers(kind, kernels, options, tmp_path):
    saved = save_random(tmp_path, kind, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    with start(tmp_path, kernels, max_batch=1, max_context=100, **options) as engine:
        assert engine.facts.kernels == kernels.name
        reply = engine.generate(PROMPT[:60], max_new_tokens=8, ignore_eos=True)
    logits = saved.logits(PROMPT[:60] + reply.token_ids)[59:-1]
    expected = logits[np.arange(8), reply.token_ids] - np.logaddexp.reduce(logits, axis=1)
    actual = [token.logprob for token in reply.tokens]
    np.testing.assert_allclose(actual, expected, atol=0.15 if "quant" in options else 1e-3)


def test_without_triton_plain_xla_serves_and_says_so(tiny, monkeypatch, caplog):
    for name in ("attention", "product"):
        monkeypatch.setitem(sys.modules, f"hloserve.model.kernels.triton.{name}", None)
    with start(tiny.folder, GpuKernels(capability=90), quant="q8_0") as engine:
        assert (engine.facts.kernels, engine.facts.dtype) == ("plain XLA", "q8_0")
        assert "Triton kernels" in caplog.text
        assert_follows_transformers(engine, tiny, 0.3)


def test_a_wrong_kernel_falls_back_alone(tiny, monkeypatch, caplog):
    monkeypatch.setenv("HLOSERVE_CACHE", "")
    monkeypatch.setattr(GpuKernels, "attend", lambda self, step, layer, rotations, q, k, v, cache, *_: (q, cache))
    with start(tiny.folder, GpuKernels(capability=90), quant="q8_0", max_batch=1) as engine:
        assert engine.facts.kernels == "Triton kernels for products"
        assert "the kernel for attention differs from plain XLA" in caplog.text
        assert_follows_transformers(engine, tiny, 0.3)


def test_a_kernel_that_cannot_take_the_real_sizes_falls_back_alone(tiny, monkeypatch, caplog):
    def attend(self, step, *arguments):
        if len(step.page_table) == 1:  # The self-check has two sequences.
            raise KernelLimitError("attention", "lower --max-context")
        return right(self, step, *arguments)

    right = GpuKernels.attend
    monkeypatch.setenv("HLOSERVE_CACHE", "")
    monkeypatch.setattr(GpuKernels, "attend", attend)
    with start(tiny.folder, GpuKernels(capability=90), quant="q8_0", max_batch=1) as engine:
        assert engine.facts.kernels == "Triton kernels for products"
        assert "the kernel for attention cannot take these sizes (lower --max-context)" in caplog.text
