"""What all commands share: their common options, their logging, and how they report bad input."""

import atexit
import gc
import logging
import math
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hloserve.checkpoints.files import local_path
from hloserve.checkpoints.writing import replacing
from hloserve.model.errors import InputError
from hloserve.model.machine import out_of_memory

EXIT_ERROR = 2
USUAL_GC_THRESHOLDS = gc.get_threshold()
# The imports and a graph are a million objects that all stay in use, and the collector would search them many times.
_ALLOCATIONS_BEFORE_COLLECTING = 100_000

Dtype = Literal["float32", "bfloat16", "float16"]
Platform = Literal["cpu", "cuda", "tpu"]


def option(variable: str, help: str, **settings: Any) -> Any:
    """An option that can also be set by the environment variable HLOSERVE_`variable`."""
    return typer.Option(help=help, envvar=f"HLOSERVE_{variable}", **settings)


DeviceOption = Annotated[Platform | None, option("DEVICE", "What to run on.", show_default="an accelerator, if any")]
WeightsOption = Annotated[str | None, option("WEIGHTS", "The checkpoint for a dump that has none.", metavar="SOURCE")]
TokenizerOption = Annotated[str | None, option("TOKENIZER", "Take the tokenizer from here.", metavar="SOURCE")]
ModuleArgument = Annotated[
    Path, typer.Argument(help="StableHLO as text or bytecode, a jax.export file, a bundle, or a Core ML model.")
]
InputsOption = Annotated[Path | None, typer.Option(metavar="IN.npz", help="Arrays named input_0, input_1, ...")]
FunctionOption = Annotated[str | None, typer.Option(metavar="NAME", help="Take this one of several functions.")]
TuneOption = Annotated[bool, option("TUNE", "Rewrite modules to use the tuned kernels, once they compare as equal.")]
ReduceOption = Annotated[Path | None, typer.Option(metavar="OUT", help="Write the smallest case with the fault.")]
RtolOption = Annotated[float | None, typer.Option(help="The difference allowed, as a share of an output's size.")]
AtolOption = Annotated[float | None, typer.Option(help="The difference allowed beyond that.")]


def new_app(help: str | None = None) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(
        help=help,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut off the names of variables in a narrow terminal.
        context_settings=settings,
    )


def run(app: typer.Typer, name: str) -> None:
    """Runs a command. Bad input, or a lack of memory, ends in one line on standard error, and exit status 2."""
    logger = logging.getLogger("hloserve")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # A KeyboardInterrupt would wait for XLA, get lost in JAX's garbage collection, or crash its import.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(_ALLOCATIONS_BEFORE_COLLECTING)
    atexit.register(gc.freeze)  # Collecting JAX's objects on the way out takes a tenth of a short command's time.
    try:
        app(prog_name=name)
    except BaseException as error:  # A panic of a library in Rust is no Exception.
        if not (shortage := out_of_memory(error)) and not isinstance(error, InputError):
            raise
        logger.error("error: %s", shortage or error)
        sys.exit(EXIT_ERROR)


def refuse_overwriting(out: Path | None, *inputs: Path | None) -> None:
    """Raises InputError if `out` is one of the inputs, or lies in an input that is a folder."""
    if not out or not (out := local_path(out)).exists():
        return
    for given in map(local_path, filter(None, inputs)):
        if given.exists() and any(map(given.samefile, (out, *out.resolve().parents))):
            raise InputError(f"{out} is an input, and will not be overwritten")


def require_new_folder(out: Path | None) -> None:
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and will not be overwritten")


def check_tolerances(*tolerances: float | None) -> None:
    if not all(each is None or 0 <= each < math.inf for each in tolerances):
        raise InputError("a tolerance must be a finite number, and not negative")


def json_safe(record: Any) -> Any:
    """The record with each infinity as 1e308, since JSON has none. An error is infinite where one side is NaN."""
    if isinstance(record, dict):
        return {key: json_safe(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return list(map(json_safe, record))
    return 1e308 if record == math.inf else record


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
