"""Recognises what holds a module, and opens it. Every command reads through here."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hlo.formats import bundle
from hlo.formats.jax_export import Exported
from hlo.formats.names import given_names, make_slots, output_slots, tensor_types
from hlo.formats.program import Function, Lowered, Program, Weight
from hlo.formats.read import ModuleFile, read_module
from hlo.formats.xla_hlo import is_hlo_proto
from hlo.ir.module import Module
from hloserve.checkpoints.files import local_path
from hloserve.model.errors import InputError, about

_SUFFIXES = (".mlir", ".bc", ".mlirbc", ".bytecode", ".stablehlo", ".vhlo", ".hlo", ".txt", ".md", ".mil")
_UNCOMPILED = (".mlpackage", ".mlmodel")
_SIGNS = (b"ML\xefR", b"func.func", b"vhlo.func", b"HloModule ")


def is_program(path: Path) -> bool:
    """Whether the path holds a module, rather than a checkpoint."""
    suffix = path.suffix.lower()
    if suffix in _UNCOMPILED:
        return True
    if path.is_dir():
        return suffix == ".mlmodelc" or bundle.is_bundle(path) or (path / "model.mil").is_file()
    if suffix in _SUFFIXES or not path.is_file():
        return suffix in _SUFFIXES
    try:
        with path.open("rb") as file:
            start = file.read(1 << 20)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    return not start.startswith(b"GGUF") and (is_hlo_proto(start) or any(sign in start for sign in _SIGNS))


def open_program(path: Path, *, skip_checksums: bool = False) -> Program:
    """Opens a module in any form. `skip_checksums` is for comparing a bundle that has been edited."""
    path = local_path(path)
    with about(path):
        if path.suffix.lower() in _UNCOMPILED:
            raise InputError("only compiled Core ML models are read; run `xcrun coremlcompiler compile` on it")
        if path.suffix.lower() == ".json":
            raise InputError("JSON holds no module; for a Core ML model or a bundle, name its folder")
        if path.suffix.lower() in (".mil", ".mlmodelc") or (path / "model.mil").is_file():
            from hlo.formats.coreml.program import open_coreml  # Its parser takes a while to build.

            return open_coreml(path)
        if path.is_dir():
            if not skip_checksums:
                bundle.check_bundle(path)
            return bundle.open_bundle(path)
        return program_of(path, read_module(path))


def program_of(path: Path, file: ModuleFile, constants: Sequence[Weight] = ()) -> Program:
    """The public functions of one module. `constants` are the values of its entry function's first arguments."""
    module, exported = file
    names = ["main"] if (exported or module.chosen) and "main" in module.public() else module.public()
    if not names:
        raise InputError("it has no public function at its top level; save each module in a file of its own")
    functions = {name: _function(replace(module, chosen=name), exported, constants) for name in names}
    return Program(path, module.form, functions)


def _function(module: Module, exported: Exported | None, constants: Sequence[Weight]) -> Function:
    entry = module.entry()
    first: list[Weight | None] = [None, *constants] if exported and len(exported.platforms) > 1 else [*constants]
    names, types = given_names(entry, "input")[len(first) :], tensor_types(entry, "input")[len(first) :]
    positions = exported.kept if exported else range(len(types))
    if len(set(positions)) != len(types) or list(positions) != sorted(positions):
        raise InputError("its module does not take the arguments that the file lists")
    inputs = make_slots("input", list(zip(positions, names, types, strict=False)))
    lowered = Lowered(module, [*first, *(slot.name for slot in inputs)])
    unused = frozenset(f"input_{index}" for index in set(range(exported.inputs if exported else 0)) - set(positions))
    return Function(
        str(module.chosen), inputs, output_slots(entry), lambda _: lowered, unused, weights=tuple(constants)
    )
