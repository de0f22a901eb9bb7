"""What every format is read into. Opening one reads only headers; tensors are read one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from checkpoints.progress import with_progress
from checkpoints.tokenizer import Tokenizer
from model.config import LlamaConfig, Shape, split_name
from model.errors import InputError
from model.formats import FORMATS, Format, Tensor
from model.rope import halves_to_pairs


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
    config: LlamaConfig
    tensors: Mapping[str, StoredTensor]  # Under the names of `LlamaConfig.weight_shapes`.
    tokenizer: Tokenizer

    def read_tensors(self, action: str = "Loading weights") -> Iterator[tuple[str, Tensor]]:
        for name, stored in with_progress(self.tensors.items(), action):
            yield name, stored.read()


def name_in_file(name: str, stored_names: Mapping[str, str]) -> str:
    """`stored_names` has a format's name for each role, in which {} stands for the layer."""
    role, layer = split_name(name)
    return stored_names[role].format(layer)


def match_tensors(
    config: LlamaConfig, found: Mapping[str, StoredTensor], stored_names: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Picks exactly the model's weights out of `found`."""
    if config.layers > len(found):
        raise InputError(f"the configuration has {config.layers} layers, but there are only {len(found)} tensors")
    tensors, left = {}, dict(found)
    for name, shape in config.weight_shapes().items():
        stored_name = name_in_file(name, stored_names)
        if stored_name not in left:
            raise InputError(f"the tensor {stored_name} is missing")
        tensors[name] = left.pop(stored_name)
        if tensors[name].shape != shape:
            raise InputError(
                f"the tensor {stored_name} has shape {list(tensors[name].shape)}, "
                f"but the configuration needs {list(shape)}"
            )
    if left:
        raise InputError(f"{len(left)} tensor(s) have no place in this model, such as {next(iter(left))}")
    return tensors


def rotate_pairs(config: LlamaConfig, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """For formats whose RoPE turns the halves of a head: reorders the rows of q and k as they are read."""

    def reordered(stored: StoredTensor) -> StoredTensor:
        return replace(stored, read=lambda: Tensor(stored.format, halves_to_pairs(stored.read().data, config.head_dim)))

    rotated = (".wq", ".wk", ".bq", ".bk")
    return {name: reordered(stored) if name.endswith(rotated) else stored for name, stored in tensors.items()}
