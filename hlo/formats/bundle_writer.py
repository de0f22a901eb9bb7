"""Writes the files of a bundle, which `bundle` reads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlo.formats.bundle import MANIFEST, Manifest
from hlo.formats.checksums import write_checksums
from hlo.formats.names import Side, tensor_types
from hlo.ir.module import Module
from hlo.ir.tensors import ANY
from hloserve.checkpoints.tokenizer import Tokenizer
from hloserve.checkpoints.tokenizers.huggingface import store_tokenizer

_STABLEHLO_VERSION = "1.1.0"  # The oldest whose scatter can write each row of a batch at its own position.


def write_function(
    folder: Path, name: str, module: Module, inputs: Sequence[str], weights: Sequence[str], outputs: Sequence[str]
) -> None:
    """Writes a module and its .meta file. It takes the `inputs` and then the `weights`."""
    with module.parsed.context:
        names = [ir.DictAttr.get({"jax.result_info": ir.StringAttr.get(each)}) for each in outputs]
        module.entry().attributes["res_attrs"] = ir.ArrayAttr.get(names)

    def signature(side: Side) -> list[dict[str, object]]:
        return [
            {
                "shape": shape,
                "dtype": dtype.name,
                "dynamic_dims": [axis for axis, size in enumerate(shape) if size == ANY],
            }
            for shape, dtype in tensor_types(module.entry(), side)
        ]

    meta = {
        "name": name,
        "stablehlo_version": _STABLEHLO_VERSION,
        "input_signature": signature("input"),
        "output_signature": signature("output"),
        "input_locations": [
            *({"type_": "input_arg", "position": index, "name": each} for index, each in enumerate(inputs)),
            *({"type_": "parameter", "position": -1, "name": each} for each in weights),
        ],
        "unused_inputs": [],
    }
    (functions := folder / "functions").mkdir(exist_ok=True)
    code = stablehlo.serialize_portable_artifact(module.parsed, _STABLEHLO_VERSION)
    (functions / f"{name}.bytecode").write_bytes(code)
    (functions / f"{name}.meta").write_text(json.dumps(meta), encoding="utf-8")


def write_weight(folder: Path, name: str, array: np.ndarray) -> None:
    (folder / "data").mkdir(exist_ok=True)
    with (folder / "data" / name).open("xb") as file:
        np.save(file, np.asarray(array, order="C"))


def write_manifest(folder: Path, tokenizer: Tokenizer, **fields: Any) -> None:
    """Completes a bundle with its tokenizer, a `Manifest` of these fields, and the checksums of all its files."""
    fields |= store_tokenizer(folder, tokenizer)
    text = Manifest(**fields).model_dump_json(indent=1, include=set(fields))
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    write_checksums(folder)
