"""The `check` command."""

import json
from typing import Annotated

import typer

from hlo.command import (
    FunctionOption,
    InputsOption,
    ModuleArgument,
    ReduceOption,
    RtolOption,
    check_tolerances,
    require_new_folder,
)
from hloserve.model.errors import about


def check(
    file: ModuleArgument,
    inputs: InputsOption = None,
    backend: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one: tuned, xla:cpu, iree, ... Repeatable.")
    ] = None,
    rtol: RtolOption = None,
    reduce: ReduceOption = None,
    workarounds: Annotated[
        bool, typer.Option(help="Avoid the known faults of XLA, as every other command does.")
    ] = True,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="Seconds after which a run counts as a crash.")] = 600,
    function: FunctionOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Run a module on each backend, and compare them. Exits with 1 if one is wrong or crashes."""
    from hlo.check import checker
    from hlo.formats.npz import read_inputs
    from hlo.formats.sources import open_program

    check_tolerances(rtol)
    require_new_folder(reduce)
    arrays, program = read_inputs(inputs) if inputs else {}, open_program(file)
    with about(file):
        settings = checker.Settings(arrays, backend or (), rtol, workarounds, timeout, reduce)
        report = checker.check(program.only(function) if function else program, settings)
    typer.echo(json.dumps(report.to_json()) if as_json else report)
    raise typer.Exit(int(not report.passed))
