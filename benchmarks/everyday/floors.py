"""The least that a command's job takes with the libraries alone, as a program: floors.py JOB ARGUMENT...

Each job imports only what it needs, since that is part of its time.
"""

import sys
from typing import Any


def devices() -> None:
    import jax

    jax.devices()


def parse(*files: str) -> list[Any]:
    from pathlib import Path

    from jax.interpreters import mlir

    with mlir.make_ir_context():
        return [mlir.ir.Module.parse(Path(file).read_text()) for file in files]


def build(file: str) -> tuple[Any, Any]:
    """The module, and XLA's program for it."""
    import jax

    (module,), (device, *_) = parse(file), jax.devices()
    return module, device.client.compile_and_load(str(module), [device])


def run(file: str) -> None:
    import jax
    import numpy as np
    from jax.interpreters import mlir

    module, program = build(file)
    types = {"f32": np.float32, "i32": np.int32, "i64": np.int64, "i1": np.bool_}
    jax.config.update("jax_enable_x64", True)
    inputs = mlir.ir.SymbolTable(module.operation)["main"].type.inputs
    arrays = [jax.device_put(np.full(each.shape, 0.01).astype(types[str(each.element_type)])) for each in inputs]
    jax.block_until_ready(program.execute(arrays))


def convert(source: str, out: str) -> None:
    from pathlib import Path

    import orbax.checkpoint as orbax
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(out), load_file(hf_hub_download(source, "model.safetensors")))


def export(source: str, out: str) -> None:
    """Traces at a symbolic length, saves the program, and runs it once beside the model."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, use_cache=False, attn_implementation="eager")
    tokens, lengths = torch.ones(2, 64, dtype=torch.long), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    with torch.no_grad():
        program = torch.export.export(model, (tokens,), dynamic_shapes=(lengths,)).run_decompositions()
        torch.export.save(program, f"{out}.pt2")
        program.module()(tokens)
        model(tokens)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
