"""A parsed MLIR module, with the text that the user knows it by."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from jax.interpreters import mlir
from jaxlib.mlir import ir

from hlo.ir.operations import symbol
from hloserve.model.errors import InputError

_CLUTTER = re.compile(r' \{result_layout = .*?xla_shape = ".*?"\}|, metadata=\{.*| loc\(#loc\d*\)')
_EXCERPT = 200  # Characters.


@dataclass(frozen=True)
class Module:
    parsed: ir.Module  # Each operation's location is its line in `lines`.
    lines: list[str]  # The user's own, or for a binary file those of its printed form.
    sha256: str
    form: str = "StableHLO text"
    is_dynamic: bool = False  # Whether any size, also of an inner value, is open.
    is_partitioned: bool = False  # Whether it is one device's part of a program, as XLA's partitioner leaves it.
    platforms: tuple[str, ...] = ()  # With several, the entry function's first argument chooses among them.
    chosen: str | None = None  # The entry function, where the module does not decide.
    source_location: Callable[[int], str | None] = lambda line: None  # In the program that exported that line.
    argument_names: Callable[[int], list[str]] = lambda line: []  # From the locations of the function at that line.

    def functions(self) -> dict[str, ir.Operation]:
        operations = (each.operation for each in self.parsed.body.operations)
        return {symbol(op): op for op in operations if op.name == "func.func"}

    def public(self) -> list[str]:
        return [name for name, op in self.functions().items() if _is_public(op) or name == "main"]

    def entry(self) -> ir.Operation:
        """The function to run: the chosen one, `main`, or else the only public function."""
        public = self.public()
        if not self.chosen and "main" not in public and len(public) != 1:
            raise InputError(f"the module has no function named main, and {len(public)} public functions")
        return self.functions()[self.chosen or ("main" if "main" in public else public[0])]

    def quote(self, line: int) -> str:
        return self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""

    def excerpt(self, line: int) -> str:
        """A line as a report shows it."""
        text = _CLUTTER.sub("", self.quote(line)[: 20 * _EXCERPT])
        shown = "".join(each if each.isprintable() else " " for each in text[:_EXCERPT])
        return f"{shown} ..." if len(text) > _EXCERPT else shown

    def in_context(self, context: ir.Context) -> "Module":
        """A copy in another MLIR context. Only modules in one context can have their operations compared."""
        if self.parsed.context is context:
            return self
        return replace(self, parsed=ir.Module.parse(bytecode(self.parsed), context))


def new_context() -> ir.Context:
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True  # Vendors add attributes of their own.
    return context


def bytecode(module: ir.Module) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def _is_public(function: ir.Operation) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or ir.StringAttr(attributes["sym_visibility"]).value == "public"
