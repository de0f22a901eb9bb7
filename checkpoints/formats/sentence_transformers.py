"""The files with which sentence-transformers describes a model's pooling, further layers, prompts and length."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, RootModel
from safetensors.numpy import load_file

from hloserve.checkpoints.checkpoint import Messages, Pipeline
from hloserve.checkpoints.files import read_json, read_json_if_there, reading
from hloserve.checkpoints.tokenizers.encoders import tokenizer_max_length
from hloserve.checkpoints.tokenizers.huggingface import SETTINGS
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


class _Modality(BaseModel):
    format: Literal["flat", "structured", "auto"] = "flat"


class _TemplateOptions(BaseModel, extra="forbid"):
    add_generation_prompt: bool = False


class _Processing(BaseModel, extra="forbid"):
    chat_template: _TemplateOptions = _TemplateOptions()


class TransformerSettings(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] | None = None
    # Other values of these would change the result.
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] | None = None
    processing_kwargs: _Processing | None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None

    def messages(self) -> Messages | None:
        if not (modality := (self.modality_config or {}).get("message")):
            return None
        options = (self.processing_kwargs or _Processing()).chat_template
        return Messages(modality.format == "structured", options.add_generation_prompt)


class LogitScore(BaseModel):
    """A language model as a reranker: the logit of one next token, less that of another."""

    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class _Config(BaseModel):
    """What transformers' config.json says of a model's head."""

    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    num_labels: PositiveInt = 2

    def is_for(self, task: str) -> bool:
        return any(name.endswith(task) for name in self.architectures or ())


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


def settings_files(folder: Path) -> list[Path]:
    """The files of a model that say how it is used on texts."""
    available = [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]
    files = (folder / name for name in (_CONFIG, SETTINGS, *SETTINGS_FILES, *module_files(folder, available)))
    return [file for file in files if file.is_file()]


def read_max_length(folder: Path) -> int | None:
    """The most tokens that a text is meant to have."""
    return read_transformer_settings(folder).max_seq_length or tokenizer_max_length(folder)


def read_transformer_settings(folder: Path) -> TransformerSettings:
    file = next((folder / name for name in _TRANSFORMER_SETTINGS if (folder / name).exists()), None)
    return read_json(file, TransformerSettings) if file else TransformerSettings()


def is_text_encoder(folder: Path) -> bool:
    """Whether a model in transformers' form is saved to embed or to score texts, and not to generate."""
    config = read_json_if_there(folder / _CONFIG, _Config)
    return (folder / MODULES).exists() or config.is_for("ForSequenceClassification") or config.is_for("ForMaskedLM")


def read_logit_score(folder: Path) -> LogitScore | None:
    modules = [each for each in _read_modules(folder) if each.kind == "LogitScore"]
    return read_json(folder / modules[0].path / _CONFIG, LogitScore) if modules else None


def read_labels(folder: Path) -> tuple[str, ...]:
    """The names of the scores that the model's own head gives. There are none if it is used without a head."""
    if read_logit_score(folder):
        return numbered_labels(1)
    config = read_json_if_there(folder / _CONFIG, _Config)
    if _read_modules(folder) or not config.is_for("ForSequenceClassification"):
        return ()
    return tuple(name for _, name in sorted((config.id2label or {}).items())) or numbered_labels(config.num_labels)


def numbered_labels(count: int) -> tuple[str, ...]:
    """As transformers names them."""
    return tuple(f"LABEL_{index}" for index in range(count))


def read_pipeline(folder: Path, width: int, labels: tuple[str, ...], *, is_pooled: bool) -> Pipeline:
    """For a model that gives `width` numbers: for each token, or if it `is_pooled` for each text.

    A folder with no modules gets mean pooling.
    """
    settings = read_json_if_there(folder / _MODEL_SETTINGS, _ModelSettings)
    # sentence-transformers knows these two names for every model.
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in settings.prompts.items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise InputError(f"{folder / _MODEL_SETTINGS}: default_prompt_name names none of its prompts")
    modules, pooling = [] if is_pooled else _read_modules(folder), _Pooling(pooling_mode="cls" if is_pooled else None)
    if modules:
        file = folder / modules[0].path / _CONFIG
        pooling = read_json(file, _Pooling)
        with reading(file):
            pooling.modes()
    width *= len(pooling.modes())
    stages: list[Callable[[np.ndarray], np.ndarray]] = []
    for module in modules[1:]:
        if module.kind == "Dense":
            stages.append(dense := _read_dense(folder / module.path, width))
            width = len(dense.bias)
        else:
            read_json_if_there(folder / module.path / _CONFIG, _Stage)
            stages.append(normalise)
    if settings.model_type == "CrossEncoder" and not labels:
        raise InputError(f"{folder} is a CrossEncoder, and its config.json names no model for sequence classification")
    normalises = stages[-1:] == [normalise]
    return Pipeline(
        labels=labels,
        modes=pooling.modes(),
        pools_prompt=pooling.include_prompt,
        stages=tuple(stages[:-1] if normalises else stages),
        normalises=normalises,
        dimensions=min(width, settings.truncate_dim or width),
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
        messages=read_transformer_settings(folder).messages(),
    )


def _read_modules(folder: Path) -> list[_Module]:
    """The modules that follow the transformer."""
    if not (file := folder / MODULES).exists():
        return []
    modules = read_json(file, RootModel[list[_Module]]).root
    kinds = [module.kind for module in modules]
    is_pooled = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_pooled and kinds not in (["Transformer"], ["Transformer", "LogitScore"]):
        raise InputError(
            f"{file} has the modules {', '.join(kinds):.200}; "
            "a Transformer, then LogitScore, or Pooling and any of Dense and Normalize, are implemented"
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
