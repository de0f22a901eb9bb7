"""`hloserve doctor`."""

import json
from typing import Annotated

import typer

from hlo.command import DeviceOption
from server.cli.options import Threads


def doctor(
    device: DeviceOption = None,
    threads: Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, for a bug report.")] = False,
) -> None:
    """Check this machine: versions, devices, each kernel against plain XLA, and speed. Exits with 1 on a problem."""
    from server.doctor.examine import examine_machine

    report = examine_machine(device, threads)
    typer.echo(json.dumps(report.record(), indent=2) if as_json else report.describe())
    if report.problems:
        raise typer.Exit(1)
