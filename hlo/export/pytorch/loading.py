"""Loads a model with transformers' own code, and never with a repository's code or pickles."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from hlo.export.traced import refusal
from hloserve.checkpoints.formats.huggingface import CONFIG, SINGLE_FILE, read_settings, shards_in_use
from hloserve.checkpoints.formats.huggingface_encoder import is_encoder
from hloserve.checkpoints.formats.sentence_transformers import is_text_encoder
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.huggingface import BYTE_PAIR_FILES, VOCABULARY, read_tokenizer
from hloserve.model.errors import InputError

_EXPANDED = ("fp8", "mxfp4")  # The quantisations that transformers can expand to floats by itself.


def check_config(folder: Path) -> None:
    """Refuses a model that cannot be loaded, by its config.json alone."""
    settings = read_settings(folder / CONFIG)
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not isinstance(kind := settings.get("model_type"), str) or kind not in (
        MODEL_MAPPING_NAMES if is_text_encoder(folder) else known
    ):
        raise InputError(
            f"model_type is {kind!r:.80}, which is no causal language model or text encoder in transformers "
            f"{transformers.__version__}; code from a model's repository is never run"
        )
    if "transformers_weights" in settings:
        raise InputError(f"its {CONFIG} names a file of weights, and only {SINGLE_FILE} or its shards are read")


def is_causal(folder: Path) -> bool:
    """Whether a model that `check_config` accepts is one that generates."""
    settings = read_settings(folder / CONFIG)
    is_bare_encoder = is_encoder(folder) and not settings.get("is_decoder")
    return settings["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (
        is_text_encoder(folder) or is_bare_encoder
    )


def load_model(
    folder: Path, dtype: str | None, kind: Any = transformers.AutoModelForCausalLM
) -> transformers.PreTrainedModel:
    """The model with its weights in `dtype`, or else in their own type. `kind` is one of transformers' Auto classes."""
    check_config(folder)
    shards = [] if (folder / SINGLE_FILE).exists() else shards_in_use(folder, lambda name: name)
    if others := [name for name in shards if not name.endswith(".safetensors")]:
        raise InputError(f"{others[0]} is no safetensors file; pickled weights are not read")
    if (folder / "adapter_config.json").exists():  # transformers would fetch and load whatever that names.
        raise InputError("it holds an adapter; merge that into its model first")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # It would list the weights of unused heads, and kernels that it lacks.
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _ask_for_floats(config)
        loaded: Any = kind.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, dtype) if dtype else "auto",
            # Both are named, since config.json could otherwise ask for a kernel from the hub.
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise refusal("transformers cannot load it", error) from error
    model, report = loaded
    unused = ("pooler.",) if kind is transformers.AutoModel else ()  # The hidden states come before it.
    # They would be random, and the check could not tell.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise InputError(f"it lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}")
    return model


def _ask_for_floats(config: transformers.PreTrainedConfig) -> None:
    for each in (config, config.get_text_config()):
        if quantisation := getattr(each, "quantization_config", None):
            if (method := quantisation.get("quant_method")) not in _EXPANDED:
                raise InputError(f"it is quantised with {method}; export the model that it was made from")
            quantisation["dequantize"] = True


def load_auto_tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise refusal("transformers cannot load its tokenizer", error) from error


def load_tokenizer(folder: Path, config: transformers.PreTrainedConfig) -> Tokenizer:
    bare = None
    if not (folder / VOCABULARY).exists() and all((folder / name).exists() for name in BYTE_PAIR_FILES):
        bare = Tokenizer(load_auto_tokenizer(folder).backend_tokenizer)
    return read_tokenizer(folder, getattr(config.get_text_config(), "eos_token_id", None), bare)
