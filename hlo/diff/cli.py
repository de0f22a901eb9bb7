"""The `diff` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hlo.command import (
    AtolOption,
    FunctionOption,
    InputsOption,
    ReduceOption,
    RtolOption,
    refuse_overwriting,
    require_new_folder,
    write_text,
)

_EXIT = {"same": 0, "different": 1, "error": 2}


def diff(
    left: Annotated[Path, typer.Argument(help="A module in any form that hloserve reads, or a folder of XLA's dumps.")],
    right: Annotated[Path | None, typer.Argument(help="The module to compare it with. None for a folder.")] = None,
    inputs: InputsOption = None,
    rtol: RtolOption = None,
    atol: AtolOption = None,
    full: Annotated[bool, typer.Option("--full", help="Run both modules whole, however large they are.")] = False,
    function: FunctionOption = None,
    module: Annotated[str | None, typer.Option(metavar="NAME", help="Of a folder's modules, those so named.")] = None,
    witness: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="If they differ, save an input that shows it.")
    ] = None,
    reduce: ReduceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
    html: Annotated[Path | None, typer.Option(help="Write the report as a page.")] = None,
) -> None:
    """Check that two modules compute the same. Exits with 0 if so, 1 if they differ, 2 if it cannot tell."""
    from hlo.diff import differ
    from hlo.diff.comparison import Settings
    from hlo.diff.passes import diff_passes
    from hlo.diff.report import DiffReport, Reduced
    from hlo.formats.npz import read_inputs, write_arrays
    from hlo.pages import render_page
    from hloserve.model.errors import InputError

    refuse_overwriting(html, left, right, inputs)
    refuse_overwriting(witness, left, right, inputs, html)
    require_new_folder(reduce)
    if module and right:
        raise InputError("--module goes with one folder of dumps, and not with two modules")
    try:
        arrays = read_inputs(inputs) if inputs else {}
    except InputError as error:
        report = DiffReport(str(left), str(right), error=str(error))
    else:
        settings = Settings(arrays, rtol, atol, full, function)
        report = differ.diff(left, right, settings) if right else diff_passes(left, module, settings)
    if reduce and report.reduction:
        report.reduced = Reduced(str(reduce), *report.reduction.write(reduce))
    if as_json:
        typer.echo(json.dumps(report.to_json()))
    else:
        typer.echo(report, err=report.verdict == "error")
    if html:
        write_text(html, render_page("diff", report=report))
    if witness and report.witness:
        write_arrays(witness, report.witness.arrays())
    raise typer.Exit(_EXIT[report.verdict])
