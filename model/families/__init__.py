"""The model families, one to a file. Nothing outside this package asks for one by name."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from hloserve.model.errors import InputError
from hloserve.model.families.bert import ENCODER_TYPES
from hloserve.model.families.family import Family


@cache
def families() -> dict[str, type[Family]]:
    """Every family, by transformers' `model_type`. A file in this package is found without being listed."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    found = {name: each for each in _descendants(Family) for name in (each.model_type, *each.wrapper_types)}
    return dict(sorted(found.items()))


def read_config(config: Mapping[str, Any]) -> Family:
    """The family and settings in a config.json. One that names no `model_type` is taken for a Llama's."""
    name = config.get("model_type", "llama")
    if not isinstance(name, str) or name not in families():
        raise InputError(
            f"model_type is {name!r:.80}; the families that hloserve runs are {', '.join(families())}, "
            f"and for embeddings and reranking {', '.join(ENCODER_TYPES)}"
        )
    return families()[name].model_validate(config)


def _descendants(family: type[Family]) -> Iterator[type[Family]]:
    for child in family.__subclasses__():
        yield child
        yield from _descendants(child)
