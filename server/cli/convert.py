"""`hloserve convert`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from hlo.command import TokenizerOption, WeightsOption
from server.cli.options import DtypeOption, QuantOption, RevisionOption, Source


def convert(
    source: Source,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    dtype: DtypeOption = None,
) -> None:
    """Write a self-contained Orbax checkpoint, which `hloserve serve OUT` loads."""
    from hlo.verify.source import open_source
    from hloserve.checkpoints.formats.orbax_folder import write_orbax
    from hloserve.model.weights.formats import FORMATS

    # A failed write is reported in one line. Orbax would add a traceback for each tensor.
    logging.getLogger("absl").disabled = True
    write_orbax(open_source(source, weights, tokenizer, revision), out, FORMATS.get(quant or dtype or ""))
    typer.echo(f"Wrote {out}")
