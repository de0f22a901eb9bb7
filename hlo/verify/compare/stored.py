"""Whether two copies of a weight are the same but for how they are stored."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.formats.program import Weight
from hlo.ir.error import relative_error
from hlo.verify.flax_model import to_model_order
from hlo.verify.signature import Port, Signature


class Stored(NamedTuple):
    values: np.ndarray  # In float32, and in the model's order.
    dtype: np.dtype  # What they were rounded to,
    bits: int  # or quantised to, if this is 8 or less.

    @classmethod
    def of(cls, signature: Signature, port: Port, weight: Weight) -> "Stored":
        return cls(to_model_order(signature, port, weight.read()).astype(np.float32), weight.type.dtype, weight.bits)


def is_same_weight(first: Stored, second: Stored) -> bool:
    ours, theirs = first.values, second.values
    if (bits := min(first.bits, second.bits)) <= 8:
        step = 2.0 ** min(0, 2 - bits)
        # Quantising adds noise, which hardly changes a weight's gain.
        gain = np.einsum("i,i", ours.ravel(), theirs.ravel(), dtype=float) / (np.square(theirs).sum(dtype=float) or 1)
        is_unbiased = abs(gain - 1) <= 2 * step**2 + 2 * step / ours.size**0.5 or not theirs.any()
        return bool(is_unbiased and relative_error(ours, theirs, average=True) <= step)
    types = [jnp.finfo(dtype) for dtype in {first.dtype, second.dtype}]
    # Two copies in one narrow type were rounded alike.
    types = types if len(types) > 1 else [jnp.finfo(np.float32)]
    rounding, smallest = (sum(float(getattr(each, key)) for each in types) for key in ("eps", "smallest_subnormal"))
    return bool(np.allclose(ours, theirs, rtol=0.51 * rounding + 2.0**-23, atol=smallest))
