"""A caller's example inputs: their names, their open sizes, and the checks that are made from them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from hlo.export.traced import OpenAxes, Traced
from hloserve.model.errors import InputError


def inputs_to_check(traced: Traced, examples: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
    """The examples, and the same cut or repeated: to the least sizes, to larger ones, and to each doubtful one."""
    pairs = list(zip(traced.inputs.items(), examples, strict=True))
    axes = (axis for (_, each), array in pairs for axis in zip(each.shape, array.shape, strict=True))
    given = {name: size for name, size in axes if isinstance(name, str)}
    choices: list[dict[str, int]] = [
        given,
        {name: limits.least for name, limits in traced.limits.items()},
        {name: limits.nearest(2 * given[name] + 1) for name, limits in traced.limits.items()},
        *(given | {name: size} for name, limits in traced.limits.items() for size in limits.doubtful),
    ]

    def resized(array: np.ndarray, shape: Sequence[int | str], sizes: Mapping[str, int]) -> np.ndarray:
        for axis, size in enumerate(shape):
            array = array.take(range(sizes[size]), axis, mode="wrap") if isinstance(size, str) else array
        return array

    return [
        {name: resized(array, each.shape, sizes) for (name, each), array in pairs}
        for index, sizes in enumerate(choices)
        if sizes not in choices[:index]
    ]


def coarsest_float(arrays: Iterable[np.ndarray]) -> np.dtype:
    floats = [each.dtype for each in arrays if jnp.issubdtype(each.dtype, jnp.floating)]
    return min([np.dtype(np.float32), *floats], key=lambda dtype: jnp.finfo(dtype).nmant)


def check_axes(axes: OpenAxes, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raises InputError unless `axes` fits the examples' shapes."""
    sizes: dict[str, int] = {}
    for name, own in axes.items():
        if name not in shapes:
            raise InputError(f"dynamic_axes names {name!r}, but the inputs are {', '.join(shapes)}")
        if not isinstance(own, Mapping):
            raise InputError(f"dynamic_axes needs a name for each axis of {name}, as in {{0: 'batch'}}, not {own!r}")
        for axis, size in own.items():
            if axis not in range(len(shapes[name])):
                raise InputError(f"dynamic_axes names axis {axis!r} of {name}, which has {len(shapes[name])} axes")
            if not (isinstance(size, str) and size.isidentifier()):
                raise InputError(f"dynamic_axes needs a name for each size, such as 'batch', and not {size!r}")
            if sizes.setdefault(size, shapes[name][axis]) != shapes[name][axis]:
                raise InputError(f"{size} is both {sizes[size]} and {shapes[name][axis]} in the example inputs")


def name_arguments(function: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """The name of the parameter that each positional argument goes to, or else its place."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(len(args))]
