"""Made-up inputs that suit most modules."""

from collections.abc import Mapping

import numpy as np

from hlo.compare.probes import uniform
from hlo.ir.tensors import TensorType


def random_inputs(types: Mapping[str, TensorType], seed: int = 0) -> dict[str, np.ndarray]:
    """Made-up inputs. Integers are 0 or 1, which suits indices and masks. Floats lie between, which suits roots."""
    random, arrays = np.random.default_rng(seed), {}
    for name, type in types.items():
        if type.is_integer or type.dtype == bool:
            flags = random.integers(0, 2, type.size, np.uint8)
            # Each row starts with 1. Under a mask that hid a text's first token, that would attend to nothing.
            flags[:: next((size for size in reversed(type.shape) if size > 1), 1)] = 1
            arrays[name] = flags.reshape(type.shape).astype(type.dtype)
        else:
            arrays[name] = uniform((seed, name), type, deviation=12**-0.5, mean=0.5)
    return arrays
