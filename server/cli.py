"""The `hloserve` command. Each subcommand imports what it needs, so that `--help` is quick."""

import gc
import json
import logging
import os
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from hlo import command
from hlo.command import DeviceOption, Dtype, TokenizerOption, TuneOption, WeightsOption, option
from hlo.diff.cli import diff
from hlo.export.cli import export
from hlo.inspect.cli import inspect
from hlo.run.cli import run
from hlo.run.tune.options import Tuning
from hlo.verify.cli import verify
from model.errors import InputError
from server import logs
from server.engine.options import DEFAULT_SOURCE, Cluster, Options, Quant
from server.settings import Settings, read_origin

Source = Annotated[
    str, typer.Argument(envvar="HLOSERVE_SOURCE", help="A Hugging Face id, a checkpoint, a StableHLO dump or a bundle.")
]
RevisionOption = Annotated[str | None, option("REVISION", "A branch, tag or commit of a model on the hub.")]
QuantOption = Annotated[Quant | None, option("QUANT", "Quantise the matrices.")]
DtypeOption = Annotated[Dtype | None, option("DTYPE", "Convert the matrices. float32 also makes the cache float32.")]
MaxBatch = Annotated[int | None, option("MAX_BATCH", "Requests that run at once.", show_default="16")]
MaxContext = Annotated[int | None, option("MAX_CONTEXT", "Tokens of prompt and output.", show_default="the model's")]
Threads = Annotated[int | None, option("THREADS", "For the CPU kernels.", show_default="one for each usable core")]
TensorParallel = Annotated[int, option("TENSOR_PARALLEL", "Spread the model over this many devices.")]


def serve(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE]...",
            help="Hugging Face ids or checkpoints of decoders and encoders, and any modules.",
            show_default=DEFAULT_SOURCE,
        ),
    ] = None,
    host: Annotated[str, option("HOST", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("PORT", "0 picks a free one.", min=0, max=65535)] = 8000,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: RevisionOption = None,
    quant: Annotated[Literal[Quant, "bf16"] | None, option("QUANT", "Quantise the matrices.")] = None,
    dtype: DtypeOption = None,
    lora: Annotated[
        list[str] | None, option("LORA", "Serve this PEFT adapter as the model NAME.", metavar="NAME=SOURCE")
    ] = None,
    max_batch: MaxBatch = None,
    max_context: MaxContext = None,
    max_queue: Annotated[int, option("MAX_QUEUE", "Requests that may wait; more get a 429.")] = Options.max_queue,
    threads: Threads = None,
    speculate: Annotated[bool, option("SPECULATE", "Guess ahead from the prompt. The output is the same.")] = True,
    api_key: Annotated[str | None, option("API_KEY", "Require this as a bearer token or x-api-key.")] = None,
    allow_origin: Annotated[
        list[str] | None, option("ALLOW_ORIGIN", "Let web pages of this origin use the server.", metavar="ORIGIN")
    ] = None,
    execute_module: Annotated[bool, option("EXECUTE_MODULE", "Generate by running the module itself.")] = False,
    tune: TuneOption = True,
    batch_axis: Annotated[
        list[str] | None, option("BATCH_AXIS", "Batch a module's requests along this axis.", metavar="[NAME=]AXIS")
    ] = None,
    inputs: Annotated[
        list[str] | None, option("INPUTS", "Keep these inputs of a module on the device.", metavar="[NAME=]IN.npz")
    ] = None,
    infer_timeout: Annotated[
        float, option("INFER_TIMEOUT", "How long one run of a module may take.", metavar="SECONDS")
    ] = Settings.infer_timeout,
    drain_timeout: Annotated[
        float, option("DRAIN_TIMEOUT", "How long requests may go on after SIGTERM.", metavar="SECONDS")
    ] = Settings.drain_timeout,
    log_level: Annotated[logs.Level, option("LOG_LEVEL", "debug adds the health checks.")] = Settings.log_level,
    log_format: Annotated[logs.Format, option("LOG_FORMAT", "json is one object on each line.")] = Settings.log_format,
    device: DeviceOption = None,
    tensor_parallel: TensorParallel = 1,
    coordinator: Annotated[
        str | None, option("COORDINATOR", "The first of several processes.", metavar="HOST:PORT")
    ] = None,
    processes: Annotated[int, option("PROCESSES", "How many share the model.", min=1)] = 1,
    process_id: Annotated[int, option("PROCESS_ID", "Which this is. 0 serves HTTP.")] = 0,
    replicas: Annotated[int | None, option("REPLICAS", "Run this many copies under Ray Serve.", min=1)] = None,
) -> None:
    """Serve models and modules over HTTP."""
    if bool(coordinator) != (processes > 1) or (process_id and not coordinator):
        raise InputError("several processes need all of --coordinator, --processes and --process-id")
    if coordinator and (replicas or execute_module or len(sources or ()) > 1):
        raise InputError("several processes serve one model, without --replicas or --execute-module")
    options = Options(
        quant=None if quant == "bf16" else quant,
        dtype="bfloat16" if quant == "bf16" else dtype,
        max_batch=max_batch,
        max_context=max_context,
        max_queue=max_queue,
        threads=threads,
        speculate=speculate,
        revision=revision,
        lora=_named_adapters(lora or ()),
        device=device,
        tensor_parallel=tensor_parallel,
    )
    settings = Settings(
        sources=_or_default(sources),
        options=options,
        weights=weights,
        tokenizer=tokenizer,
        execute_module=execute_module,
        tuning=Tuning(None if quant == "q4_0" else quant, threads) if tune else None,
        batch_axes=tuple(batch_axis or ()),
        inputs=tuple(inputs or ()),
        cluster=Cluster(coordinator, processes, process_id) if coordinator else None,
        host=host,
        port=port,
        api_key=api_key,
        allowed_origins=tuple(map(read_origin, allow_origin or ())),
        infer_timeout=infer_timeout,
        drain_timeout=drain_timeout,
        log_level=log_level,
        log_format=log_format,
    )
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # A server has its GPU to itself, and JAX would take 75%.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    if not replicas:
        gc.disable()  # The imports make no garbage, and looking for it takes a tenth of their time.
        from server.serve import serve

        gc.freeze()
        gc.enable()
        serve(settings)
    elif not find_spec("ray"):
        raise InputError("--replicas needs Ray Serve: install hloserve with its `ray` extra")
    else:
        from server.replicas import serve_replicas

        serve_replicas(settings, replicas)


