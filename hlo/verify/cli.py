"""The `verify` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hlo.command import ModuleArgument, refuse_overwriting, write_text

_EXIT = {"match": 0, "mismatch": 1, "error": 2}


def verify(
    file: ModuleArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
    family: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check against this family, or with auto against the nearest.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check against the model of this config.json.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Also run all layers end to end, on random weights.")] = False,
    weights: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Also check against this checkpoint, and run on its weights.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Also check that this dump is the same model.")] = None,
    emit: Annotated[
        Path | None, typer.Option(help="On a match, write the Flax model with the dump's signature.")
    ] = None,
    witness: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="On a mismatch in the numbers, save an input that shows it.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write the report as a page.")] = None,
) -> None:
    """Check that a module computes a Llama, or another decoder. Exits with 0 on a match, 1 on a mismatch, else 2."""
    from hlo.formats.npz import write_arrays
    from hlo.verify.report.html import render_html
    from hlo.verify.report.text import render
    from hlo.verify.verifier import verify_file

    for out in (emit, witness, html):
        refuse_overwriting(out, file, against, config)
    report = verify_file(
        file, family=family, config=config, weights=weights, full=full or bool(weights), against=against
    )
    if as_json:
        typer.echo(json.dumps(report.to_json()))
    else:
        typer.echo(render(report), err=report.verdict == "error")
    if html:
        write_text(html, render_html(report))
    if witness and (found := report.witness_arrays()):
        write_arrays(witness, found[0])
        typer.echo(f"{witness} holds the inputs of {found[1]}.", err=True)
    elif witness:
        typer.echo(f"{witness} was not written, because no input is known that shows a difference.", err=True)
    if emit and report.verdict == "match" and report.binding and not report.same_as:
        write_text(emit, report.binding.plain.lower(report.binding.signature))
    elif emit:
        typer.echo(f"{emit} was not written, because the module did not match the Flax model.", err=True)
    raise typer.Exit(_EXIT[report.verdict])
