"""The commands, each as a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import servers
from benchmarks.everyday.case import Case, Setup
from benchmarks.models import HUB_IDS
from hloserve.model.machine import usable_threads

_OUT = "OUT"  # Stands for a path at which there is nothing yet.
_CLIENTS, _CONTEXT = 8, 256


@contextlib.contextmanager
def _empty_cache(setup: Setup) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(dir=setup.scratch) as folder,
        mock.patch.dict(os.environ, HLOSERVE_CACHE=f"{folder}/cache"),
    ):
        yield Path(folder)


def _call(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command} exited with {result.returncode}: {(result.stdout + result.stderr)[-2000:]!r}")


def _python(setup: Setup, *arguments: object) -> Callable[[int], None]:
    """A program that finds the disk cache empty in each round."""

    def run(_: int) -> None:
        with _empty_cache(setup) as folder:
            _call(sys.executable, *(folder / "out" if each == _OUT else each for each in arguments))

    return run


def _case(setup: Setup, name: str, arguments: list[object], against: str, floor: list[object]) -> Case:
    ours = _python(setup, "-m", "server.cli", *arguments)
    return Case(name, ours, against, _python(setup, "-P", Path(__file__).with_name("floors.py"), *floor))


def starts(setup: Setup) -> Iterator[Case]:
    """Until the first token, since a server that maps its weights may be ready before it has read them."""

    def answer(start: Callable[[], contextlib.AbstractContextManager[servers.Server]], _: int) -> None:
        with start() as server:
            server.complete([1000], 1)

    def from_nothing(side: Callable[[int], None], round: int) -> None:
        with _empty_cache(setup):
            side(round)

    for name in ("135M-q4_0", "1.7B-q4_0"):
        file = setup.gguf(name)
        ours = partial(answer, partial(servers.hloserve, file, "--max-batch", _CLIENTS, "--max-context", _CONTEXT))
        sizes = usable_threads(), _CLIENTS, _CONTEXT
        theirs = partial(answer, partial(servers.llama_server, setup.llama_cpp, file, *sizes))
        ours(0)
        yield Case(f"`serve`, first start, {name}", partial(from_nothing, ours), "llama-server", theirs)
        yield Case(f"`serve`, later start, {name}", ours, "llama-server", theirs)

        prompt, peer = ("--prompt", "Once upon a time"), setup.llama_cpp / "llama-completion"
        own = partial(_call, sys.executable, "-m", "server.cli", "generate", file, *prompt, "--max-new-tokens", 64)
        other = partial(_call, peer, "--model", file, *prompt, "--predict", 64, "--temp", 0, "-no-cnv")
        own()
        yield Case(f"`generate`, 64 tokens, {name}", lambda _, run=own: run(), peer.name, lambda _, run=other: run())


def checkpoints(setup: Setup) -> Iterator[Case]:
    case = partial(_case, setup)
    yield case("`cache`", ["cache"], "Starting JAX", ["devices"])
    for size in ("135M", "1.7B"):
        source = HUB_IDS[size]
        yield case(f"`plan`, {size}", ["plan", source], "Starting JAX", ["devices"])
        yield case(f"`convert`, {size}", ["convert", source, _OUT], "Orbax alone", ["convert", source, _OUT])
    for source in ("EleutherAI/pythia-70m", HUB_IDS["gpt2"]):
        name = f"`export`, {source.partition('/')[2]}"
        yield case(name, ["export", source, _OUT], "`torch.export`", ["export", source, _OUT])


def modules(setup: Setup) -> Iterator[Case]:
    case = partial(_case, setup)
    for file in setup.modules:
        yield case(f"`inspect`, {file.stem}", ["inspect", file], "XLA compiling it", ["build", file])
        yield case(f"`run`, {file.stem}", ["run", file, "--random-inputs"], "XLA alone", ["run", file])
        checked = ["check", file, "--backend", "tuned"]
        yield case(f"`check --backend tuned`, {file.stem}", checked, "XLA alone", ["run", file])
    for file in setup.dumps:
        yield case(f"`verify`, {file.stem}", ["verify", file], "XLA compiling it", ["build", file])
        yield case(f"`diff` with itself, {file.stem}", ["diff", file, file], "Parsing both", ["parse", file, file])


GROUPS = starts, checkpoints, modules