def _or_default(sources: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(sources or [os.environ.get("HLOSERVE_SOURCE") or DEFAULT_SOURCE])


def _named_adapters(options: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, source in (each.partition("=") for each in options):
        if not name or not source:
            raise InputError(f"--lora takes NAME=SOURCE, not {name}{'=' if source else ''}{source}")
        if adapters.setdefault(name, source) is not source:
            raise InputError(f"--lora names {name} twice")
    return adapters


def generate(
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    source: Source = DEFAULT_SOURCE,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, show_default="100")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    weights: WeightsOption = None,
    tokenizer: TokenizerOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    dtype: DtypeOption = None,
    threads: Threads = None,
    device: DeviceOption = None,
    tensor_parallel: TensorParallel = 1,
) -> None:
    """Stream a continuation of a prompt to the terminal."""
    from server.engine.engine import Engine

    with Engine(
        source,
        weights=weights,
        tokenizer=tokenizer,
        quant=quant,
        dtype=dtype,
        threads=threads,
        device=device,
        tensor_parallel=tensor_parallel,
        revision=revision,
        max_batch=1,
    ) as engine:
        for token in engine.stream(
            prompt, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        ):
            print(token.text, end="", flush=True)
    print()


def plan(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE]...", help="The models of one server.", show_default=DEFAULT_SOURCE),
    ] = None,
    weights: WeightsOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = None,
    dtype: DtypeOption = None,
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
    from checkpoints.files import local_path
    from hlo.formats.sources import is_program
    from hlo.verify.source import open_source
    from server.planning import open_checkpoints, plan_ahead

    options = Options(
        quant=quant,
        dtype=dtype,
        device=device,
        tensor_parallel=tensor_parallel,
        max_batch=max_batch,
        max_context=max_context,
    )
    named = _or_default(sources)
    modules = [each for each in named if is_program(local_path(each))] or named[: bool(weights)]
    checkpoints = open_checkpoints([each for each in named if each not in modules], revision, needs_weights=False)
    checkpoints += [open_source(each, weights, revision=revision) for each in modules]
    made = plan_ahead(checkpoints, options, None if device_memory is None else int(device_memory * 1e9))
    typer.echo(json.dumps(made.summary()) if as_json else made.describe())
    if made.shortfall and not as_json:
        typer.echo(f"\nServing would be refused: {made.shortfall}")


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
    from checkpoints.formats.orbax_folder import write_orbax
    from hlo.verify.source import open_source
    from model.weights.formats import FORMATS

    # A failed write is reported in one line. Orbax would add a traceback for each tensor.
    logging.getLogger("absl").disabled = True
    write_orbax(open_source(source, weights, tokenizer, revision), out, FORMATS.get(quant or dtype or ""))
    typer.echo(f"Wrote {out}")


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
    for subcommand in (serve, generate, verify, diff, inspect, run, export, plan, convert):
        app.command()(subcommand)
    return app


def main() -> None:
    command.run(create_cli(), "hloserve")
