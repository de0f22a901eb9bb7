"""The runtimes that race on text: how each is started, asked for a batch, and scored against the reference."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol
from unittest import mock

import numpy as np

from benchmarks import servers
from benchmarks.models import HUB_IDS, RANDOM
from benchmarks.reference import CONTEXT, Reference
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.paging import pages_for
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.engine.scheduling.scheduler import Chunk
from server.engine.scheduling.scheduler import Sequence as TokenSequence
from server.engine.startup.start import start_runner


class Size(NamedTuple):
    threads: int
    clients: int
    context: int


class Running(Protocol):
    def time_batch(self, prompts: Sequence[Sequence[int]], tokens: int) -> float: ...

    def peak_bytes(self) -> int: ...


class Runtime(Protocol):
    """A `file` is a GGUF file of benchmarks.models, whose name tells its model and format."""

    name: str

    def start(self, file: Path, size: Size) -> contextlib.AbstractContextManager[Running]: ...

    def divergence(self, file: Path, reference: Reference) -> float: ...


@dataclass(frozen=True)
class Hloserve:
    name: str = "hloserve"
    instruction_set: str = ""  # If empty, the one that it chooses.

    @contextlib.contextmanager
    def start(self, file: Path, size: Size) -> Iterator[Running]:
        sizes = "--threads", size.threads, "--max-batch", size.clients, "--max-context", size.context
        name, _, format = file.stem.partition("-")
        traced = {"gpt2": [HUB_IDS["gpt2"]]} | {each: [file.with_name(each), "--execute-module"] for each in RANDOM}
        source = [*traced[name], "--quant", format] if name in traced else [file]
        with contextlib.ExitStack() as stack:
            with self._environment():
                server = stack.enter_context(servers.hloserve(*source, *sizes, "--no-speculate"))
            yield server

    def _environment(self) -> contextlib.AbstractContextManager:
        chosen = {"HLOSERVE_INSTRUCTION_SET": self.instruction_set} if self.instruction_set else {}
        return mock.patch.dict(os.environ, chosen)

    def divergence(self, file: Path, reference: Reference) -> float:
        step = 64
        options = Options(max_batch=step, max_context=CONTEXT)
        with self._environment():
            runner = start_runner(open_checkpoint(file), options, find_peers(options))
        sequence, logits = TokenSequence([], pages=list(range(pages_for(CONTEXT)))), []
        for tokens in reference.tokens.tolist():
            chunks = (Chunk(sequence, at, tokens[at : at + step], step) for at in range(0, CONTEXT, step))
            logits.append(np.concatenate([np.array(runner.launch([chunk]).logits[:step]) for chunk in chunks]))
        return reference.divergence(np.stack(logits))


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    name: str = "llama.cpp"
    flags: tuple[str, ...] = ()

    def start(self, file: Path, size: Size) -> contextlib.AbstractContextManager[Running]:
        return servers.llama_server(self.programs, file, *size, *self.flags)

    def divergence(self, file: Path, reference: Reference) -> float:
        with tempfile.NamedTemporaryFile() as base:
            reference.write_for_llama_cpp(Path(base.name))
            options = "--model", file, "--ctx-size", str(CONTEXT), "--kl-divergence-base", base.name, "--kl-divergence"
            command = [self.programs / "llama-perplexity", *options, *self.flags]
            report = subprocess.run(command, check=True, capture_output=True, text=True)
        return float(re.findall(r"Mean\s+KLD\s*:\s*(\S+)", report.stdout + report.stderr)[0])


def ik_llama_cpp(programs: Path) -> LlamaCpp:
    """It repacks the weights and merges q, k and v. Its flash attention aborts on prompts of random tokens."""
    return LlamaCpp(programs, "ik_llama.cpp", ("-rtr", "-mqkv", "-fa", "off"))


@dataclass(frozen=True)
class Library:
    """A peer that is called without HTTP, by the script of its name. It quantises the model itself, to as many bits."""

    name: str
    python: Path
    formats: Mapping[int, str]  # Its own, by the bits of a weight.

    def takes(self, file: Path) -> bool:
        return _bits(file) in self.formats

    @contextlib.contextmanager
    def start(self, file: Path, size: Size) -> Iterator[Running]:
        command = self._command("serve", self.export(file), size.threads)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            if "ready\n" not in iter(process.stdout.readline, ""):
                raise RuntimeError(f"{self.name} did not start")
            yield _RunningLibrary(process)

    def divergence(self, file: Path, reference: Reference) -> float:
        with tempfile.TemporaryDirectory() as folder:
            tokens, logits = Path(folder, "tokens.npy"), Path(folder, "logits.npy")
            np.save(tokens, reference.tokens)
            subprocess.run(self._command("logits", self.export(file), tokens, logits), check=True)
            return reference.divergence(np.load(logits))

    def export(self, file: Path) -> Path:
        """The folder of its own form of the model, which is made once."""
        size, own_format = file.stem.partition("-")[0], self.formats[_bits(file)]
        folder = file.with_name(f"{size}-{self.name.lower()}-{own_format}")
        if not folder.exists():
            partial = folder.with_name("partial")
            subprocess.run(self._command("export", HUB_IDS[size], own_format, partial), check=True)
            partial.rename(folder)
        return folder

    def _command(self, *arguments: object) -> list[str]:
        script = Path(__file__).with_name(f"{self.name.lower()}_peer.py")
        return list(map(str, [self.python, "-P", script, *arguments]))


def open_vino(python: Path) -> Library:
    """OpenVINO GenAI's continuous batching."""
    return Library("OpenVINO", python, {4: "int4", 8: "int8", 16: "fp16"})


def c_translate2(python: Path) -> Library:
    """It runs one batch at a time, and has no 4-bit weights on a CPU."""
    return Library("CTranslate2", python, {8: "int8", 16: "float32"})


def _bits(file: Path) -> int:
    return int(re.findall(r"\d+", file.stem.partition("-")[2])[0])


@dataclass(frozen=True)
class _RunningLibrary:
    process: subprocess.Popen

    def time_batch(self, prompts: Sequence[Sequence[int]], tokens: int) -> float:
        request = {"prompts": prompts, "max_new_tokens": tokens, **servers.SAMPLING}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def peak_bytes(self) -> int:
        return servers.peak_bytes(self.process)
