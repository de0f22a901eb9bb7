"""The file that `jax.export.export(...).serialize()` writes: a FlatBuffer around a portable artifact."""

from typing import NamedTuple

# `jax.export.deserialize` fails unless the exporter's own container classes are registered here too.
from jax._src.export.serialization_generated import Exported as Record

from hloserve.model.errors import InputError

_MAX_LIST = 100_000


class Exported(NamedTuple):
    bytecode: bytes
    platforms: tuple[str, ...]  # With several, the module's first argument chooses among them.
    inputs: int
    kept: tuple[int, ...]  # The inputs that the module takes; JAX drops unused ones.


def read_exported(data: bytes) -> Exported:
    try:
        record = Record.GetRootAs(data)
        inputs = record.InAvalsLength() or record.InAvalsIdxsLength()
        if max(inputs, record.PlatformsLength(), record.ModuleKeptVarIdxLength()) > _MAX_LIST:
            raise ValueError("a list is too long")
        return Exported(
            record.MlirModuleSerializedAsNumpy().tobytes(),
            tuple(record.Platforms(index).decode() for index in range(record.PlatformsLength())),
            inputs,
            tuple(map(record.ModuleKeptVarIdx, range(record.ModuleKeptVarIdxLength()))),
        )
    except Exception as error:  # FlatBuffers checks nothing, so a bad offset fails in many ways.
        raise InputError("it is neither StableHLO nor a whole jax.export file") from error
