"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from checkpoints.files import local_path
from hlo.command import Dtype, TokenizerOption, WeightsOption, write_text
from model.errors import InputError


def export(
    paths: Annotated[list[str], typer.Argument(metavar="[SOURCE] OUT", help="A checkpoint, and the folder to create.")],
    batch: Annotated[int, typer.Option(min=1, max=1024, help="Sequences in a call.")] = 1,
    length: Annotated[int | None, typer.Option(min=1, help="Tokens in a prefill.", show_default="128")] = None,
    max_context: Annotated[int | None, typer.Option(min=2, help="Slots in the caches.", show_default="1024")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Of the matrices.", show_default="the checkpoint's")] = None,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")] = None,
    preset: Annotated[
        Literal["llama2-7b"] | None,
        typer.Option(help="In place of SOURCE: write an 8 x 100 prefill as one .mlir file."),
    ] = None,
) -> None:
    """Write a model as a bundle of portable StableHLO functions, with its weights and tokenizer."""
    from hlo.export.portable import write_bundle
    from hlo.export.presets import PRESETS
    from hlo.verify.flax_model import lower
    from hlo.verify.source import open_source
    from model.families.nearest import nearest_family
    from model.weights.formats import FORMATS

    if len(paths) != (1 if preset else 2):
        raise InputError("export takes SOURCE OUT, or --preset NAME OUT")
    out, family = Path(paths[-1]), "llama"
    if not preset:
        checkpoint = open_source(paths[0], weights, tokenizer, revision)
        write_bundle(checkpoint, out, format=FORMATS.get(dtype or ""), batch=batch, length=length, slots=max_context)
        family = nearest_family(checkpoint.spec).model_type
    elif batch != 1 or any((length, max_context, dtype, weights, tokenizer, revision)):
        raise InputError("a preset has its own sizes, and takes no other option")
    elif local_path(out).is_file():
        raise InputError(f"{out} already exists; remove it or choose another name")
    else:
        write_text(out, lower(PRESETS[preset]))
    option = "" if family == "llama" else f" --family {family}"
    typer.echo(f"Wrote {out}. Check it with: hloserve verify {out}{option}")
