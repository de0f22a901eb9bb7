"""XLA's own HLO, as text or as a protocol buffer, converted to StableHLO by jaxlib. Findings cite the HLO's lines."""

import hashlib
import re
from functools import partial

import jax
import jaxlib._hlo as xla
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib.mlir import ir

from hlo.formats.text import STRING
from hlo.ir.module import Module
from hlo.ir.sharding import Mesh
from hlo.ir.xla import first_line
from hloserve.model.errors import InputError

HEADER = re.compile(r"^[ \t]*HloModule\s+(?P<name>[^\s,]+)(?P<settings>.*)", re.MULTILINE)
_COMPUTATION = re.compile(r"\s*(?P<entry>ENTRY\s+)?(?P<name>%?[\w.-]+)\s*(?:\(.*)?\{\s*$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT\s+)?(?P<name>%?[\w.-]+) = ")
_METADATA = re.compile(rf", metadata=\{{(?:{STRING}|\{{[^{{}}]*\}}|[^\"{{}}])*\}}")
_TRAILING_COMMENT = re.compile(rf"({STRING})|//.*")
_BOUNDED = re.compile(r"[\[,]\s*<=\d")
_MESH_GROUPS = re.compile(r"(?<=replica_groups=)(mesh\[[^{]*)\{([^}]*)\}")
_UNSET_VERSION = re.compile(
    rf"({STRING})|,\s*api_version=API_VERSION_UNSPECIFIED"
)  # XLA prints it, and cannot read it.
# StableHLO wants these to be static. At its bound, an axis is cut to size wherever it meets a shorter one.
_SOURCE_TYPE = re.compile(r" = \w+\[[^\]]*\](?=\S* (?:iota|constant|rng)\()")
_KEPT_SETTINGS = re.compile(r", (?:num_partitions|replica_count)=\d+|, frontend_attributes=\{.*\}(?=, \w+=|\s*$)")


def is_hlo_proto(data: bytes) -> bool:
    """Whether the data is an HloModuleProto, bare or in an HloProto. One begins with its name and its entry's."""
    return bool(re.match(rb"(\n[\x80-\xff]{0,4}[\0-\x7f])?\n[\x01-\xff]\x01?[\w.<>()-]+\x12", data))


def print_hlo_proto(data: bytes) -> str:
    if inner := re.match(rb"\n([\x80-\xff]{0,4}[\0-\x7f])(?=\n)", data):  # The module is an HloProto's first field.
        length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(inner[1]))
        data = data[inner.end() : inner.end() + length]
    options = xla.HloPrintOptions()
    options.print_large_constants = True
    try:
        return str(xla.HloModule.from_serialized_hlo_module_proto(data).to_string(options))
    except (jax.errors.JaxRuntimeError, RuntimeError, ValueError) as error:
        raise InputError(f"its HloModuleProto is damaged or cut off: {first_line(error)}") from error


def parse_hlo(text: str, context: ir.Context) -> Module:
    if len(headers := HEADER.findall(text)) > 1:
        raise InputError(f"it holds {len(headers)} modules; save each in a file of its own")
    lines = text.split("\n")
    code, entry = _numbered(lines)
    try:
        proto = xla.hlo_module_from_text(code).as_serialized_hlo_module_proto()
        parsed = ir.Module.parse(hlo_to_stablehlo(proto), context)
    except (jax.errors.JaxRuntimeError, RuntimeError, ValueError, ir.MLIRError) as error:
        place = re.search(r"(\d+):\d+: error: (.*)", str(error))
        raise InputError(
            f"line {place[1]}: {place[2][:300]}" if place else f"its HLO is not valid: {first_line(error)}"
        ) from error
    with context:
        for setting, key in (("num_partitions", "num_partitions"), ("replica_count", "num_replicas")):
            if count := re.search(rf"\b{setting}=(\d+)", headers[0][1]):
                parsed.operation.attributes[f"mhlo.{key}"] = ir.Attribute.parse(f"{count[1]} : i32")
    return Module(
        parsed,
        lines,
        hashlib.sha256(text.encode()).hexdigest(),
        "HLO text",
        is_dynamic=bool(_BOUNDED.search(code)),
        is_partitioned=bool(re.search(r"_spmd\b", lines[entry - 1].partition("(")[0])),
        chosen="main",
        source_location=partial(_source_location, text, lines),
        argument_names=lambda _: _parameter_names(lines[entry:]),
    )


