"""Writes the modules in tests/hlo/dumps with real exporters. Run it in an environment of its own:

pip install torch==2.9.0 torch-xla==2.9.0 transformers==4.57.6 torchax==0.0.13 jax==0.10.2 flax
python tests/hlo/exporters/make_dumps.py [NAME ...]
"""

import lzma
import sys
from functools import partial
from pathlib import Path

import jax
import jax_llama
import torch
import torchax.export
import transformers
from hf_configs import CONFIGS, SIZES
from torch_llama import Llama, Shape
from torch_xla import stablehlo

OUT = Path(__file__).parent.parent / "dumps"


def with_torch_xla(model, example, **options):
    program = torch.export.export(model.eval(), example)
    return stablehlo.exported_program_to_stablehlo(
        program, stablehlo.StableHLOExportOptions(export_weights=False, **options)
    ).get_stablehlo_text()


def with_torchax(model, example):
    _, exported = torchax.export.exported_program_to_stablehlo(torch.export.export(model.eval(), example))
    return without_locations(exported)


def with_jax(function, *example):
    return without_locations(jax.export.export(jax.jit(function))(*example))


def without_locations(exported):
    """They hold the paths of the machine that made the export."""
    from jax.interpreters import mlir

    with mlir.make_ir_context():
        return str(mlir.ir.Module.parse(exported.mlir_module()))


def own(export=with_torch_xla, dtype=torch.float32, **shape):
    model = Llama(Shape(**shape), dtype)
    return export(model, model.example())


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), use_cache=False).logits


def hugging_face(kind="llama", export=with_torch_xla, dtype=torch.float32, attention="eager", extra=(), **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    inputs = {
        "input_ids": torch.randint(90, (2, 6)),
        "attention_mask": torch.ones(2, 6, dtype=torch.long),
        "position_ids": torch.arange(6).repeat(2, 1),
    }
    names = ["input_ids", *extra]
    return export(Logits(model, names), tuple(inputs[name] for name in names))


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
scalar = jax.ShapeDtypeStruct((), "float32")
scalars_as_arguments = partial(with_torch_xla, inline_all_constant=False)

DUMPS = {
    "xla_prefill": own,
    "xla_decode": partial(own, length=1, batch=1, returns_caches=True),
    "xla_sizes_coincide": partial(own, heads=8, kv_heads=8, batch=8, length=8, slots=8, ffn=64, vocab=64),
    "xla_sizes_coincide_heads_first": partial(
        own, heads=4, kv_heads=4, head_dim=4, batch=4, length=2, slots=4, heads_first=True, rope="halves"
    ),
    "xla_real_tables": partial(own, rope="pairs", last_token=True, eps=1e-6),
    "xla_halves_returned": partial(own, rope="halves", heads_first=True, returns_caches=True),
    "xla_scalar_arguments": partial(own, scalars_as_arguments),
    "xla_bfloat16": partial(own, dtype=torch.bfloat16),
    "xla_float16": partial(own, dtype=torch.float16, rope="halves"),
    "xla_gelu": partial(own, activation="gelu"),
    "torchax_own": partial(own, with_torchax, rope="pairs", returns_caches=True),
    "torchax_hf": partial(hugging_face, export=with_torchax, attention="sdpa"),
    "hf_eager": hugging_face,
    "hf_sdpa_bfloat16": partial(hugging_face, attention="sdpa", dtype=torch.bfloat16),
    "hf_mask_and_positions": partial(hugging_face, extra=["attention_mask", "position_ids"]),
    "hf_scalar_arguments": partial(hugging_face, export=scalars_as_arguments, attention="sdpa"),
    "hf_llama3": partial(hugging_face, rope_scaling=LLAMA3, tie_word_embeddings=True, head_dim=16),
    "hf_qwen2": partial(hugging_face, "qwen2", attention="sdpa"),
    **{name: partial(hugging_face, kind, **settings) for name, (kind, settings) in CONFIGS.items()},
    "hf_gemma2_bfloat16": partial(hugging_face, "gemma2", dtype=torch.bfloat16, **CONFIGS["hf_gemma2"][1]),
    "hf_granite_bfloat16": partial(hugging_face, "granite", dtype=torch.bfloat16, **CONFIGS["hf_granite"][1]),
    "hf_gpt2": partial(hugging_face, "gpt2"),
    "hf_phi3_fused": partial(hugging_face, "phi3"),
    "jax_prefill": lambda: with_jax(jax_llama.forward, *jax_llama.example()),
    "jax_decode_composite": lambda: with_jax(partial(jax_llama.forward, composite=True), *jax_llama.example(1)),
    "jax_scalar_arguments": lambda: with_jax(jax_llama.forward, *jax_llama.example(), scalar, scalar),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or DUMPS:
        (OUT / f"{name}.mlir.xz").write_bytes(lzma.compress(DUMPS[name]().encode()))
