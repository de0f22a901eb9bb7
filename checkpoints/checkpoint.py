"""What every format is read into. Opening one reads only headers; tensors are read one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from checkpoints.progress import with_progress
from checkpoints.tokenizer import Tokenizer
from model.spec import ModelSpec, Shape
from model.weights.formats import FORMATS, Format, Tensor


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

    def read_tensors(self, action: str = "Loading weights") -> Iterator[tuple[str, Tensor]]:
        for name, stored in with_progress(self.tensors.items(), action):
            yield name, stored.read()
