"""Compares two copies of a weight, allowing for the types that they are stored in."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlo.formats.program import Weight
from hlo.ir.error import relative_error
from hlo.verify.layouts import in_model_rows, is_quantised_type, model_weights
from hlo.verify.recognise.bind import Binding
from hlo.verify.signature import Port, Signature

WeightParts = Mapping[Port, Weight]  # The arguments that make one weight: itself, its experts, or its codes and scales.


def own_weights(binding: Binding) -> dict[str, WeightParts]:
    """The weights that came with the module, by their names in the model."""
    found: dict[str, dict] = defaultdict(dict)
    for index, port in enumerate(binding.signature.arguments):
        if port.is_weight:
            found[port.weight_name][port] = binding.weights.get(index)
    return {name: parts for name, parts in found.items() if all(parts.values())}


class StoredWeight(NamedTuple):
    """A weight's values, with the precision that they were stored in."""

    values: np.ndarray  # In float32, and in the model's order.
    dtype: np.dtype  # What they were rounded to,
    bits: int  # or quantised to, if this is 8 or less.

    @classmethod
    def of(cls, signature: Signature, parts: WeightParts) -> "StoredWeight":
        ((name, values),) = model_weights(signature, {port: each.read() for port, each in parts.items()}).items()
        port, weight = next((port, each) for port, each in parts.items() if not port.part)
        bits = (4 if "4" in port.type.dtype.name else 8) if is_quantised_type(port.type) else weight.bits
        return cls(in_model_rows(signature, name, values), port.type.dtype, bits)


def is_same_weight(first: StoredWeight, second: StoredWeight) -> bool:
    """Whether two weights differ by no more than their rounding or quantisation explains."""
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
    rounding = sum(float(each.eps) for each in types)
    smallest = sum(float(each.smallest_subnormal) for each in types)
    return bool(np.allclose(ours, theirs, rtol=0.51 * rounding + 2.0**-23, atol=smallest))
