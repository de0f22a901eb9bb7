"""Times the step that is derived from a model's export beside the family's own step for the same checkpoint."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.steps import BATCH, STEPS, StepKind, seconds, step_of
from hlo.formats.sources import open_program
from hloserve.checkpoints.sources import open_checkpoint
from server.engine.options import Options
from server.engine.runners.peers import find_peers
from server.engine.startup.module_source import ModuleSource
from server.engine.startup.start import start_runner

CONTEXT = 1024
KINDS = {name: STEPS[name] for name in ("prefill", "decode-8", "decode-1")} | {"at 1,000": StepKind(1, 1, 1000)}


def main(
    checkpoint: str,
    module: Annotated[Path, typer.Argument(help=f"Its export, for at least {CONTEXT} tokens.")],
    rounds: int = 15,
) -> None:
    print(f"| Weights | {' | '.join(KINDS)} | Planned memory |\n" + "|---" * (2 + len(KINDS)) + "|")
    derived = ModuleSource(open_program(module), Options(max_context=CONTEXT), is_forced=True).derived(None)
    for name, choice in (("float32", "dtype"), ("q8_0", "quant"), ("q4_0", "quant")):
        options = Options(max_batch=BATCH, max_context=CONTEXT, **{choice: name})  # type: ignore[arg-type]
        runners = [start_runner(each, options, find_peers(options)) for each in (open_checkpoint(checkpoint), derived)]
        cells = []
        for kind in KINDS.values():
            steps = [step_of(runner, kind) for runner in runners]
            times = [[min(seconds(step) for _ in range(2)) for step in steps] for _ in range(rounds)]
            family, graph = map(statistics.median, zip(*times, strict=True))
            cells.append(f"{family / graph:.2f}")
        memory = runners[1].plan.total_bytes / runners[0].plan.total_bytes
        print(f"| {name} | {' | '.join(cells)} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
