import json
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hlo.command import (
    AtolOption,
    DeviceOption,
    FunctionOption,
    InputsOption,
    ModuleArgument,
    RtolOption,
    TuneOption,
    check_tolerances,
    refuse_overwriting,
)
from hlo.compile.options import ModuleQuant, Tuning
from hloserve.model.errors import InputError, about

if TYPE_CHECKING:
    from hlo.formats.inputs import Arrays
    from hlo.run.executable import Result
    from hlo.run.model import Model


def run(
    file: ModuleArgument,
    inputs: InputsOption = None,
    output: Annotated[Path | None, typer.Option(metavar="OUT.npz", help="For output_0, output_1, ...")] = None,
    random: Annotated[bool, typer.Option("--random-inputs", help="Make up the inputs that are not given.")] = False,
    expect: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Compare the outputs with these.")] = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    trace: Annotated[bool, typer.Option("--trace", help="Find the operation that makes a NaN or an infinity.")] = False,
    save_line: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Also write this line's value to OUT.npz. Implies --trace.")
    ] = None,
    function: FunctionOption = None,
    repeat: Annotated[int, typer.Option(min=0, help="Further runs to time.")] = 0,
    profile: Annotated[bool, typer.Option("--profile", help="Show where the time goes, by line.")] = False,
    tune: TuneOption = True,
    quant: Annotated[ModuleQuant | None, typer.Option(help="Round the weights, and print the error of that.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: DeviceOption = None,
) -> None:
    """Run a module. Exits with 1 if an output is not as expected, or one of its own checks fails beyond rounding."""
    from hlo.formats.inputs import by_located_names, match_inputs
    from hlo.formats.npz import read_arrays, read_inputs, write_arrays
    from hlo.formats.sources import open_program
    from hlo.run.expected import compare_outputs, match_expected
    from hlo.run.model import load_model, with_resident_weights
    from hlo.run.profile import DEFAULT_RUNS, profile_lines
    from hlo.run.report import RunReport
    from hlo.run.traced import run_traced
    from hloserve.model.devices import device_name, find_devices

    refuse_overwriting(output, file, inputs, expect)
    check_tolerances(rtol, atol)
    if (rtol, atol) != (None, None) and not expect:
        raise InputError("--rtol and --atol go with --expect")
    if save_line and not output:
        raise InputError("--save-line needs --output OUT.npz")
    if quant and not tune:
        raise InputError("--quant is a part of tuning, so it cannot go with --no-tune")
    program, chosen = open_program(file), find_devices(device)[0]
    with about(file):
        model = load_model(program, chosen, function, Tuning(quant) if tune else None)
    with about(expect):
        expected = match_expected(model.outputs, model.inputs, read_arrays(expect)) if expect else {}
    given = read_inputs(inputs, model.outputs, model.inputs) if inputs else {}
    with about(file):
        matched = match_inputs(model.inputs, by_located_names(model.executables[0].function, given), model.unused)
        arrays = _all_inputs(model, matched, random)
        if quant:  # Only resident weights are rounded.
            model, arrays = with_resident_weights(model, arrays)
        result = _first_run(model, arrays, made_up=arrays.keys() - matched.keys())
    report = RunReport(model.outputs, result, device_name(chosen), _median_time(model, arrays, max(repeat, random)))

    job = model.job(arrays)
    if expected:
        report.expected = compare_outputs(result.outputs, expected, job.executable.coarsest_float(), rtol, atol)
    if profile:
        report.profile = profile_lines(job.executable, job.arrays, repeat or DEFAULT_RUNS)
    if trace or save_line:
        with about(file):
            report.trace = run_traced(job.executable, job.arrays, save_line or ())
    if output:
        write_arrays(output, {**report.outputs(), **(report.trace.values if report.trace else {})})
    for line in [json.dumps(report.to_json())] if as_json else report.lines():
        typer.echo(line)
    for line in report.warnings():
        typer.echo(line, err=True)
    raise typer.Exit(0 if report.passed else 1)


def _all_inputs(model: "Model", given: "Arrays", random: bool) -> "Arrays":
    from hlo.formats.inputs import require_inputs
    from hlo.run.examples import random_inputs

    missing = [slot for slot in model.required() if slot.name not in given] if random else []
    example = model.executables[0].function.example()
    arrays = {**given, **random_inputs({slot.name: example[slot.name] for slot in missing})}
    try:
        require_inputs(model.required(), arrays)
    except InputError as error:
        raise InputError(f"{error}; use --inputs IN.npz or --random-inputs") from error
    return arrays


def _first_run(model: "Model", arrays: "Arrays", made_up: set[str]) -> "Result":
    try:
        return model(arrays)
    except InputError as error:
        if all(slot.type.is_static for slot in model.inputs if slot.name in made_up):
            raise
        raise InputError(f"{error}; dynamic sizes were made up, so pass --inputs") from error


def _median_time(model: "Model", arrays: "Arrays", runs: int) -> float | None:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        model(arrays)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) if seconds else None
