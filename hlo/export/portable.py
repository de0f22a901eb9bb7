"""Writes a checkpoint as a bundle of two portable functions over shared weights."""

from pathlib import Path

import numpy as np

from hlo.export.presets import cache_ports
from hlo.formats.bundle_writer import write_function, write_manifest, write_weight
from hlo.formats.read import parse_module
from hlo.verify import flax_model
from hlo.verify.signature import Port, Signature
from hloserve.checkpoints.checkpoint import Checkpoint, StoredTensor
from hloserve.checkpoints.progress import with_progress
from hloserve.checkpoints.writing import new_folder
from hloserve.model import rope
from hloserve.model.errors import InputError
from hloserve.model.spec import ModelSpec, WeightSpec
from hloserve.model.weights.formats import FORMATS, Format

_FORMAT_VERSION = 1  # These bundles need nothing of a later version, so older releases open them too.
_LENGTH, _SLOTS = 128, 1024  # The defaults for the tokens of a prefill, and for the context.


def write_bundle(
    checkpoint: Checkpoint, out: Path, *, format: Format | None, batch: int, length: int | None, slots: int | None
) -> None:
    config, tokenizer = checkpoint.spec, checkpoint.tokenizer
    slots = slots or min(_SLOTS, config.max_positions)
    length = length or min(_LENGTH, slots // 2)
    if not length <= slots <= config.max_positions:
        raise InputError(
            f"the context ({slots}) must be between the length ({length}) and the model's ({config.max_positions})"
        )
    weights = [
        Port.named(name, each.shape, _dtype(each, config.weights[name], format))
        for name, each in checkpoint.tensors.items()
    ]
    if len(config.ropes) == 1:  # Otherwise each layer has its own as a constant.
        weights.append(Port.named("rope_frequencies", (config.ropes[0].dims // 2,)))
    caches = cache_ports(config, batch, slots)
    with new_folder(out) as folder:
        for name, tokens in (("prefill", length), ("decode", 1)):
            inputs = [Port.named("tokens", (batch, tokens), np.int32), Port.named("start", (batch,), np.int32), *caches]
            results = (Port.named("logits", (batch, tokens, config.vocab_size)), *caches)
            signature = Signature(
                config=config, batch=batch, length=tokens, slots=slots, arguments=(*inputs, *weights), results=results
            )
            module = parse_module(flax_model.lower(signature))
            write_function(folder, name, module, *([port.name for port in each] for each in (inputs, weights, results)))
        for port in with_progress(weights, "Writing weights"):
            stored = checkpoint.tensors.get(port.name)
            value = stored.floats() if stored else rope.frequencies(config.ropes[0], slots)
            write_weight(folder, port.name, value.astype(port.type.dtype))
        write_manifest(folder, tokenizer, format_version=_FORMAT_VERSION, max_positions=_positions(config, slots))


def _positions(spec: ModelSpec, slots: int) -> int:
    """The context that the bundle may be served at. It ends before a window or a change of RoPE that it cannot show."""
    unseen = [each for each in (spec.long_after, *(layer.window for layer in spec.layers)) if each and each >= slots]
    return min([spec.max_positions, *unseen])


def _dtype(stored: StoredTensor, weight: WeightSpec, asked: Format | None) -> np.dtype:
    """The type to store a weight in. A quantised one is expanded, since no other runtime knows GGML's blocks."""
    if weight.is_exact:
        return np.dtype(np.float32)
    return (asked or (FORMATS["float16"] if stored.format.is_quantised else stored.format)).dtype
