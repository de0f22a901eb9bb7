"""Serves each bundle that `benchmarks.architectures` has left in a folder, and compares its tokens with PyTorch's.

The server's own comparison with the module is left out, so that it cannot hide a step that was derived wrongly.
"""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from hlo.formats.sources import open_program
from hloserve.model.errors import InputError
from server import Engine
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.engine.startup.module_source import ModuleSource
from server.engine.startup.start import start_runner

TOLERANCE = 1e-3  # Of a log-probability.
OPTIONS = Options(dtype="float32", max_batch=3, max_context=128, threads=1, speculate=False)


def judge(bundle: Path) -> tuple[str, str]:
    """The verdict on one architecture, and its reason or its largest error."""
    expected = json.loads(bundle.with_name(f"{bundle.name}.json").read_text())
    try:
        model = ModuleSource(open_program(bundle), OPTIONS, is_forced=True).derived(None)
    except InputError as error:
        return "no step", str(error)
    runner = start_runner(model, OPTIONS, find_peers(OPTIONS))
    with Engine.around(runner, model.name, model.tokenizer, OPTIONS) as engine, ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(engine.generate, each["prompt"], max_new_tokens=len(each["tokens"]), ignore_eos=True)
            for each in expected
        ]
        found = [job.result() for job in jobs]
    pairs = list(zip(found, expected, strict=True))
    worst = np.max(
        [np.abs(np.array([x.logprob for x in ours.tokens]) - each["logprobs"]).max() for ours, each in pairs]
    )
    is_right = worst <= TOLERANCE and all(ours.token_ids == each["tokens"] for ours, each in pairs)
    return "right" if is_right else "wrong", f"{worst:.1e}"


def main(
    folder: Path, model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None
) -> None:
    exported = json.loads((folder / "verdicts.json").read_text())
    by_verdict = defaultdict(list)
    for name in model_types or [name for name, (verdict, _) in exported.items() if verdict == "right"]:
        try:
            verdict, detail = judge(folder / name)
        except Exception as error:
            verdict, detail = "crashed", f"{type(error).__name__}: {error!s:.300}"
        print(f"{name:28}", verdict, detail, sep="  ", flush=True)
        by_verdict[verdict].append(f"`{name}`")
    print("\n| Result | Count | Which |\n|---|---|---|")
    for verdict, names in by_verdict.items():
        print(f"| {verdict.capitalize()} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    typer.run(main)
