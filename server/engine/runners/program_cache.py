"""Keeps a model's compiled programs on disk, so that a second start traces and compiles nothing."""

import logging
import pickle
from collections.abc import Sequence

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from hlo.compile.cache import Cache, as_array, describe_target
from hlo.compile.digest import digest
from hlo.ir.xla import first_line
from hloserve.model.kernels.interface import Kernels

logger = logging.getLogger("hloserve")


class ProgramCache:
    """The entry of some programs. `description` has all else that decides them, which the weights' values do not.

    JAX serialises a program by pickling. `Cache` reads only a folder that nobody but this user can write to.
    """

    def __init__(self, devices: Sequence[jax.Device], kernels: Kernels, *description: object) -> None:
        self._cache, self._devices = Cache(), devices
        self._key = digest(
            [describe_target(device) for device in devices],
            jax.config.jax_enable_x64,  # type: ignore[attr-defined]
            (type(kernels).__name__, kernels.name, kernels.is_accelerated),
            *description,
        )

    def read(self) -> list[Compiled] | None:
        if not (entry := self._cache.read(self._key)):
            return None
        client = self._devices[0].client
        try:
            return [
                serialize_executable.deserialize_and_load(program, inputs, outputs, client, self._devices)
                for program, inputs, outputs in pickle.loads(entry["programs"].tobytes())
            ]
        except Exception as error:  # A backend may refuse an old program in any way.
            logger.debug("The cached programs cannot be loaded: %s", first_line(error))
            return None

    def write(self, programs: Sequence[Compiled]) -> None:
        try:
            serialised = pickle.dumps([serialize_executable.serialize(each) for each in programs])
        except Exception as error:  # Not every backend can serialise every program.
            logger.warning("The compiled programs are not cached: %s", first_line(error))
            return
        self._cache.write(self._key, {"programs": as_array(serialised)})
        self._cache.trim()
