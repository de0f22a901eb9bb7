"""`hloserve serve`."""

import gc
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from hlo.command import USUAL_GC_THRESHOLDS, DeviceOption, TokenizerOption, TuneOption, WeightsOption, option
from hlo.compile.options import Tuning
from hloserve.model import machine
from hloserve.model.errors import InputError
from server import logs
from server.cli.options import (
    DraftOption,
    DtypeOption,
    KvCacheOption,
    MaxBatch,
    MaxContext,
    RevisionOption,
    TensorParallel,
    Threads,
    sources_or_default,
)
from server.engine.options import DEFAULT_SOURCE, Cluster, Options, Quant
from server.launch.settings import Settings, read_keys, read_origin

_KEY_VARIABLE = "HLOSERVE_API_KEY"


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
    chat_template: Annotated[
        Path | None, option("CHAT_TEMPLATE", "A Jinja template in place of the model's own.", metavar="FILE")
    ] = None,
    revision: RevisionOption = None,
    quant: Annotated[Literal[Quant, "bf16"] | None, option("QUANT", "Quantise the matrices.")] = None,
    dtype: DtypeOption = None,
    kv_cache: KvCacheOption = None,
    draft: DraftOption = None,
    lora: Annotated[
        list[str] | None, option("LORA", "Serve this PEFT adapter as the model NAME.", metavar="NAME=SOURCE")
    ] = None,
    lora_folder: Annotated[
        str | None, option("LORA_FOLDER", "Let clients load and unload the adapters in this folder.", metavar="FOLDER")
    ] = None,
    max_batch: MaxBatch = None,
    max_context: MaxContext = None,
    max_queue: Annotated[int, option("MAX_QUEUE", "Requests that may wait; more get a 429.")] = Options.max_queue,
    threads: Threads = None,
    speculate: Annotated[bool, option("SPECULATE", "Guess ahead from the prompt. The output is the same.")] = True,
    model_defaults: Annotated[
        bool, option("MODEL_DEFAULTS", "Take what a request leaves out from generation_config.json or the GGUF.")
    ] = True,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Require this as a bearer token or x-api-key. May be repeated.  [env var: {_KEY_VARIABLE}]",
            metavar="KEY",
        ),
    ] = None,
    share_cache_across_users: Annotated[
        bool, option("SHARE_CACHE_ACROSS_USERS", "Let all users of a key share the prefix cache.")
    ] = False,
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
    if coordinator and (replicas or execute_module or draft or len(sources or ()) > 1):
        raise InputError("several processes serve one model, without --replicas, --execute-module or --draft")
    if lora_folder is not None and (coordinator or replicas):
        raise InputError("--lora-folder is for one process: a request to load an adapter would not reach the others")
    options = Options(
        quant=None if quant == "bf16" else quant,
        dtype="bfloat16" if quant == "bf16" else dtype,
        max_batch=max_batch,
        max_context=max_context,
        max_queue=max_queue,
        threads=threads,
        speculate=speculate,
        model_defaults=model_defaults,
        revision=revision,
        lora=_named_adapters(lora or ()),
        kv_cache=kv_cache,
        draft=draft,
        device=device,
        tensor_parallel=tensor_parallel,
    )
    settings = Settings(
        sources=sources_or_default(sources),
        options=options,
        weights=weights,
        tokenizer=tokenizer,
        chat_template=_read_template(chat_template) if chat_template else None,
        lora_folder=lora_folder,
        execute_module=execute_module,
        tuning=Tuning(quant, threads) if tune else None,
        batch_axes=tuple(batch_axis or ()),
        inputs=tuple(inputs or ()),
        cluster=Cluster(coordinator, processes, process_id) if coordinator else None,
        host=host,
        port=port,
        api_key=_key_lines(api_key),
        share_cache_across_users=share_cache_across_users,
        allowed_origins=tuple(map(read_origin, allow_origin or ())),
        infer_timeout=infer_timeout,
        drain_timeout=drain_timeout,
        log_level=log_level,
        log_format=log_format,
    )
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # A server has its GPU to itself, and JAX would take 75%.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    if not replicas:
        machine.share_one_heap()  # Before the imports, which start threads.
        from server.launch.http import serve

        gc.freeze()
        gc.set_threshold(*USUAL_GC_THRESHOLDS)  # A request's garbage may hold large tensors.
        serve(settings)
    elif not find_spec("ray"):
        raise InputError("--replicas needs Ray Serve: install hloserve with its `ray` extra")
    else:
        from server.launch.replicas import serve_replicas

        gc.set_threshold(*USUAL_GC_THRESHOLDS)
        serve_replicas(settings, replicas)


def _read_template(file: Path) -> str:
    from hloserve.checkpoints.chat_template import read_template

    return read_template(file)


def _key_lines(options: Sequence[str] | None) -> str | None:
    """The keys of the options, or else of the environment, one on each line.

    Typer does not read the variable, since it would take an empty one for unset, and would split a key at its spaces.
    """
    if not options and _KEY_VARIABLE not in os.environ:
        return None
    return "\n".join(key for text in options or [os.environ[_KEY_VARIABLE]] for key in read_keys(text))


def _named_adapters(options: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, source in (each.partition("=") for each in options):
        if not name or not source:
            raise InputError(f"--lora takes NAME=SOURCE, not {name}{'=' if source else ''}{source}")
        if adapters.setdefault(name, source) is not source:
            raise InputError(f"--lora names {name} twice")
    return adapters
