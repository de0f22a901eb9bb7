"""A Core ML language model in the form that the verifier reads."""

import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hlo.formats.coreml.convert import Constant, Converter
from hlo.formats.coreml.mil import MilFunction
from hlo.formats.coreml.operations import Layers, Value
from hlo.formats.coreml.values import tensor_type
from hlo.formats.program import Carried, Dump, Weight, ZeroWeight
from hlo.ir.tensors import ANY, TensorType
from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import BLOCK, FORMATS, Tensor

# Odd sizes, which no constant in a program is likely to equal.
_TOKENS, _SPARE_SLOTS, _MOST_SLOTS = 7, 5, 4091
_MAX_LAYERS = 1024
_FLOAT32 = np.dtype(np.float32)


def make_dump(converter: Converter, length: int = _TOKENS) -> Dump:
    """The function at one size, with each weight expanded into one argument, and each state into one for each layer."""
    function = converter.function
    zeros = _unwritten_biases(converter)
    inner = {name for each in function.statements if each.operation.startswith("constexpr_") for _, name in each.uses()}
    used = {name for each in converter.body for _, name in each.uses()} | set(function.outputs)
    whole = [each for name, each in converter.constants.items() if name in used or name not in inner]
    weights = {each.key: _dense(converter, each) for each in whole if each.key not in zeros}

    def arguments(sizes: _Sizes) -> list[TensorType]:
        parts = [cache.part for cache in sizes.caches.values() for _ in range(cache.count)]
        return [*sizes.inputs.values(), *parts, *(weight.type for weight in weights.values())]

    def call(sizes: _Sizes, *arrays: jax.Array) -> list[jax.Array]:
        rest = iter(arrays)
        given: dict[str, Value] = {name: next(rest) for name in sizes.inputs}
        given |= {name: cache.whole([next(rest) for _ in range(cache.count)]) for name, cache in sizes.caches.items()}
        dense: dict[object, Value] = dict(zip(weights, rest, strict=True))
        dense |= dict.fromkeys(zeros, np.zeros((), _FLOAT32))
        results = converter.evaluate(given, lambda constant: dense[constant.key])
        written = zip(*(cache.used_parts(results[name]) for name, cache in sizes.caches.items()), strict=False)
        return [*(results[name] for name in function.outputs), *(part for layer in written for part in layer)]

    sizes, short = _choose_sizes(function, length, _MOST_SLOTS), _choose_sizes(function, 2, 5)
    module = converter.lower(partial(call, sizes), types := arguments(sizes))
    remarks = ["float16 values are computed in float32, as Core ML allows"]
    if short.inputs != sizes.inputs:
        # A number that is written where a size belongs then no longer fits.
        jax.eval_shape(partial(call, short), *(jax.ShapeDtypeStruct(*type) for type in arguments(short)))
        remarks.append(f"other flexible sizes behave as those that were run: {sizes.length} tokens after {sizes.start}")
    by_argument = dict(enumerate(weights.values(), len(types) - len(weights)))
    return Dump(module, by_argument, sizes.start, list(zeros.values()), remarks, _carried(function, sizes))


def _carried(function: MilFunction, sizes: "_Sizes") -> list[Carried]:
    """Which result each cache argument is read back from. Arguments go state by state, and results layer by layer."""
    lines = {each.arguments.get("input"): each.line for each in function.statements if each.operation == "write_state"}
    layers = min((cache.count for cache in sizes.caches.values()), default=0)
    carried, first = [], len(sizes.inputs)
    for result, (name, cache) in enumerate(sizes.caches.items(), len(function.outputs)):
        line = lines.get(name, function.line)
        carried += [Carried(result + layer * len(sizes.caches), first + layer, line) for layer in range(layers)]
        first += cache.count
    return carried


class _Sizes(NamedTuple):
    inputs: dict[str, TensorType]
    caches: dict[str, "_Cache"]
    length: int
    start: int


def _choose_sizes(function: MilFunction, length: int, slots: int) -> _Sizes:
    """The sizes to verify at, as near to `length` and `slots` as the program allows."""
    states = {name: tensor_type(type) for name, type in function.inputs.items() if type.is_state}
    types = {name: tensor_type(type) for name, type in function.inputs.items() if not type.is_state}
    tokens = next((name for name, type in types.items() if type.is_integer and type.shape), None)
    mask = next((name for name, type in types.items() if not type.is_integer and len(type.shape) > 1), None)
    if not tokens:
        raise InputError("it takes no token ids, so this is not a language model")

    def last_size(name: str, preferred: int) -> int:
        least, most = function.ranges.get(name, [(1, ANY)])[-1]
        size = types[name].shape[-1]
        return max(least, preferred if most == ANY else min(preferred, most)) if size == ANY else size

    length = last_size(tokens, length)
    if mask and states:
        capacity = last_size(mask, min(max(type.shape[-3:-1], default=1) for type in states.values()))
        slots = last_size(mask, max(length, min(capacity - _SPARE_SLOTS, slots)))
    else:
        capacity = slots = length
    for name, type in types.items():
        sizes = [1] * len(type.shape) + ([length, slots] if name == mask else [length])
        pairs = zip(type.shape, sizes[len(sizes) - len(type.shape) :], strict=True)
        types[name] = type._replace(shape=tuple(size if own == ANY else own for own, size in pairs))
    return _Sizes(types, {name: _Cache(type, slots, capacity) for name, type in states.items()}, length, slots - length)


