"""A module with symbolic sizes at other lengths than the short one that its stages were compared at."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hlo.formats.program import Dump, Function, Slot
from hlo.ir.builder import Builder
from hlo.ir.graph import LAYOUT, PRODUCTS, Node, Value
from hlo.ir.passes.pipeline import flatten, straighten
from hlo.ir.slice import constant_array, evaluate
from hlo.ir.tensors import ANY, TensorType
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding, bind_module
from hlo.verify.recognise.plain import symbol_arguments
from hloserve.model.errors import InputError

_HORIZON = 1 << 20  # A bound on the length is looked for up to here.


class OpenLength:
    """The axes of a function's inputs that grow with the text: those of a symbolic cache, or else the tokens'."""

    def __init__(self, function: Function, types: Mapping[str, TensorType], binding: Binding) -> None:
        self._function, self._types, self._binding, signature = function, types, binding, binding.signature
        caches = {signature.cache_shape(port)[1] for port in signature.find("keys")}
        symbolic = [(slot, axis) for slot in function.inputs for axis, x in enumerate(slot.type.shape) if x == ANY]
        sizes = {each: types[each[0].name].shape[each[1]] for each in symbolic if not self._is_batch(*each)}
        self._axes = [each for each, size in sizes.items() if size in caches and each[0].type.is_float]
        self.longest, self._own = _HORIZON, signature.reach  # `_own` is the text's length at the sizes in `types`.
        if not self._axes:
            self._axes = [each for each, size in sizes.items() if size == signature.length]
            if signature.slots not in (signature.length + past for past in caches or [0]):  # The cache does not grow.
                self.longest, self._own = signature.slots, signature.length
        if not self._axes:
            self.longest = signature.reach
        self._lengths, self._guards = np.arange(0), dict[Node, np.ndarray]()
        if self._axes:
            self._trace_sizes()

    @property
    def exists(self) -> bool:
        return bool(self._axes)

    @property
    def is_bounded(self) -> bool:
        return self.longest < _HORIZON // 2

    def check_sizes(self, context: int) -> None:
        """Raises MismatchError if a guard on the sizes themselves acts at some length up to `context`.

        Fixing the sizes folds such a guard away, so no other check could see it.
        """
        count = np.count_nonzero(self._lengths <= context)
        for node, values in self._guards.items():
            slopes = np.diff(values[:count].astype(float)) / np.diff(self._lengths[:count])
            if (bends := np.flatnonzero(slopes != (0 if values.dtype == bool else slopes[:1]))).size:
                message = f"this {node.name} makes the module another one from {self._lengths[bends[0] + 1]} tokens on"
                raise MismatchError(Finding(message=message, part="wiring", line=node.line))

    def bind(self, context: int) -> Binding:
        """The module at the longest text up to `context` that it takes, with the model and conventions found before."""
        while (longer := self._lengths[(self._own < self._lengths) & (self._lengths <= context)]).size:
            with suppress(InputError):  # An exporter need not declare a bound, such as the rows of a table.
                return bind_longer(self._function.dump(self._types_at(int(longer[-1]))), self._binding)
            context = 1 << (int(longer[-1]) - 1).bit_length() - 1
        return self._binding

    def _is_batch(self, slot: Slot, axis: int) -> bool:
        signature, shape = self._binding.signature, self._types[slot.name].shape
        may_be_table = slot.type.is_inexact and len(shape) == 2 and shape[0] == signature.length
        return axis == 0 and len(shape) > 1 and shape[0] == signature.batch and not may_be_table

    def _types_at(self, length: int) -> dict[str, TensorType]:
        types = dict(self._types)
        for slot, axis in self._axes:
            types[slot.name] = types[slot.name].with_size(axis, types[slot.name].shape[axis] + length - self._own)
        return types

    def _trace_sizes(self) -> None:
        """Computes the module's scalars that depend only on sizes, for all lengths at once."""
        module, arguments = self._function.lower(self._types)
        graph, lengths = straighten(flatten(module)), np.arange(2, self.longest + 1)
        builder, vectors = Builder(module), dict[Value, Value]()
        every_length = builder.op("iota", [], TensorType(lengths.shape, lengths.dtype), iota_dimension=0)

        def size(value: Value, first: int, *, grows: bool) -> Value:
            vector = builder.constant(np.array(first), lengths.shape)
            return builder.convert(
                builder.op("add", [vector, every_length], vector) if grows else vector, value.type.dtype
            )

        growing, symbols = {(slot.name, axis) for slot, axis in self._axes}, symbol_arguments(graph)
        vectors |= {graph.arguments[index]: size(graph.arguments[index], 2, grows=True) for index in symbols}
        for node in graph.nodes:
            if len(node.results) != 1 or node.result.shape or node.result.type.dtype == object:
                continue
            if node.name == "constant" and not node.is_elided and node.result.type.dtype.kind != "c":
                vectors[node.result] = builder.constant(np.array(constant_array(node)), lengths.shape)
            elif node.name == "get_dimension_size" and not (source := node.operands[0]).node:
                name, axis = arguments[source.index], node.number("dimension")
                own, grows = (
                    (self._types[name] if isinstance(name, str) else source).shape[axis],
                    (name, axis) in growing,
                )
                vectors[node.result] = size(node.result, own + (2 - self._own) * grows, grows=grows)
            elif _is_elementwise(node) and all(each in vectors for each in node.operands):
                type = node.result.type._replace(shape=lengths.shape)
                (vectors[node.result],) = builder.copy(node, [vectors[each] for each in node.operands], [type])

        asserted = [node.operands[0] for node in graph.nodes if node.target == "shape_assertion"]
        is_taken = np.all([lengths > 0, *evaluate([vectors[each] for each in asserted if each in vectors])], axis=0)
        guards = [node for node in graph.nodes if _may_bend(node) and node.result in vectors]
        self._lengths = lengths[is_taken]
        self.longest = int(self._lengths.max(initial=self._own))
        for node, values in zip(guards, evaluate([vectors[each.result] for each in guards]), strict=True):
            self._guards[node] = values[is_taken]


