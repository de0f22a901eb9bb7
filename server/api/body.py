"""The base of every request body: fields that we do not know are ignored, and those that we cannot honour refused."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from hloserve.model.sampling import LEAST_PENALTY, MOST_PENALTY

logger = logging.getLogger("hloserve")

MAX_CHOICES = 32
MAX_LOGPROBS = 20
MAX_TOOLS = 128
_MAX_LOGGED_FIELDS = 256

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or a long list of wrong items would get as many errors.
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=LEAST_PENALTY, le=MOST_PENALTY)]
Probability = Annotated[float, Field(ge=0, le=1)]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")]

_logged_fields: set[str] = set()


class Body(BaseModel):
    """A JSON object in a request. Types are strict, so "5" is not 5, and a null is the same as no field."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields of the protocol that would change the output, each with the values at which it changes nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_out_other_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        known = _field_names(cls)
        for name in (name for name, value in body.items() if name not in known and value is not None):
            if name not in cls.unsupported:
                _log_once(name)
            elif body[name] not in cls.unsupported[name]:
                raise PydanticCustomError("unsupported", "is not supported", {"field": name})
        return {name: value for name, value in body.items() if name in known}


@cache
def _field_names(kind: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _log_once(name: str) -> None:
    if len(_logged_fields) < _MAX_LOGGED_FIELDS and (name := name[:80]) not in _logged_fields:
        _logged_fields.add(name)
        logger.info("Ignoring the field %a in this and later requests.", name)
