"""The settings that a model's makers recommend for generating: generation_config.json, or GGUF's general.sampling.*."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from hloserve.checkpoints.files import read_json_if_there
from hloserve.model.sampling import GenerationDefaults

logger = logging.getLogger("hloserve")

GENERATION_CONFIG = "generation_config.json"
_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")  # Those that vLLM reads.
_GGUF_PREFIX = "general.sampling."
_GGUF_DECIMALS = 6  # What llama.cpp reads of a float32, so that 0.6 is not 0.6000000238.
_GGUF_PENALTY_WINDOW = 64  # llama.cpp's penalty_last_n, where the file has none.
_GGUF_UNIMPLEMENTED = ("mirostat", "xtc_probability")  # Each is off at 0.


class GenerationConfig(BaseModel):
    """generation_config.json: a model's end tokens, and its defaults."""

    model_config = ConfigDict(extra="allow")

    eos_token_id: int | list[int] | None = None

    def defaults(self) -> GenerationDefaults:
        """As in vLLM, do_sample has no effect on them."""
        return _usable(GENERATION_CONFIG, **{key: getattr(self, key, None) for key in _KEYS})


def read_generation_config(folder: Path) -> GenerationConfig:
    return read_json_if_there(folder / GENERATION_CONFIG, GenerationConfig)


def gguf_defaults(metadata: Mapping[str, Any]) -> GenerationDefaults:
    """The defaults in a GGUF file's metadata, with the meaning that llama.cpp gives to values out of range."""
    keys: dict[str, Any] = {
        key.removeprefix(_GGUF_PREFIX): round(value, _GGUF_DECIMALS) if isinstance(value, float) else value
        for key, value in metadata.items()
        if key.startswith(_GGUF_PREFIX)
    }
    for key in filter(keys.get, _GGUF_UNIMPLEMENTED):
        logger.warning("The model recommends %s%s, which is not implemented and is left out.", _GGUF_PREFIX, key)

    def at_least_0(key: str) -> Any:
        return max(value, 0) if isinstance(value := keys.get(key), int | float) else value

    top_p = at_least_0("top_p")
    # The penalty looks at this many of the last tokens: none at 0, and all at -1.
    window = keys.get("penalty_last_n", _GGUF_PENALTY_WINDOW if keys.get("penalty_repeat", 1) != 1 else -1)
    return _usable(
        "the GGUF file",
        temperature=at_least_0("temp"),
        top_k=at_least_0("top_k"),
        top_p=min(top_p, 1) if isinstance(top_p, int | float) else top_p,
        min_p=at_least_0("min_p"),
        repetition_penalty=keys.get("penalty_repeat") if window else None,
        repetition_window=None if window in (0, -1) else window,
    )


def _usable(source: str, **values: Any) -> GenerationDefaults:
    """The defaults among these values that make sense. They are only advice, so a bad one does not refuse the model."""
    try:
        return GenerationDefaults(**values)
    except ValidationError as error:
        reasons = {str(each["loc"][0]): each["msg"] for each in error.errors()}
    for key, reason in reasons.items():
        logger.warning("The %s of %.60r in %s is left out. %s.", key, values.pop(key), source, reason)
    return GenerationDefaults(**values)