class FlexibleLength:
    """The same for a Core ML program without a state, which declares its range and is lowered for each length anew."""

    def __init__(self, function: Function, binding: Binding) -> None:
        self._function, self._binding = function, binding
        flexible = [slot.name for slot in function.inputs if slot.type.shape[-1:] == (ANY,)]
        bounds = [ranges[-1][1] for name in flexible if (ranges := function.ranges.get(name))]
        self.longest = min((each for each in bounds if each != ANY), default=_HORIZON)
        self.is_bounded = self.longest < _HORIZON
        self.exists = bool(flexible) and not any(slot.is_state for slot in function.inputs)

    def check_sizes(self, context: int) -> None:
        """There is nothing to check: none of the operations that are read compares or clamps a size."""

    def bind(self, context: int) -> Binding:
        """The program at the longest text up to `context` that it takes."""
        assert self._function.own_dump
        length = min(context, self.longest)
        while length > self._binding.signature.length:
            with suppress(InputError):  # Its tables may end before its range does.
                return bind_longer(self._function.own_dump(length), self._binding)
            length = 1 << (length - 1).bit_length() - 1
        return self._binding


def _is_elementwise(node: Node) -> bool:
    """Whether a node from scalars to a scalar would do the same to each element of vectors."""
    is_plain = node.kind.startswith("stablehlo.") and not node.regions and node.target is None
    return is_plain and bool(node.operands) and node.name not in LAYOUT | PRODUCTS | {"rng"}


def _may_bend(node: Node) -> bool:
    """Whether the node may give whole numbers or booleans that are no linear function of its operands."""
    is_linear = node.name in ("constant", "get_dimension_size", "add", "subtract", "multiply", "negate")
    return len(node.results) == 1 and not is_linear and not node.result.type.is_inexact


def bind_longer(dump: Dump, short: Binding) -> Binding:
    """Binds a module again at greater sizes, and gives it the model and the conventions of its short binding."""
    long = bind_module(dump)
    signature, length = short.signature, long.sizes.length
    if len(signature.arguments) != len(long.signature.arguments):
        raise InputError("it takes other weights at another length")
    slots = signature.slots + long.sizes.slots - short.sizes.slots
    starts = range(slots - length + 1) if signature.find("keys") and signature.find("positions", "start") else range(1)
    if signature.starts[0]:  # The tokens follow the whole cache.
        starts = range(slots - length, slots - length + 1)
    ports = zip(signature.arguments, long.signature.arguments, strict=True)
    arguments = tuple(replace(port, type=other.type) for port, other in ports)
    return replace(long, signature=replace(signature, length=length, slots=slots, starts=starts, arguments=arguments))
