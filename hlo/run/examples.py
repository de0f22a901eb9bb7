"""Made-up inputs that suit most modules."""

from collections.abc import Mapping

import numpy as np

from hlo.ir.tensors import TensorType


def random_inputs(types: Mapping[str, TensorType], seed: int = 0) -> dict[str, np.ndarray]:
    """Made-up inputs. Integers are 0 or 1, which suits indices and masks. Floats lie between, which suits roots."""
    random, arrays = np.random.default_rng(seed), {}
    for name, type in types.items():
        if type.is_integer or type.dtype == bool:
            values = random.integers(0, 2, type.shape, np.uint8)
        else:
            values = random.random(type.shape, np.float32)
        arrays[name] = np.asarray(values).astype(type.dtype, copy=False)
    return arrays
