"""What every format is read into. Opening one reads only headers; tensors are read one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hloserve.checkpoints.progress import with_progress
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.model.decoder_step import DecoderStep
from hloserve.model.encoder_step import EncoderStep
from hloserve.model.spec import ModelSpec, Shape
from hloserve.model.step import StepModel
from hloserve.model.weights.formats import FORMATS, Format, Tensor


@dataclass(frozen=True)
class StoredTensor:
    stored_name: str  # What the file calls it.
    format: Format
    shape: Shape
    read: Callable[[], Tensor]

    def floats(self) -> np.ndarray:
        return self.read().convert(FORMATS["float32"]).trimmed(self.shape[-1]).data


@dataclass(frozen=True)
class Checkpoint:
    name: str
    spec: ModelSpec
    tensors: Mapping[str, StoredTensor]  # Under the names of `ModelSpec.weights`.
    tokenizer: Tokenizer
    fingerprint: str | None = None  # Changes whenever one of its files does. None if that cannot be told.

    @cached_property
    def step(self) -> StepModel:
        return DecoderStep(self.spec)

    def read_tensors(self, action: str = "Loading weights") -> Iterator[tuple[str, Tensor]]:
        return read_tensors(self.tensors, action)


@dataclass(frozen=True)
class DerivedModel:
    """A language model whose step was derived from its graph. The fields are those of a `Checkpoint`."""

    name: str
    step: StepModel
    tensors: Mapping[str, StoredTensor]
    tokenizer: Tokenizer
    fingerprint: str | None = None


LanguageModel = Checkpoint | DerivedModel  # What the engine serves.


def read_tensors(tensors: Mapping[str, StoredTensor], action: str = "Loading weights") -> Iterator[tuple[str, Tensor]]:
    for name, stored in with_progress(tensors.items(), action):
        yield name, stored.read()


class Messages(NamedTuple):
    """How an encoder's strings go through its chat template."""

    has_parts: bool  # Whether a message's content is a list of typed parts, and not a string.
    add_generation_prompt: bool


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What surrounds an encoder: the prompts before it, and the pooling and further layers after it."""

    labels: tuple[str, ...]  # Of a classifier's scores. A reranker has one, and an embedder none.
    modes: tuple[str, ...]  # Of pooling.
    pools_prompt: bool
    stages: tuple[Callable[[np.ndarray], np.ndarray], ...]  # Applied in turn to the pooled vector.
    normalises: bool  # After those.
    dimensions: int  # How many of the result's numbers are kept.
    prompts: Mapping[str, str]  # By name.
    default_prompt: str
    messages: Messages | None = None
    gives_probabilities: bool = False  # Whether its scores have been through a softmax or a sigmoid already.

    @property
    def task(self) -> Literal["embed", "rerank", "classify"]:
        return "classify" if len(self.labels) > 1 else "rerank" if self.labels else "embed"


@dataclass(frozen=True, kw_only=True)
class TextEncoder:
    """A model that gives a vector or scores for a text, apart from how it is computed."""

    name: str
    tokenizer: Tokenizer
    pipeline: Pipeline
    vocabulary: int
    max_length: int  # In tokens, with the special ones.
    has_token_types: bool = False  # If not, both strings of a pair have the type 0.
    padding_id: int | None = None  # If set, the model takes this token for padding, so no text may have it.


@dataclass(frozen=True, kw_only=True)
class EncoderCheckpoint(TextEncoder):
    """One that has a step over packed texts."""

    step: EncoderStep
    tensors: Mapping[str, StoredTensor]  # Under the names of the step's weights.
