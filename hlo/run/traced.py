"""Runs a function one operation at a time on the CPU, to see its intermediate values."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlo.compare.trace import Nonfinite, trace
from hlo.compile.prepare import prepare
from hlo.formats.inputs import Arrays
from hlo.formats.program import Weight
from hlo.ir.graph import Value
from hlo.ir.module import Module
from hlo.ir.slice import constant_array
from hlo.run.executable import Executable
from hloserve.model.errors import InputError


@dataclass(frozen=True)
class FirstNonfinite:
    line: int
    operation: str  # "argument" for an input or a weight that is NaN already.
    kind: str
    count: int  # Of elements.
    text: str  # The line itself, or the argument's name.
    source: str | None
    calls: tuple[int, ...]

    def __str__(self) -> str:
        if self.operation == "argument":
            return f"{self.text} holds {self.count:,} NaN before the module runs, and they reach an output"
        made = f"line {self.line}: this {self.operation} makes the first {self.kind} that reaches an output"
        details = [self.text, *(f"called on line {each}" for each in self.calls), self.source and f"from {self.source}"]
        return "\n    ".join([f"{made}, in {self.count:,} elements", *filter(None, details)])


@dataclass(frozen=True)
class Disagreement:
    """An output that is NaN or infinite in other places than when the module runs one operation at a time."""

    output: str
    made: int  # Elements that only the program made so,
    lost: int  # and that only the module did.


class Traced(NamedTuple):
    first_nonfinite: FirstNonfinite | None
    disagreements: list[Disagreement]
    values: dict[str, np.ndarray]  # As line_N, and line_N_1 and on if a line has several.


def run_traced(executable: Executable, arrays: Arrays, lines: Collection[int] = ()) -> Traced:
    """Follows the module as it is written, saves the values of `lines`, and compares the compiled program with it."""
    function = executable.function
    defaults = {slot.name: slot.default for slot in function.inputs if slot.default and slot.name not in arrays}
    types = {
        slot.name: slot.type._replace(shape=arrays[slot.name].shape) for slot in function.inputs if slot.name in arrays
    }
    types |= {name: weight.type for name, weight in defaults.items()}
    lowered = function.lower(types)
    prepared = prepare(lowered.module, lowered.sizes(types, "cpu"), checks=False)
    arguments = [defaults.get(each, each) if isinstance(each, str) else each for each in lowered.arguments if each]

    def load(argument: Value) -> np.ndarray:
        if argument.index >= len(arguments):
            return constant_array(prepared.constants[argument.index - len(arguments)])
        each = arguments[argument.index]
        return each.read() if isinstance(each, Weight) else np.asarray(arrays[each])

    if missing := set(lines) - {node.line for node in prepared.graph.walk()}:
        raise InputError(f"line {min(missing)} has no operation that computes a value for an output")
    found, saved, outputs = trace(prepared.graph, load, lines)
    names = [each if isinstance(each, str) else each.label or "a weight" for each in arguments]
    names += [f"the constant on line {node.line}" for node in prepared.constants]
    values = {
        f"line_{line}_{index}" if index else f"line_{line}": array
        for line, results in sorted(saved.items())
        for index, array in enumerate(results)
    }
    compiled = executable(arrays).outputs
    pairs = zip(function.outputs, outputs, strict=True)
    compared = (_compare(slot.name, np.asarray(compiled[slot.name]), written) for slot, written in pairs)
    first = found and _describe(found, lowered.module, prepared.graph.line, names)
    return Traced(first, [each for each in compared if each.made or each.lost], values)


def _compare(name: str, compiled: np.ndarray, written: np.ndarray) -> Disagreement:
    ours, theirs = (2 * np.isnan(each) + np.isinf(each) for each in (compiled, written))  # NaN is the worse.
    return Disagreement(name, int((ours > theirs).sum()), int((ours < theirs).sum()))


def _describe(found: Nonfinite, module: Module, entry: int, names: Sequence[str]) -> FirstNonfinite:
    if not (node := found.node):
        return FirstNonfinite(entry, "argument", found.kind, found.count, names[found.value.index], None, ())
    text, source = module.excerpt(node.line), module.source_location(node.line)
    return FirstNonfinite(node.line, node.name, found.kind, found.count, text, source, node.origin.calls)
