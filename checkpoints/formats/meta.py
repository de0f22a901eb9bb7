"""Meta's own layout: params.json, consolidated.*.pth and tokenizer.model."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.files import read_json
from hloserve.checkpoints.formats import torch_zip
from hloserve.checkpoints.matching import match_tensors
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.sentencepiece_model import read_sentencepiece
from hloserve.model.errors import InputError
from hloserve.model.families.family import WeightNames
from hloserve.model.rope import llama3_stretch
from hloserve.model.spec import plain_decoder
from hloserve.model.weights.formats import Tensor

FILES = ["params.json", "consolidated.*.pth", "tokenizer.model"]
_EMBEDDING = "tok_embeddings.weight"
_WEIGHT_NAMES: WeightNames = {
    "embedding": (_EMBEDDING,),
    "attention_norm": ("layers.{layer}.attention_norm.weight",),
    **{f"w{part}": (f"layers.{{layer}}.attention.w{part}.weight",) for part in "qkvo"},
    "ffn_norm": ("layers.{layer}.ffn_norm.weight",),
    "w_gate": ("layers.{layer}.feed_forward.w1.weight",),
    "w_up": ("layers.{layer}.feed_forward.w3.weight",),
    "w_down": ("layers.{layer}.feed_forward.w2.weight",),
    "final_norm": ("norm.weight",),
    "head": ("output.weight",),
}

# Llama 3.2 1B and 3B, by width and depth. Their params.json says only `use_scaled_rope`, and Meta's reference code
# then scales by 8. But their published config.json and transformers' converter have 32, which long texts need.
_ROPE_FACTORS = {(2048, 16): 32, (3072, 28): 32}
_USUAL_ROPE_FACTOR = 8


class _Params(BaseModel):
    """The keys of params.json. The defaults are those of Meta's code."""

    model_config = ConfigDict(extra="forbid")

    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    vocab_size: Literal[-1] | PositiveInt = -1
    multiple_of: PositiveInt = 256
    ffn_dim_multiplier: PositiveFloat | None = None
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10000.0
    use_scaled_rope: bool = False
    rope_scale_factor: PositiveFloat | None = None  # This key and the next are ExecuTorch's.
    high_freq_factor: float = Field(4, gt=1)
    max_seq_len: PositiveInt | None = None
    max_batch_size: int | None = None


def open_meta(folder: Path, name: str) -> Checkpoint:
    params = read_json(folder / "params.json", _Params)
    found = _joined_shards(folder, params.dim)
    found.pop("rope.freqs", None)  # It follows from the configuration.
    if (embedding := found.get(_EMBEDDING)) is None:
        raise InputError(f"the tensor {_EMBEDDING} is missing")
    ffn_size = int(int(8 * params.dim / 3) * (params.ffn_dim_multiplier or 1))
    spec = plain_decoder(
        layers=params.n_layers,
        hidden_size=params.dim,
        heads=params.n_heads,
        kv_heads=params.n_kv_heads or params.n_heads,
        head_dim=params.dim // params.n_heads,
        ffn_size=ffn_size + -ffn_size % params.multiple_of,
        vocab_size=embedding.shape[0] if params.vocab_size == -1 else params.vocab_size,
        norm_eps=params.norm_eps,
        rope_theta=params.rope_theta,
        max_positions=params.max_seq_len or (131072 if params.use_scaled_rope else 4096),
    )
    if params.use_scaled_rope:
        (rope,) = spec.ropes
        factor = params.rope_scale_factor or _ROPE_FACTORS.get((params.dim, params.n_layers), _USUAL_ROPE_FACTOR)
        stretch = llama3_stretch(rope, factor, 1, params.high_freq_factor, 8192)
        spec = spec.with_layers(rope=replace(rope, stretch=stretch))
    tensors = match_tensors(spec, found, _WEIGHT_NAMES)
    # Meta's download keeps one tokenizer above the folders of all the sizes.
    file = next((each for each in (folder / FILES[2], folder.resolve().parent / FILES[2]) if each.exists()), None)
    is_llama3 = spec.vocab_size == 128256  # Its tokenizer.model is in tiktoken's format.
    return Checkpoint(name, spec, tensors, read_sentencepiece(file) if file and not is_llama3 else Tokenizer())


def _joined_shards(folder: Path, hidden: int) -> dict[str, StoredTensor]:
    """The whole tensors. Each shard has a slice of every matrix, along the axis that is not the model's width."""
    shards = [torch_zip.list_tensors(file) for file in sorted(folder.glob(FILES[1]))]
    if not shards:
        raise InputError(f"{folder} has params.json, but no consolidated.00.pth")

    def joined(name: str) -> StoredTensor:
        parts = [shard[name] for shard in shards if name in shard]
        first = parts[0]
        if len(parts) != len(shards) or len({(part.shape, part.format) for part in parts}) > 1:
            raise InputError(f"the shards in {folder} disagree about the tensor {name}")
        if len(parts) == 1 or len(first.shape) != 2:
            return first
        axis = int(name.endswith(("wo.weight", "w2.weight")) or first.shape[1] != hidden)
        shape = tuple(size * len(parts) if index == axis else size for index, size in enumerate(first.shape))
        return replace(
            first,
            shape=shape,
            read=lambda: Tensor(first.format, np.concatenate([part.read().data for part in parts], axis)),
        )

    return {name: joined(name) for name in {name: None for shard in shards for name in shard}}
