"""The files that the benchmarks run on, made once and kept in a cache folder."""

import json
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from hlo.export.presets import PRESETS
from hlo.export.transformers_model import export_language_model
from hloserve.checkpoints.formats.gguf_config import WEIGHT_NAMES
from hloserve.checkpoints.matching import name_in_file
from hloserve.checkpoints.sources import open_checkpoint, open_tokenizer
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.spec import ModelSpec
from hloserve.model.weights.formats import FORMATS

DEFAULT_CACHE = Path.home() / ".cache" / "hloserve-benchmarks"
HUB_IDS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")}
HUB_IDS["granite"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
HUB_IDS["gpt2"] = "openai-community/gpt2"  # Of no family, so only the peers take its GGUF file.
RANDOM = ("hybrid", "mixture")  # Of no family either. hloserve takes the bundle of that name beside the file.


def gguf_file(name: str, llama_cpp: Path, cache: Path) -> Path:
    """`name` is a model and a format, such as 1.7B-q4_k_m.

    7B is Llama-2-7B's shape with random weights. `shallow` is two layers of 135M's shape, with a context of 16,384.
    """
    size, _, format = name.partition("-")
    path = cache / f"{name}.gguf"
    if path.exists():
        return path
    cache.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if size == "7B":
        _write_random_llama(partial, PRESETS["llama2-7b"].config, format)
    elif size == "shallow":
        spec = open_checkpoint(HUB_IDS["135M"]).spec
        _write_random_llama(partial, replace(spec, layers=spec.layers[:2], max_positions=16_384), format)
    elif size in RANDOM and format == "q8_0":
        _write_random(partial, size)
    elif size == "gpt2" and format == "f16":
        _write_gpt2(partial)
    elif format in ("f16", "f32"):
        _write_floats(partial, HUB_IDS[size], np.float16 if format == "f16" else np.float32)
    else:
        source = gguf_file(f"{size}-f16", llama_cpp, cache).resolve()
        pure = [] if format.endswith("_m") else ["--pure"]
        command = [llama_cpp / "llama-quantize", *pure, source, partial.resolve(), format.upper()]
        subprocess.run(command, check=True, capture_output=True)
    return partial.rename(path)


def _writer(path: Path, spec: ModelSpec, tokenizer_source: str) -> gguf.GGUFWriter:
    """For the two kinds of model that are timed: Llamas, and Granite's mixture."""
    layer = spec.layers[0]
    assert layer.rope
    writer = gguf.GGUFWriter(path, "granitemoe" if layer.routing else "llama")
    writer.add_block_count(len(spec.layers))
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(layer.ffn_size)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_rope_freq_base(layer.rope.theta)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    if layer.routing:
        writer.add_expert_count(layer.routing.experts)
        writer.add_expert_used_count(layer.routing.chosen)
        writer.add_attention_scale(layer.score_scale)
        writer.add_embedding_scale(spec.embedding_scale)
        writer.add_residual_scale(layer.residual_scale)
        writer.add_logit_scale(1 / spec.logit_scale)

    _add_tokenizer(writer, open_checkpoint(tokenizer_source).tokenizer, spec.vocab_size, "smollm")
    return writer


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int, splitting: str) -> None:
    assert tokenizer.backend
    pieces = [tokenizer.backend.id_to_token(id) for id in range(size)]
    known = set(pieces)
    merges = json.loads(tokenizer.backend.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(pieces)
    writer.add_token_types([3 if tokenizer.is_special(id) else 1 for id in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges if "".join(pair) in known])
    writer.add_eos_token_id(min(tokenizer.end_ids))
    writer.add_add_bos_token(False)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_floats(path: Path, source: str, dtype: type) -> None:
    checkpoint = open_checkpoint(source)
    writer = _writer(path, checkpoint.spec, source)
    for name, stored in checkpoint.tensors.items():
        writer.add_tensor(
            name_in_file(name, WEIGHT_NAMES),
            stored.floats().astype(np.float32 if checkpoint.spec.weights[name].is_exact else dtype),
        )
    _finish(writer)


def _write_gpt2(path: Path) -> None:
    import transformers

    model = transformers.AutoModel.from_pretrained(HUB_IDS["gpt2"])
    config, writer = model.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    _add_tokenizer(writer, open_tokenizer(HUB_IDS["gpt2"]), config.vocab_size, "gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, weight in model.named_parameters():
        array = weight.detach().numpy()
        if array.ndim == 2 and name != "wpe.weight":  # The layers hold their matrices transposed.
            array = np.ascontiguousarray(array.T if name.startswith("h.") else array, np.float16)
        own = names.get_name(name, (".weight", ".bias")) or names.get_name(f"transformer.{name}", (".weight", ".bias"))
        writer.add_tensor(own, array)
    _finish(writer)


def _write_random(path: Path, name: str) -> None:
    from benchmarks.random_models import CONFIGS, q8_0_writer, write_checkpoint

    config, tokenizer = CONFIGS[name], open_tokenizer(HUB_IDS["135M"])
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write_checkpoint(Path(folder), config)
        export_language_model(folder, path.with_name(name), tokenizer=HUB_IDS["135M"])
        writer = q8_0_writer(path, Path(folder), config)
    _add_tokenizer(writer, tokenizer, config.vocab_size, "smollm")
    _finish(writer)


def _write_random_llama(path: Path, spec: ModelSpec, format: str) -> None:
    rng = np.random.default_rng(0)
    writer, type = _writer(path, spec, HUB_IDS["135M"]), FORMATS[format].ggml_type
    for name, (shape, *_) in spec.weights.items():
        if len(shape) == 1:
            writer.add_tensor(name_in_file(name, WEIGHT_NAMES), np.ones(shape, np.float32))
            continue
        rows = gguf.quantize(rng.standard_normal((251, shape[1]), np.float32) * shape[1] ** -0.5, type)
        writer.add_tensor(name_in_file(name, WEIGHT_NAMES), rows[rng.integers(251, size=shape[0])], raw_dtype=type)
    _finish(writer)
