"""The files with which sentence-transformers describes a model's pooling, further layers, prompts and length."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, RootModel
from safetensors.numpy import load_file

from hloserve.checkpoints.checkpoint import Pipeline
from hloserve.checkpoints.files import read_json, read_json_if_there, reading
from hloserve.model.errors import InputError
from hloserve.model.pooling import DENSE_ACTIVATIONS, POOLING_MODES, Dense, normalise

MODULES = "modules.json"
_MODEL_SETTINGS, _CONFIG, _WEIGHTS = "config_sentence_transformers.json", "config.json", "model.safetensors"
_TRANSFORMER_SETTINGS = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
SETTINGS_FILES = [MODULES, _MODEL_SETTINGS, *_TRANSFORMER_SETTINGS]

# Older versions have a flag for each mode, and join the results in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The name of its class. Classes have moved between versions, and one from another package is custom code."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class TransformerSettings(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    # Other values of these would change the result.
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    processing_kwargs: dict[str, Any] | None = Field(default=None, max_length=0)
    query_length: None = None
    document_length: None = None
    query_expansion: None = None


class _Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    def modes(self) -> tuple[str, ...]:
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if (self.model_extra or {}).get(flag)]
        modes = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode or flagged or ["mean"]
        if unknown := set(modes) - POOLING_MODES.keys():
            raise InputError(f"pooling_mode is {min(unknown)!r:.80}; the modes are {', '.join(POOLING_MODES)}")
        return tuple(modes)


class _Stage(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_Stage):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


def module_files(folder: Path, available: Collection[str]) -> list[str]:
    """The `available` files that the modules after the transformer read."""
    names = (f"{module.path}/{file}" for module in _read_modules(folder) for file in (_CONFIG, _WEIGHTS))
    return [name for name in names if name in available]


def read_transformer_settings(folder: Path) -> TransformerSettings:
    file = next((folder / name for name in _TRANSFORMER_SETTINGS if (folder / name).exists()), None)
    return read_json(file, TransformerSettings) if file else TransformerSettings()


def read_pipeline(folder: Path, hidden_size: int, *, is_classifier: bool) -> Pipeline:
    """A folder with no modules gets mean pooling, or if it is a classifier is left to its own head."""
    settings = read_json_if_there(folder / _MODEL_SETTINGS, _ModelSettings)
    # sentence-transformers knows these two names for every model.
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in settings.prompts.items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise InputError(f"{folder / _MODEL_SETTINGS}: default_prompt_name names none of its prompts")
    modules, pooling = _read_modules(folder), _Pooling()
    if modules:
        file = folder / modules[0].path / _CONFIG
        pooling = read_json(file, _Pooling)
        with reading(file):
            pooling.modes()
    width = hidden_size * len(pooling.modes())
    stages: list[Callable[[np.ndarray], np.ndarray]] = []
    for module in modules[1:]:
        if module.kind == "Dense":
            stages.append(dense := _read_dense(folder / module.path, width))
            width = len(dense.bias)
        else:
            read_json_if_there(folder / module.path / _CONFIG, _Stage)
            stages.append(normalise)
    if settings.model_type == "CrossEncoder" and not is_classifier:
        raise InputError(f"{folder} is a CrossEncoder, and its config.json names no model for sequence classification")
    normalises = stages[-1:] == [normalise]
    return Pipeline(
        task="rerank" if is_classifier and not modules else "embed",
        modes=pooling.modes(),
        pools_prompt=pooling.include_prompt,
        stages=tuple(stages[:-1] if normalises else stages),
        normalises=normalises,
        dimensions=min(width, settings.truncate_dim or width),
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
    )


def _read_modules(folder: Path) -> list[_Module]:
    """The modules that follow the transformer."""
    if not (file := folder / MODULES).exists():
        return []
    modules = read_json(file, RootModel[list[_Module]]).root
    kinds = [module.kind for module in modules]
    if kinds[:2] not in (["Transformer"], ["Transformer", "Pooling"]) or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise InputError(
            f"{file} has the modules {', '.join(kinds):.200}; "
            "a Transformer, then Pooling, then any of Dense and Normalize are implemented"
        )
    if outside := [each.path for each in modules if PurePosixPath(each.path).name != each.path or each.path == ".."]:
        raise InputError(f"{file} names a folder that is not directly inside its own: {outside[0]:.80}")
    if modules[0].path:
        raise InputError(f"{file} keeps the transformer in {modules[0].path:.80}; save the model again to move it up")
    return modules[1:]


def _read_dense(folder: Path, inputs: int) -> Dense:
    config = read_json(folder / _CONFIG, _Dense)
    package, _, activation = config.activation_function.rpartition(".")
    if not package.startswith("torch.") or activation not in DENSE_ACTIVATIONS:
        raise InputError(
            f"{folder / _CONFIG}: activation_function is {config.activation_function:.80}; "
            f"{', '.join(DENSE_ACTIVATIONS)} are implemented"
        )
    if not (folder / _WEIGHTS).exists():
        raise InputError(f"{folder} has no {_WEIGHTS}; pickled .bin weights are not read")
    with reading(folder / _WEIGHTS):
        tensors = load_file(folder / _WEIGHTS)
        weight = tensors["linear.weight"]
        bias = tensors["linear.bias"] if config.bias else np.zeros(config.out_features)
        if (weight.shape, bias.shape) != ((config.out_features, inputs), (config.out_features,)):
            raise InputError(f"its weight has shape {list(weight.shape)}, not {[config.out_features, inputs]}")
    return Dense(weight.astype(np.float32), bias.astype(np.float32), activation)
