"""The `inspect` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from hlo.command import DeviceOption, ModuleArgument


def inspect(
    file: ModuleArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every tensor.")] = False,
    device: DeviceOption = None,
) -> None:
    """Show a module's functions, operations and costs, and whether it can run here."""
    from hlo.formats.sources import open_program
    from hlo.formats.xla_dump import dumped_modules
    from hlo.inspect.summary import render, summarise
    from hloserve.model.devices import device_name, find_devices
    from hloserve.model.errors import about

    if dumped := dumped_modules(file):
        files = {name: [str(each.file) for each in snapshots] for name, snapshots in dumped.items()}
        lines = (f"{name}: {len(each)} snapshots, from {each[0]} to {each[-1]}" for name, each in files.items())
        record = {"file": str(file), "format": "XLA dump", "modules": files}
        typer.echo(json.dumps(record) if as_json else "\n".join(lines))
        return
    chosen = find_devices(device)[0]
    with about(file):
        if file.suffix.lower() == ".json":
            from hlo.inspect.coreml_metadata import summarise_metadata

            summary = summarise_metadata(file, device_name(chosen))
        else:
            summary = summarise(open_program(file), chosen)
    typer.echo(json.dumps(asdict(summary)) if as_json else render(summary))
