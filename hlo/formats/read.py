"""Reads a module, in any of the forms that it is saved in, into MLIR's own representation."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from hlo.formats import xla_hlo
from hlo.formats.jax_export import Exported, read_exported
from hlo.formats.locations import Locations
from hlo.formats.respell import respell, without_pretty_locations
from hlo.formats.text import module_text
from hlo.ir.module import Module, new_context
from hlo.ir.operations import line_of
from hloserve.model.errors import InputError

MAX_BYTES = 1 << 30
_BYTECODE = b"ML\xefR"
_PRODUCER = re.compile(rb"StableHLO_v(\d+\.\d+\.\d+)")

stablehlo.register_stablehlo_passes()


class ModuleFile(NamedTuple):
    module: Module
    exported: Exported | None = None  # What a jax.export file says around its module.


def read_limited(file: Path, limit: int) -> bytes:
    try:
        if (size := file.stat().st_size) > limit:
            raise InputError(f"it is larger than the limit of {limit >> 20:,} MiB; keep its weights in other files")
        with file.open("rb") as stream:
            return stream.read(size or limit)  # A pipe has no size.
    except OSError as error:
        raise InputError(error.strerror) from error


def read_module(file: Path) -> ModuleFile:
    data = read_limited(file, MAX_BYTES)
    is_exported = b"\0" in data[:4] and _BYTECODE in data and not xla_hlo.is_hlo_proto(data)
    return read_bytes(data, read_exported(data) if is_exported else None)


def read_bytes(data: bytes, exported: Exported | None) -> ModuleFile:
    if exported:
        module = replace(_parse_bytecode(exported.bytecode), form="jax.export file", platforms=exported.platforms)
    elif data.startswith(_BYTECODE):
        module = replace(_parse_bytecode(data), form="StableHLO bytecode")
    elif xla_hlo.is_hlo_proto(data):
        module = replace(parse_module(xla_hlo.print_hlo_proto(data)), form="HloModuleProto")
    else:
        module = parse_module(data.decode("utf-8-sig", "replace"))
    return ModuleFile(replace(module, sha256=hashlib.sha256(data).hexdigest()), exported)


def parse_module(text: str, context: ir.Context | None = None) -> Module:
    """Parses StableHLO, VHLO or HLO text. Modules that are to be compared must be parsed in one `context`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    code = respell(module_text(without_pretty_locations(text)))
    if "func" not in code and xla_hlo.HEADER.search(text):
        return xla_hlo.parse_hlo(text, context or new_context())
    if not code.strip():
        hint = "; it is binary or UTF-16, and text must be UTF-8" if "\0" in text else ""
        hint = "; it is a Git LFS pointer, so run `git lfs pull`" if text.startswith("version https://git") else hint
        raise InputError(f"no StableHLO module was found in it{hint}")
    if (count := len(re.findall(r"^(?:builtin\.)?module\b", code, re.MULTILINE))) > 1:
        raise InputError(f"it holds {count} modules; save each in a file of its own")
    is_versioned = "vhlo.func_v1" in code
    try:
        module = ir.Module.parse(code, context or new_context())
        if is_versioned:
            passes = f"vhlo-to-version{{target={stablehlo.get_current_version()}}}, vhlo-legalize-to-stablehlo"
            passmanager.PassManager.parse(f"builtin.module({passes})", module.context).run(module.operation)
    except ir.MLIRError as error:
        raise _parse_error(error, code) from error
    digest, lines = hashlib.sha256(text.encode()).hexdigest(), text.split("\n")
    parsed = Module(module, lines, digest, "VHLO text" if is_versioned else "StableHLO text", "?x" in code)
    return _with_locations(parsed, Locations(lambda: lines))


def _with_locations(module: Module, locations: Locations) -> Module:
    return replace(module, source_location=locations.source, argument_names=locations.argument_names)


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


def _parse_bytecode(data: bytes) -> Module:
    """Reads bytecode by way of its printed form, which gives it lines to cite."""

    def with_locations() -> list[str]:
        return str(_deserialise(data).operation.get_asm(enable_debug_info=True, use_local_scope=True)).split("\n")

    return _with_locations(parse_module(str(_deserialise(data))), Locations(with_locations))


def _deserialise(data: bytes) -> ir.Module:
    """Reads a portable artifact. One from a later minor release is tried too, since each operation has a version."""
    ours, producer = stablehlo.get_current_version(), _PRODUCER.search(data, 0, 64)
    theirs = producer[1].decode() if producer else ours
    too_new = InputError(
        f"it is a StableHLO {theirs} artifact, and this jaxlib reads up to {ours}; "
        f"upgrade jaxlib, or serialise it for version {ours}"
    )
    if _numbers(theirs)[0] > _numbers(ours)[0]:
        raise too_new
    context = new_context()
    context.attach_diagnostic_handler(lambda _: True)  # Or MLIR would print them itself.
    try:
        return stablehlo.deserialize_portable_artifact(context, data)
    except ValueError as error:
        raise too_new if _numbers(theirs) > _numbers(ours) else InputError("its bytecode is damaged") from error


def _numbers(version: str) -> list[int]:
    return list(map(int, version.split(".")))
