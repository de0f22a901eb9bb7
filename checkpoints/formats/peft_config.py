"""A LoRA adapter's adapter_config.json: which modules it adapts, with what rank and scale, and what is refused."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from hloserve.checkpoints.files import read_json
from hloserve.model.errors import InputError, about

CONFIG = "adapter_config.json"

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
_WITHOUT_EFFECT = ("eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config", "runtime_config")
_TABLES = ["embed_tokens", "lm_head"]  # What PEFT's "all-linear" leaves out.
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT wraps this module. It passes over the factors of any other."""
        targets, layers = self.target_modules, _as_list(self.layers_to_transform)
        if _is_among(self.exclude_modules or [], module):
            return False
        if targets is None:  # PEFT fills in the model's usual ones before it saves.
            return True
        if isinstance(targets, str):
            return not _is_among(_TABLES, module) if targets.lower() == "all-linear" else _is_among(targets, module)
        return module in targets or (_is_among(targets, module) and (not layers or self._layer_of(module) in layers))

    def _layer_of(self, module: str) -> int | None:
        lists = _as_list(self.layers_pattern) or ["[^.]*"]  # The names that a layer's number may follow.
        matches = (_match(rf"(.*?\.)?{name}\.(?P<layer>\d+)\..*", module) for name in lists)
        return next((int(found["layer"]) for found in matches if found), None)


def read_config(folder: Path) -> LoraConfig:
    """Refuses what cannot be applied."""
    config = read_json(folder / CONFIG, LoraConfig)
    with about(folder / CONFIG):
        if config.peft_type.upper() != "LORA":
            raise InputError(f"peft_type is {config.peft_type!r:.60}, and only LORA is implemented")
        for key, value in (config.model_extra or {}).items():
            is_on = value or value == {}  # Empty settings turn a variant on with its defaults.
            if (value and key in _REFUSED) or (is_on and _VARIANT.fullmatch(key) and key not in _WITHOUT_EFFECT):
                raise InputError(f"{key} is {value!r:.80}: {_REFUSED.get(key, 'this variant')} cannot be applied")
        if config.init_lora_weights not in _KEEPS_THE_BASE:
            raise InputError(
                f"init_lora_weights is {config.init_lora_weights!r:.60}, which changes the base model; "
                "save the adapter with path_initial_model_for_weight_conversion"
            )
    return config


def _for_module(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    """A pattern matches the end of a module's name, from after a dot."""
    return next((value for key, value in (patterns or {}).items() if _match(rf"(.*\.)?({key})", module)), default)


def _is_among(names: str | list[str], module: str) -> bool:
    """One string is a pattern for the whole name. A list has ends of names."""
    if isinstance(names, str):
        return bool(_match(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _match(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise InputError(f"a pattern of {CONFIG} is not valid: {error}") from error


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]
