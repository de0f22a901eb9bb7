"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hlo.command import Dtype, TokenizerOption, WeightsOption, write_text
from hloserve.checkpoints.files import local_path
from hloserve.model.errors import InputError


def export(
    paths: Annotated[list[str], typer.Argument(metavar="[SOURCE] OUT", help="A model, and the folder to create.")],
    batch: Annotated[int, typer.Option(min=1, max=1024, help="Sequences in a call.")] = 1,
    length: Annotated[int | None, typer.Option(min=1, help="Tokens in a prefill.", show_default="128")] = None,
    max_context: Annotated[
        int | None, typer.Option(min=2, help="The most tokens.", show_default="1024, or from PyTorch the model's")
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Of the matrices.", show_default="the checkpoint's")] = None,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")] = None,
    from_pytorch: Annotated[
        bool, typer.Option("--from-pytorch", help="Trace transformers' own code, even for a listed family.")
    ] = False,
    preset: Annotated[
        Literal["llama2-7b"] | None,
        typer.Option(help="In place of SOURCE: write an 8 x 100 prefill as one .mlir file."),
    ] = None,
) -> None:
    """Write a model as a bundle of portable StableHLO functions, with its weights and tokenizer.

    An architecture that is no listed family is traced in PyTorch, which needs the torch extra, and checked against it.
    """
    from hlo.export.portable import write_bundle
    from hlo.export.presets import PRESETS
    from hlo.export.transformers_model import export_language_model, needs_tracing
    from hlo.verify.flax_model import lower
    from hlo.verify.source import open_source
    from hloserve.model.families.nearest import nearest_family
    from hloserve.model.weights.formats import FORMATS

    if len(paths) != (1 if preset else 2):
        raise InputError("export takes SOURCE OUT, or --preset NAME OUT")
    out, family = Path(paths[-1]), "llama"
    if not preset and (from_pytorch or needs_tracing(paths[0], revision, to_export=True)):
        if batch != 1 or length or weights:
            raise InputError("a model from PyTorch takes any batch and length, and no --batch, --length or --weights")
        checks = export_language_model(
            paths[0], out, revision=revision, dtype=dtype, max_context=max_context, tokenizer=tokenizer
        )
        typer.echo("\n".join([*map(str, checks), f"Wrote {out}, which agrees with PyTorch."]))
        return
    if not preset:
        checkpoint = open_source(paths[0], weights, tokenizer, revision)
        write_bundle(checkpoint, out, format=FORMATS.get(dtype or ""), batch=batch, length=length, slots=max_context)
        family = nearest_family(checkpoint.spec).model_type
    elif batch != 1 or any((length, max_context, dtype, weights, tokenizer, revision, from_pytorch)):
        raise InputError("a preset has its own sizes, and takes no other option")
    elif local_path(out).is_file():
        raise InputError(f"{out} already exists; remove it or choose another name")
    else:
        write_text(out, lower(PRESETS[preset]))
    option = "" if family == "llama" else f" --family {family}"
    typer.echo(f"Wrote {out}. Check it with: hloserve verify {out}{option}")
