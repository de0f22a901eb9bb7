"""A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt
from safetensors import safe_open

from checkpoints.files import read_json, reading
from checkpoints.matching import names_in_file, pair_order
from model.errors import InputError, about
from model.families import families
from model.spec import ModelSpec, split_name
from model.weights.adapters import Adapter, Factors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+)\.(?:lora_(?:embedding_)?(?P<factor>[AB])|base_layer)(?:\.weight)?"
)
# Each of these makes an adapter more than a product of two matrices. So does any other key that names a variant.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trained token rows",
    "target_parameters": "LoRA on parameters, such as experts",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias of its own",
    "alora_invocation_tokens": "activated LoRA",
}
_VARIANT = re.compile(r"use_\w+|\w+_config")
_ONLY_FOR_TRAINING = frozenset({"eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config"})
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.


class _Config(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False


def read_config(folder: Path) -> _Config:
    """Refuses what cannot be applied."""
    config = read_json(folder / CONFIG, _Config)
    with about(folder / CONFIG):
        if config.peft_type.upper() != "LORA":
            raise InputError(f"peft_type is {config.peft_type!r:.60}, and only LORA is implemented")
        for key, value in (config.model_extra or {}).items():
            if value and (key in _REFUSED or (_VARIANT.fullmatch(key) and key not in _ONLY_FOR_TRAINING)):
                raise InputError(f"{key} is {value!r:.80}: {_REFUSED.get(key, 'this variant')} cannot be applied")
        if config.init_lora_weights not in _KEEPS_THE_BASE:
            raise InputError(
                f"init_lora_weights is {config.init_lora_weights!r:.60}, which changes the base model; "
                "save the adapter with path_initial_model_for_weight_conversion"
            )
    return config


def open_peft(folder: Path, name: str, spec: ModelSpec) -> Adapter:
    config, file = read_config(folder), folder / WEIGHTS
    if not file.exists():
        raise InputError(f"{folder} has no {WEIGHTS}; pickled .bin weights are not read")
    modules: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    factors: dict[str, Factors] = {}
    with reading(file), safe_open(file, "numpy") as contents:
        for key in contents.keys():  # noqa: SIM118 (not a mapping)
            if not (found := _TENSOR.fullmatch(key)):
                raise InputError(f"the tensor {key} is no LoRA factor; saved modules and biases cannot be applied")
            if found["factor"]:  # The other kind is PEFT's copy of a frozen table.
                modules[found["module"]][found["factor"]] = contents.get_tensor(key).astype(np.float32)
        matrices = _matrices_by_module(spec)
        for module, tensors in modules.items():
            with about(module):
                factors |= _split(_factors(config, module, tensors), _members(module, matrices), spec)
        if not factors:
            raise InputError("it holds no LoRA factors")
        if config.ensure_weight_tying and spec.tied_embeddings and {"embedding", "head"} & factors.keys():
            raise InputError("ensure_weight_tying cannot be applied")
    return Adapter(name, factors)


def _factors(config: _Config, module: str, tensors: dict[str, np.ndarray]) -> Factors:
    rank, alpha = (
        _for_module(config.rank_pattern, module, config.r),
        _for_module(config.alpha_pattern, module, config.lora_alpha),
    )
    down, up = tensors.get("A"), tensors.get("B")
    if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or {len(down), up.shape[1]} != {rank}:
        raise InputError(f"it needs lora_A and lora_B of rank {rank}, as {CONFIG} says")
    if not (np.isfinite(down).all() and np.isfinite(up).all() and np.isfinite(alpha)):
        raise InputError("its factors are not finite")
    return Factors(down * np.float32(alpha / (rank**0.5 if config.use_rslora else rank)), up)


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """A pattern matches the end of a module's name, from after a dot."""
    try:
        return next(
            (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default
        )
    except re.error as error:
        raise InputError(f"a pattern of {CONFIG} is not valid: {error}") from error


def _matrices_by_module(spec: ModelSpec) -> dict[str, list[str]]:
    """The matrices that each PyTorch module's name stands for. A fused module has several.

    Every family's names are included, since a GGUF file or a dump has none.
    """
    names = [name for name, weight in spec.weights.items() if len(weight.shape) == 2]
    found: dict[str, list[str]] = defaultdict(list)
    for family in set(families().values()):
        for name in dict.fromkeys([*names, "head"]):
            for stored in (
                names_in_file(name, family.weight_names) if split_name(name)[0] in family.weight_names else ()
            ):
                found[stored] += [name] if name not in found[stored] else []
    return found


def _members(module: str, matrices: dict[str, list[str]]) -> list[str]:
    spellings = (family.weight_name(f"{module}.weight") for family in families().values())
    if not (members := next((matrices[each] for each in spellings if each in matrices), None)):
        hint = "; LoRA on experts is not implemented" if "expert" in module else ""
        raise InputError(f"the model has no such matrix to adapt{hint}")
    return members


def _split(whole: Factors, members: list[str], spec: ModelSpec) -> dict[str, Factors]:
    weights = [spec.weights["embedding" if name == "head" else name] for name in members]
    needed = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    needed = needed[::-1] if members == ["embedding"] else needed
    if (shape := (len(whole.up), whole.down.shape[1])) != needed:
        raise InputError(f"it adapts a matrix of {list(shape)}, but this model's is {list(needed)}")
    parts = np.split(whole.up, np.cumsum([weight.shape[0] for weight in weights[:-1]], dtype=int))
    factors = {}
    for name, weight, up in zip(members, weights, parts, strict=True):
        if weight.rotated_dims:
            up = up.reshape(-1, spec.head_dim, up.shape[1])[:, pair_order(spec, weight.rotated_dims)].reshape(up.shape)
        factors[name] = Factors(whole.down, up)
    return factors