class _Cache:
    """A state as one argument for each layer, cut to the slots that are attended to."""

    def __init__(self, state: TensorType, slots: int, capacity: int) -> None:
        self._is_stacked = len(state.shape) == 5 or (len(state.shape) == 4 and state.shape[0] > 1)
        self.count = state.shape[0] if self._is_stacked else 1
        self._shape = shape = state.shape[1:] if self._is_stacked else state.shape
        if len(shape) < 3 or not state.is_float or not 0 < self.count <= _MAX_LAYERS:
            raise InputError(f"a state of {state} is not a cache of keys or values")
        self._axis = max(range(len(shape) - 1), key=lambda axis: (shape[axis] == capacity, shape[axis], axis))
        self._slots = min(slots, shape[self._axis]) if capacity > slots else shape[self._axis]
        self.part = TensorType(shape, _FLOAT32).with_size(self._axis, self._slots)

    def whole(self, parts: list[jax.Array]) -> Layers | jax.Array:
        """The state from its parts. The slots that must not be read hold NaN."""
        padding = [(0, size - used, 0) for size, used in zip(self._shape, self.part.shape, strict=True)]
        padded = tuple(jax.lax.pad(part, np.float32("nan"), padding) for part in parts)
        return Layers(padded) if self._is_stacked else padded[0]

    def used_parts(self, state: Layers | jax.Array) -> list[jax.Array]:
        parts = state.parts if isinstance(state, Layers) else jnp.unstack(state) if self._is_stacked else [state]
        return [jax.lax.slice_in_dim(part, 0, self._slots, axis=self._axis) for part in parts]


def _unwritten_biases(converter: Converter) -> dict[object, ZeroWeight]:
    """The biases that the model's author never wrote.

    coremltools gives a linear without a bias one of zeros, named for its argument, and merges equal ones.
    """
    uses = defaultdict(list)
    for statement in converter.body:
        for parameter, name in statement.uses():
            if constant := converter.constants.get(name):
                uses[constant.key].append(
                    ((statement.operation, parameter) == ("linear", "bias"), name, statement.line)
                )
    zeros = {}
    for key, ((is_bias, name, line), *others) in uses.items():
        if is_bias and all(each[0] for each in others):
            weight = _dense(converter, converter.constants[name])
            if others or (re.search(r"_bias_\d", name) if weight.missing else not weight.read().any()):
                zeros[key] = ZeroWeight(name, line, weight)
    return zeros


def _dense(converter: Converter, constant: Constant) -> Weight:
    """A constant as one weight, expanded if it is stored compressed."""
    assert constant.statement.type
    type = tensor_type(constant.statement.type)
    if not type.is_static:
        raise InputError(f"line {constant.statement.line}: a weight must have a fixed size")
    missing = next((each.missing for each in constant.stored if each.missing), None)
    # Tables, offsets and single scales may well be shared.
    own = (converter.constants.get(str(constant.statement.arguments.get(key))) for key in ("data", "scale", "indices"))
    blocks = _blocks(converter, constant, type)
    return Weight(
        constant.key,
        type,
        lambda: _value(constant).astype(type.dtype),
        missing,
        blocks,
        # Scales for more than a block, or a table, cost about a bit.
        bits=blocks.format.bits if blocks else _code_bits(converter, constant) - 1,
        label=str(constant.statement.name),
        parts=tuple(each for part in own if part for each in part.stored[:1]),
    )


def _code_bits(converter: Converter, constant: Constant) -> int:
    arguments = constant.statement.arguments
    codes = converter.constants.get(str(arguments.get("data") or arguments.get("indices")))
    found = codes and codes.statement.type and re.fullmatch(r"u?int(\d+)", codes.statement.type.element)
    return int(found[1]) if found else 32


def _value(constant: Constant) -> np.ndarray:
    return np.asarray(constant.build(lambda weight: weight.read()))


def _blocks(converter: Converter, constant: Constant, type: TensorType) -> StoredTensor | None:
    """The weight as GGML's q4_0 or q8_0, if it is integers with a float16 scale for each 32. Nothing is lost."""
    arguments = constant.statement.arguments
    if arguments.keys() != {"data", "scale"} or len(type.shape) != 2 or type.shape[1] % BLOCK:
        return None
    data, scale = (converter.constants.get(str(arguments[key])) for key in ("data", "scale"))
    if not (data and scale and data.statement.type and scale.statement.type):
        return None
    format = {"int4": "q4_0", "int8": "q8_0"}.get(data.statement.type.element)
    scales, (rows, columns) = scale.statement.type, type.shape
    has_block_scales = scales.element == "fp16" and scales.shape == (rows, columns // BLOCK)
    if not format or not has_block_scales or data.statement.type.shape != type.shape:
        return None
    return StoredTensor(
        str(constant.statement.name), FORMATS[format], type.shape, partial(_as_ggml, format, data, scale)
    )


def _as_ggml(format: str, data: Constant, scale: Constant) -> Tensor:
    scales = _value(scale).astype(np.float16)
    codes: np.ndarray = _value(data).astype(np.int8).view(np.uint8).reshape(*scales.shape, BLOCK)
    if format == "q4_0":
        codes = codes + 8
        codes = codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
    return Tensor(
        FORMATS[format], np.concatenate([scales[..., None].view(np.uint8), codes], -1).reshape(len(scales), -1)
    )
