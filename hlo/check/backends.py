"""The backends that can run a case. Each run has a process of its own, so that a crash is a result like another."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import numpy as np

from hlo.compile.options import Tuning
from hlo.formats.in_memory import open_in_memory
from hlo.formats.program import Weight
from hlo.ir.workarounds import WORKAROUNDS
from hlo.ir.xla import first_line
from hlo.run.model import load_model
from hloserve.model.devices import find_devices, platform_of

TUNED, IREE = "tuned", "iree"
_XLA = "xla:"

_processes = multiprocessing.get_context("forkserver")  # A fork of this process would inherit XLA's threads.
_processes.set_forkserver_preload([__name__])


class Job(NamedTuple):
    text: str
    arrays: Sequence[np.ndarray]
    weights: Collection[int]
    has_workarounds: bool


class Run(NamedTuple):
    """What a backend made of a job: its outputs, or else why there are none."""

    outputs: Any = None
    refusal: str | None = None
    crash: str | None = None


def find_backends(timeout: float) -> list[str]:
    platforms = _isolated(_platforms, (), timeout).outputs or ["cpu"]
    return [TUNED, *(_XLA + each for each in platforms), *([IREE] if _has_iree() else [])]


def run_on(backend: str, job: Job, timeout: float) -> Run:
    return _isolated(_run_on_iree if backend == IREE else _run_here, (backend, job), timeout)


def xla_platform(backend: str) -> str | None:
    return backend.removeprefix(_XLA) if backend.startswith(_XLA) else None


def _has_iree() -> bool:
    return bool(find_spec("iree") and find_spec("iree.compiler") and find_spec("iree.runtime"))


def _platforms() -> list[str]:
    return sorted({"cpu", *map(platform_of, jax.local_devices())})


def _run_here(backend: str, job: Job) -> list[np.ndarray]:
    os.environ["HLOSERVE_CACHE"] = ""
    if not job.has_workarounds:
        WORKAROUNDS.clear()
    program, arrays = open_in_memory(job.text), {f"input_{index}": each for index, each in enumerate(job.arrays)}
    weights = {name: Weight.of(arrays.pop(name)) for name in (f"input_{index}" for index in job.weights)}
    program = program.with_function(program.function().with_defaults(weights))
    device = find_devices(xla_platform(backend) or "cpu")[0]
    model = load_model(program, device, tuning=Tuning() if backend == TUNED else None)
    return list(map(np.asarray, model(arrays).outputs.values()))


def _run_on_iree(backend: str, job: Job) -> list[np.ndarray]:
    import iree.compiler
    import iree.runtime

    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
    code = iree.compiler.compile_str(job.text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags)
    results = iree.runtime.load_vm_flatbuffer(code, driver="local-sync").main(*job.arrays)
    return [np.array(each) for each in (results if isinstance(results, tuple | list) else [results])]


def _isolated(function: Callable[..., Any], arguments: Sequence[Any], timeout: float) -> Run:
    ours, theirs = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_answer, args=(theirs, function, arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(timeout) else Run(crash=f"it had not ended after {timeout:g} s")
    except EOFError:
        process.join()
        status = process.exitcode or 0
        return Run(crash=f"it died of {signal.Signals(-status).name}" if status < 0 else f"it exited with {status}")
    finally:
        process.kill()
        process.join()
        ours.close()


def _answer(connection: Connection, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    try:
        run = Run(function(*arguments))
    except Exception as error:  # Each backend has errors of its own for what it does not support.
        run = Run(refusal=first_line(error))
    connection.send(run)
