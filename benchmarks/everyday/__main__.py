"""Times the cases, and prints the table."""

import os
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.everyday import commands, encoding, generating, tensors
from benchmarks.everyday.case import Setup, measure
from benchmarks.models import DEFAULT_CACHE

GROUPS = {each.__name__: each for part in (commands, generating, encoding, tensors) for each in part.GROUPS}


def main(
    llama_cpp: Annotated[Path, typer.Option(help="The folder of llama.cpp's programs.")],
    groups: Annotated[list[str] | None, typer.Argument(help=f"Some of: {', '.join(GROUPS)}.")] = None,
    module: Annotated[list[Path] | None, typer.Option(help="StableHLO text to inspect, run and check.")] = None,
    dump: Annotated[list[Path] | None, typer.Option(help="A decoder's StableHLO text to verify and diff.")] = None,
    only: Annotated[str, typer.Option(help="A regular expression for the names of the cases.")] = "",
    rounds: int = 9,
    patience: Annotated[float, typer.Option(help="Seconds after which a case starts no further round.")] = 20,
    cache: Path = DEFAULT_CACHE,
) -> None:
    print("| Job | hloserve | Against | Its time | Ratio | Rounds |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HLOSERVE_CACHE"] = f"{scratch}/cache"
        setup = Setup(llama_cpp, cache, Path(scratch), module or [], dump or [])
        for group in groups or GROUPS:
            for case in GROUPS[group](setup):
                if re.search(only, case.name):
                    print(measure(case, rounds, patience), flush=True)


typer.run(main)
