"""Writes a checkpoint as a bundle of two portable functions over shared weights."""

import json
from pathlib import Path

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from checkpoints.checkpoint import Checkpoint, StoredTensor
from checkpoints.progress import with_progress
from checkpoints.tokenizers.huggingface import store_tokenizer
from checkpoints.writing import new_folder
from hlo.export.presets import cache_ports
from hlo.formats import bundle
from hlo.formats.checksums import write_checksums
from hlo.formats.read import parse_module
from hlo.verify import flax_model
from hlo.verify.signature import Port, Signature
from model import rope
from model.errors import InputError
from model.spec import ModelSpec, WeightSpec
from model.weights.formats import FORMATS, Format

_STABLEHLO_VERSION = "1.1.0"  # The oldest whose scatter can write each row of a batch at its own position.
_LENGTH, _SLOTS = 128, 1024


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
        for part in ("functions", "data"):
            (folder / part).mkdir()
        for name, tokens in (("prefill", length), ("decode", 1)):
            inputs = [Port.named("tokens", (batch, tokens), np.int32), Port.named("start", (batch,), np.int32), *caches]
            results = (Port.named("logits", (batch, tokens, config.vocab_size)), *caches)
            signature = Signature(
                config=config, batch=batch, length=tokens, slots=slots, arguments=(*inputs, *weights), results=results
            )
            _write_function(folder / "functions", name, signature, len(inputs))
        for port in with_progress(weights, "Writing weights"):
            stored = checkpoint.tensors.get(port.name)
            value = stored.floats() if stored else rope.frequencies(config.ropes[0], slots)
            with (folder / "data" / port.name).open("wb") as file:
                np.save(file, value.astype(port.type.dtype))
        manifest = bundle.Manifest(max_positions=_positions(config, slots), **store_tokenizer(folder, tokenizer))
        (folder / bundle.MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        write_checksums(folder)


def _positions(spec: ModelSpec, slots: int) -> int:
    """The context that the bundle may be served at. It ends before a window or a change of RoPE that it cannot show."""
    unseen = [each for each in (spec.long_after, *(layer.window for layer in spec.layers)) if each and each >= slots]
    return min([spec.max_positions, *unseen])


def _dtype(stored: StoredTensor, weight: WeightSpec, asked: Format | None) -> np.dtype:
    """The type to store a weight in. A quantised one is expanded, since no other runtime knows GGML's blocks."""
    if weight.is_exact:
        return np.dtype(np.float32)
    return (asked or (FORMATS["float16"] if stored.format.is_quantised else stored.format)).dtype


def _write_function(folder: Path, name: str, signature: Signature, inputs: int) -> None:
    """Writes a function and its .meta file. The first `inputs` of its arguments are the caller's."""
    module = parse_module(flax_model.lower(signature))
    with module.parsed.context:
        names = [ir.DictAttr.get({"jax.result_info": ir.StringAttr.get(port.name)}) for port in signature.results]
        module.entry().attributes["res_attrs"] = ir.ArrayAttr.get(names)
    (folder / f"{name}.bytecode").write_bytes(stablehlo.serialize_portable_artifact(module.parsed, _STABLEHLO_VERSION))

    def described(ports: tuple[Port, ...]) -> list[dict[str, object]]:
        return [{"shape": port.type.shape, "dtype": port.type.dtype.name, "dynamic_dims": []} for port in ports]

    locations = [
        {
            "type_": "input_arg" if index < inputs else "parameter",
            "position": index if index < inputs else -1,
            "name": port.name,
        }
        for index, port in enumerate(signature.arguments)
    ]
    meta = {
        "name": name,
        "stablehlo_version": _STABLEHLO_VERSION,
        "input_signature": described(signature.arguments),
        "output_signature": described(signature.results),
        "input_locations": locations,
        "unused_inputs": [],
    }
    (folder / f"{name}.meta").write_text(json.dumps(meta), encoding="utf-8")
