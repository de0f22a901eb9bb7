"""What `hloserve inspect` finds. The field names are those of its JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import fill

import jax
from rich.filesize import decimal

from hlo.compile.coverage import Coverage
from hlo.formats.program import Function, Program, Slot
from hlo.inspect.cost import count
from hlo.inspect.step import StepSummary, preview_step
from hlo.inspect.tuning import preview_tuning, tuning_rows
from hlo.run.buckets import program_layout
from hlo.run.support import boundary_bytes, memory_shortfall, why_unsupported
from hloserve.model.devices import device_memory, device_name

_LISTED = 12  # With more tensors than this, those of one type share a line.


@dataclass
class FunctionSummary:
    """What `inspect` says of one function. The fields are the keys of its JSON."""

    name: str
    inputs: list[dict[str, str]]
    outputs: list[dict[str, str]]
    operations: dict[str, int]
    obstacle: str | None  # Why it cannot run here.
    custom_calls: dict[str, int] = field(default_factory=dict)
    flops: int | None = None
    is_exact: bool = True
    bytes: dict[str, int] = field(default_factory=dict)
    tuning: Coverage | None = None


@dataclass
class Summary:
    file: str
    format: str
    device: str
    functions: list[FunctionSummary]
    lengths: list[int]  # If the functions are length buckets.
    step: StepSummary | None = None  # If it is a language model.
    runnable: bool = field(init=False)

    def __post_init__(self) -> None:
        self.runnable = not any(each.obstacle for each in self.functions)


def summarise(program: Program, device: jax.Device) -> Summary:
    summaries = [_summarise_function(function, device) for function in program.functions.values()]
    step = None if any(each.obstacle for each in summaries) else preview_step(program)
    return Summary(str(program.path), program.form, device_name(device), summaries, bucket_lengths(program), step)


def bucket_lengths(program: Program) -> list[int]:
    return list(layout.lengths.values()) if (layout := program_layout(program)) else []


def describe_slots(slots: Sequence[Slot]) -> list[dict[str, str]]:
    return [
        {"name": slot.name, "type": str(slot.type)} | ({"kind": "state"} if slot.is_state else {}) for slot in slots
    ]


def _summarise_function(function: Function, device: jax.Device) -> FunctionSummary:
    lowered = function.lower(function.example())
    cost = count(lowered.module)
    sizes = boundary_bytes(function, lowered, {slot.name: slot.type for slot in function.inputs})
    sizes["constants"] = cost.constant_bytes
    return FunctionSummary(
        name=function.name,
        inputs=describe_slots(function.inputs),
        outputs=describe_slots(function.outputs),
        operations=dict(cost.operations.most_common()),
        obstacle=why_unsupported(lowered, device) or memory_shortfall(sum(sizes.values()), device_memory(device)),
        custom_calls=dict(cost.custom_calls.most_common()),
        flops=cost.flops,
        is_exact=cost.is_exact and all(slot.type.is_static for slot in function.inputs),
        bytes=sizes,
        tuning=preview_tuning(function, device),
    )


def render(summary: Summary) -> str:
    rows = [("File", f"{summary.file} ({summary.format})")]
    if summary.lengths:
        rows.append(("Buckets", f"lengths {', '.join(map(str, summary.lengths))}, which run as one model"))
    if summary.step:
        rows.append(("Incremental", summary.step.describe()))
    for function in summary.functions:
        rows += [("", ""), *_function_rows(function, summary.device)]
    lines = (
        fill(
            text,
            120,
            initial_indent=f"{label:<14}",
            subsequent_indent=" " * 14,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in rows
    )
    return "\n".join("".join(each if each.isprintable() or each == "\n" else " " for each in line) for line in lines)


def _function_rows(function: FunctionSummary, device: str) -> Iterator[tuple[str, str]]:
    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{name}\N{NO-BREAK SPACE}{number:,}" for name, number in counts.items()) or "none"

    yield "Function", function.name
    for label, tensors in (("Inputs", function.inputs), ("Outputs", function.outputs)):
        for index, line in enumerate(_tensor_lines(tensors) or ["none"]):
            yield "" if index else label, line
    yield "Operations", f"{sum(function.operations.values()):,}: {counted(function.operations)}"
    if function.flops is not None:
        caveat = "" if function.is_exact else " or more, with loops run once and dynamic sizes as 1 or their default"
        yield "FLOPs", f"{function.flops:.4g}{caveat}"
        yield "Bytes", ", ".join(f"{name} {decimal(size)}" for name, size in function.bytes.items())
        yield "Custom calls", counted(function.custom_calls)
    if function.tuning:
        yield from tuning_rows(function.tuning)
    yield "Runs here", f"no: {function.obstacle}" if function.obstacle else f"yes, on {device}"


def _tensor_lines(tensors: list[dict[str, str]]) -> list[str]:
    if len(tensors) <= _LISTED:
        return [f"{each['name']}: {each['type']}" + (" (state)" if "kind" in each else "") for each in tensors]
    names = defaultdict(list)
    for each in tensors:
        names[each["type"]].append(each["name"])
    return [
        f"{first} and {len(rest)} more: {type}" if rest else f"{first}: {type}"
        for type, (first, *rest) in names.items()
    ]
