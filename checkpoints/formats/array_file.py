"""A file that holds plain arrays at offsets which its header gives, as safetensors and GGUF files do."""

import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from hloserve.checkpoints.files import reading
from hloserve.model.errors import InputError
from hloserve.model.spec import Shape


class ArrayFile:
    """Make it before reading the header. If the file is saved again after that, the offsets no longer hold."""

    def __init__(self, path: Path) -> None:
        self.path, self._status = path, path.stat()

    @property
    def size(self) -> int:
        return self._status.st_size

    def read(self, dtype: DTypeLike, shape: Shape, offset: int) -> np.ndarray:
        with reading(self.path), self.path.open("rb") as file:
            array = np.fromfile(file, dtype, math.prod(shape), offset=offset)
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise InputError("it has changed since it was opened; start again")
        return array.reshape(shape)
