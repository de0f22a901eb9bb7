"""The `hloserve` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from importlib.metadata import version
from typing import Annotated

import typer

from hlo import command
from hlo.check.cli import check
from hlo.diff.cli import diff
from hlo.export.cli import export
from hlo.inspect.cli import inspect
from hlo.run.cli import run
from hlo.verify.cli import verify
from server.cli.cache import cache
from server.cli.convert import convert
from server.cli.doctor import doctor
from server.cli.generate import generate
from server.cli.plan import plan
from server.cli.serve import serve


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(", ".join(f"{name} {version(name)}" for name in ("hloserve", "jax", "jaxlib")))
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def create_cli() -> typer.Typer:
    app = command.new_app("Verify, run and serve StableHLO modules, and serve language models fast.")
    app.callback()(_root)
    for subcommand in (serve, generate, verify, diff, check, inspect, run, export, plan, convert, cache, doctor):
        app.command(short_help=(subcommand.__doc__ or "").partition("\n")[0])(subcommand)  # Whole, not cut to a line.
    return app


def main() -> None:
    command.run(create_cli(), "hloserve")
