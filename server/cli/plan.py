"""`hloserve plan`."""

import json
from typing import Annotated

import typer

from hlo.command import DeviceOption, TokenizerOption, WeightsOption
from hloserve.model.errors import InputError
from server.cli.options import (
    DraftOption,
    DtypeOption,
    KvCacheOption,
    MaxBatch,
    MaxContext,
    QuantOption,
    RevisionOption,
    TensorParallel,
    sources_or_default,
)
from server.engine.options import DEFAULT_SOURCE, Options


def plan(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="The models of one server.", show_default=DEFAULT_SOURCE),
    ] = None,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    dtype: DtypeOption = None,
    kv_cache: KvCacheOption = None,
    draft: DraftOption = None,
    max_batch: MaxBatch = None,
    max_context: MaxContext = None,
    device: DeviceOption = None,
    tensor_parallel: TensorParallel = 1,
    device_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", min=0, max=1e6, help="Plan for devices of this size, which need not be here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as one JSON object, in bytes.")] = False,
) -> None:
    """Show the memory that serving would take, without loading the weights."""
    from hlo.export.cached import open_as_program
    from server.engine.startup.module_source import ModuleSource
    from server.launch.planning import open_checkpoints, plan_ahead, plan_module

    options = Options(
        revision=revision,
        quant=quant,
        dtype=dtype,
        kv_cache=kv_cache,
        draft=draft,
        device=device,
        tensor_parallel=tensor_parallel,
        max_batch=max_batch,
        max_context=max_context,
    )
    named = sources_or_default(sources)
    modules = {each: program for each in named if (program := open_as_program(each, revision, may_export=False))}
    if weights and not modules:
        raise InputError(f"--weights goes with a StableHLO module (.mlir), and {named[0]} is not one")
    checkpoints = open_checkpoints([each for each in named if each not in modules], revision, needs_weights=False)
    models = [
        plan_module(ModuleSource(each, options, weights, tokenizer), len(named) == 1) for each in modules.values()
    ]
    made = plan_ahead([*checkpoints, *models], options, None if device_memory is None else int(device_memory * 1e9))
    typer.echo(json.dumps(made.summary()) if as_json else made.describe())
    if made.shortfall and not as_json:
        typer.echo(f"\nServing would be refused: {made.shortfall}")