def _numbered(lines: list[str]) -> tuple[str, int]:
    """The module without the text around it, and the line of its entry. Each instruction is named after its line."""
    code, is_inside, has_header, entry, last = [], False, False, 0, 0
    for number, line in enumerate(lines, 1):
        if header := HEADER.match(line):
            line, has_header = f"HloModule {header['name']}{''.join(_KEPT_SETTINGS.findall(header['settings']))}", True
        elif not is_inside:
            start = _COMPUTATION.match(line) if has_header else None
            line, is_inside = (line, True) if start else ("", False)
            if start:
                last, entry = number, number if start["entry"] else entry
        elif instruction := _INSTRUCTION.match(line):
            if "constant({...})" in line:
                raise InputError(
                    f"line {number}: the values of the constant {instruction['name']} were elided; "
                    "dump with --xla_dump_large_constants, or use the .hlo.pb file of --xla_dump_hlo_as_proto"
                )
            line = _METADATA.sub("", _TRAILING_COMMENT.sub(r"\1", line) if "//" in line else line)
            line = _MESH_GROUPS.sub(_listed_groups, line)
            line = _UNSET_VERSION.sub(r"\1", line) if "API_VERSION_UNSPECIFIED" in line else line
            line = _SOURCE_TYPE.sub(lambda type: type[0].replace("<=", ""), line, count=1) if "<=" in line else line
            if line.count("(") == line.count(")") and not line.rstrip().endswith(","):  # Or it goes on below.
                line += f', metadata={{op_name="-:{number}:0"}}'
        elif line.lstrip().startswith("}") and line.count("}") > line.count("{") and "}," not in line.rstrip()[-2:]:
            is_inside = line.strip().startswith("})")
        code.append(line)
    if is_inside or not last:
        raise InputError(f"line {len(lines)}: its HLO ends before its entry computation does (is the file cut off?)")
    return "\n".join(code), entry or last


def _listed_groups(groups: re.Match[str]) -> str:
    """Replica groups that are given by a mesh's axes, as a list. jaxlib would ignore the mesh's order of devices."""
    return str(Mesh.parse(groups[1]).groups(groups[2])).replace("[", "{").replace("]", "}")


def _parameter_names(entry: list[str]) -> list[str]:
    names = {}
    for line in entry:
        if line.startswith("}"):
            break
        if parameter := re.search(r" parameter\((\d+)\)", line):
            names[int(parameter[1])] = name[1] if (name := re.search(r'op_name="([^"]*)"', line)) else ""
    return [names[index] for index in sorted(names)]


def _source_location(text: str, lines: list[str], line: int) -> str | None:
    """Where an instruction came from, by its metadata. Newer dumps keep that in tables at the top."""

    def field(record: str, key: str) -> str:
        return found[1] if (found := re.search(rf'\b{key}=("[^"]*"|\d+)', record)) else ""

    def row(table: str, key: str) -> str:
        found = re.search(rf"^{table}\n(?:.+\n)*?{key} (.*)", text, re.MULTILINE) if key else None
        return found[1] if found else ""

    metadata = lines[line - 1].partition("metadata=")[2]
    file, number = field(metadata, "source_file"), field(metadata, "source_line")
    if place := row("FileLocations", field(row("StackFrames", field(metadata, "stack_frame_id")), "file_location_id")):
        file, number = row("FileNames", field(place, "file_name_id")), field(place, "line")
    name, place = field(metadata, "op_name").strip('"'), file and f"""{file.strip('"')}:{number}"""
    return f"{place} ({name})" if place and name else place or name or None
