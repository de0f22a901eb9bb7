"""StableHLO modules: read, inspect, compare, verify, run and export. `load` and `save` are the way in from Python."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from hlo.api import Module, PathLike, Source
    from hlo.export.checked import Check
    from hlo.export.traced import OpenAxes

__all__ = ["load", "save"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # Quiets XLA, as `import jax` does only if it comes before jaxlib.


def load(
    path: "Source",
    *,
    function: str | None = None,
    device: Literal["cpu", "cuda", "tpu"] | None = None,
    tune: bool = True,
) -> "Module":
    """Opens a module to call, inspect, diff or verify. Raises ValueError for one that cannot be read.

    It may be a path, a module's text, a `jax.export.Exported` or a `jax.stages.Lowered`.
    """
    from hlo.api import Module  # It imports JAX, which the commands do without for --help.

    return Module(path, function=function, device=device, tune=tune)


def save(
    model: Any,
    inputs: Any,
    path: "PathLike",
    *,
    dynamic_axes: "OpenAxes | None" = None,
    tokenizer: "PathLike | None" = None,
) -> "list[Check]":
    """Exports a `torch.nn.Module`, an `ExportedProgram` or a JAX function as a bundle, and checks it against that.

    `inputs` are examples: a tuple of arguments, a dictionary of named ones, or the only one. `dynamic_axes` names the
    sizes that stay open, as in `{"tokens": {0: "batch", 1: "length"}}`. Returns the error of each check. Raises
    ValueError, and writes nothing, if the model cannot be exported or a check fails.
    """
    from hlo.export.in_memory import export_object

    return export_object(model, inputs, Path(path), dynamic_axes or {}, os.fspath(tokenizer) if tokenizer else None)
