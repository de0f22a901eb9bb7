"""Reads a StableHLO module, in any of the forms that it is saved in, into MLIR's own representation."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from hlo.formats.jax_export import Exported, read_exported
from hlo.formats.respell import respell, without_pretty_locations
from hlo.formats.text import module_text
from hlo.ir.operations import line_of, symbol
from model.errors import InputError

MAX_BYTES = 1 << 30
_BYTECODE = b"ML\xefR"

stablehlo.register_stablehlo_passes()


@dataclass(frozen=True)
class Module:
    parsed: ir.Module
    lines: list[str]  # The user's own, or for bytecode those of its printed form.
    sha256: str
    form: str = "StableHLO text"
    is_dynamic: bool = False  # Whether any size, also of an inner value, is open.
    exported: Exported | None = None
    chosen: str | None = None  # The entry function, where the module does not decide.

    def functions(self) -> dict[str, ir.Operation]:
        operations = (each.operation for each in self.parsed.body.operations)
        return {symbol(op): op for op in operations if op.name == "func.func"}

    def public(self) -> list[str]:
        return [name for name, op in self.functions().items() if _is_public(op) or name == "main"]

    def entry(self) -> ir.Operation:
        """`main`, or else the only public function."""
        public = self.public()
        if not self.chosen and "main" not in public and len(public) != 1:
            raise InputError(f"the module has no function named main, and {len(public)} public functions")
        return self.functions()[self.chosen or ("main" if "main" in public else public[0])]

    def quote(self, line: int) -> str:
        return self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""


def _is_public(function: ir.Operation) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or ir.StringAttr(attributes["sym_visibility"]).value == "public"


def read_limited(file: Path, limit: int) -> bytes:
    try:
        if (size := file.stat().st_size) > limit:
            raise InputError(f"it is larger than the limit of {limit >> 20:,} MiB; keep its weights in other files")
        with file.open("rb") as stream:
            return stream.read(size or limit)  # A pipe has no size.
    except OSError as error:
        raise InputError(error.strerror) from error


def read_module(file: Path) -> Module:
    data = read_limited(file, MAX_BYTES)
    if data.startswith(_BYTECODE):
        module = replace(parse_module(_print_bytecode(data)), form="StableHLO bytecode")
    elif b"\0" in data[:4] and _BYTECODE in data:
        exported = read_exported(data)
        module = parse_module(_print_bytecode(exported.bytecode))
        module = replace(module, form="jax.export file", exported=exported._replace(bytecode=b""))
    else:
        module = parse_module(data.decode("utf-8-sig", "replace"))
    return replace(module, sha256=hashlib.sha256(data).hexdigest())


def parse_module(text: str, context: ir.Context | None = None) -> Module:
    """Only modules in one context can have their operations compared."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    code = respell(module_text(without_pretty_locations(text)))
    if not code.strip():
        hint = "; it is binary or UTF-16, and text must be UTF-8" if "\0" in text else ""
        hint = "; it is XLA's HLO text, which is another language" if "HloModule " in text else hint
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if text.startswith("version https://git") else hint
        raise InputError(f"no StableHLO module was found in it{hint}")
    if (count := len(re.findall(r"^(?:builtin\.)?module\b", code, re.MULTILINE))) > 1:
        raise InputError(f"it holds {count} modules; save each in a file of its own")
    is_versioned = "vhlo.func_v1" in code
    try:
        module = ir.Module.parse(code, context or _context())
        if is_versioned:
            version = stablehlo.get_current_version()
            run_passes(module.operation, f"vhlo-to-version{{target={version}}}, vhlo-legalize-to-stablehlo")
    except ir.MLIRError as error:
        raise _parse_error(error, code) from error
    digest = hashlib.sha256(text.encode()).hexdigest()
    return Module(module, text.split("\n"), digest, "VHLO text" if is_versioned else "StableHLO text", "?x" in code)


def run_passes(module: ir.Operation, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})", module.context).run(module)


def _parse_error(error: ir.MLIRError, code: str) -> InputError:
    first = error.error_diagnostics[0]
    line, hint = line_of(first.location), ""
    if dialect := re.match(r"Dialect `(\w+)' not found", first.message):
        return InputError(
            f"line {line}: the {dialect[1]} dialect is not StableHLO; export the module before it is lowered"
        )
    if "!quant." in first.message:
        return InputError(
            f"line {line}: XLA has no quantised types; lower them with stablehlo-opt --stablehlo-legalize-quant-to-math"
        )
    if line >= code.rstrip().count("\n") + 1 > 1:
        hint = " (is the file cut off?)"
    return InputError(f"line {line}: {first.message[:300]}{hint}")


def _context() -> ir.Context:
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True  # Vendors add attributes of their own.
    return context


def _print_bytecode(data: bytes) -> str:
    context = _context()
    context.attach_diagnostic_handler(lambda _: True)  # Or MLIR would print them itself.
    try:
        return str(stablehlo.deserialize_portable_artifact(context, data))
    except ValueError as error:
        raise InputError("its bytecode is damaged, or newer than this jaxlib") from error
