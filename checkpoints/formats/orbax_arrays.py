"""Named arrays in Orbax. Importing it takes a second, so this module is imported on first use."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.type_handlers import NumpyHandler, ParamInfo, create_type_handler_registry


class _PatientHandler(NumpyHandler):
    """A handler that writes one array at a time: when one write of a batch fails, Orbax leaves the others running."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[ParamInfo], args: Sequence[ocp.SaveArgs] | None = None
    ) -> list[ocp.future.Future]:
        with ExitStack() as endings:
            for index, (value, info) in enumerate(zip(values, infos, strict=True)):
                for write in await super().serialize([value], [info], args and [args[index]]):
                    endings.callback(write.result)
        return []


def save_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    """Writes the arrays as an Orbax tree. Nothing is still being written when this returns or raises."""
    registry = create_type_handler_registry((np.ndarray, _PatientHandler(deepcopy_host_arrays=False)))
    try:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)).save(folder, arrays)
    except ValueError as error:  # How TensorStore reports a failed write.
        raise OSError(str(error).split(" [")[0].rpartition(": ")[2]) from error


def load_array(folder: Path, name: str) -> np.ndarray:
    request = ocp.args.PyTreeRestore({name: 0}, {name: ocp.RestoreArgs(np.ndarray)}, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(folder.resolve(), request)[name]
