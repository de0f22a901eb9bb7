"""Serves each bundle that `benchmarks.architectures` has left in a folder, and compares its tokens with PyTorch's.

The server's own comparison with the module is left out, so that it cannot hide a step that was derived wrongly.
A run over every architecture writes the results of both commands into the manual, as one table.
"""

import json
import re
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
from tests.hlo.exporters.small_models import MODEL_TYPES

TOLERANCE = 1e-3  # Of a log-probability.
OPTIONS = Options(dtype="float32", max_batch=3, max_context=128, threads=1, speculate=False)
PAGE = Path(__file__).parents[1] / "docs" / "exporting.md"
MARKERS = ("<!-- architectures -->\n", "<!-- /architectures -->")
ROWS = {
    "right": "Exported, and served rightly with a cache",
    "wrong": "Wrong",
    "crashed": "Crashed",
    "no step": "Exported rightly, but with no step, so it runs whole",
    "failed its check": "Refused: the export failed its check",
    "refused": "Refused",
    "no model": "Not built: the command cannot make a small model",
}
# A refusal's own message names lines and sizes, so its row is found by a phrase.
REASONS = {
    "not causal": "not causal",
    "depends on a tensor's values": "data-dependent|values of a tensor",
    "loops or branches on the length": "branches on the sizes|Constraints violated",
}

Verdicts = dict[str, tuple[str, str]]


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


def table(verdicts: Verdicts) -> str:
    """A row for each result, and for each reason to refuse. The row for wrong ones is there even if it is empty."""
    rows: dict[str, list[str]] = defaultdict(list)
    for verdict, title in ROWS.items():
        if verdict in ("right", "wrong"):
            rows[title] = []
        for name, (found, detail) in sorted(verdicts.items()):
            if found == verdict:
                rows[f"{title}: {reason_of(detail)}" if verdict == "refused" else title].append(f"`{name}`")
    lines = [f"| {title} | {len(names)} | {', '.join(names)} |" for title, names in rows.items()]
    errors = [float(detail) for verdict, detail in verdicts.values() if verdict == "right"]
    largest = f"; the largest error of those that are right is {max(errors):.1e}" if errors else ""
    summary = f"That is {len(verdicts)} in all{largest}."
    return "\n".join(["| Result | Count | Which |", "|---|---|---|", *lines, "", summary, ""])


def reason_of(message: str) -> str:
    own = " ".join(message.split()).replace("|", "\\|")
    return next((reason for reason, phrase in REASONS.items() if re.search(phrase, message)), own)


def write_between_markers(page: Path, text: str) -> None:
    before, opening, rest = page.read_text().partition(MARKERS[0])
    _, closing, after = rest.partition(MARKERS[1])
    if not closing:
        raise SystemExit(f"{page} lacks the markers {MARKERS[0].strip()} and {MARKERS[1]}")
    page.write_text(before + opening + text + closing + after)


def main(
    folder: Path, model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None
) -> None:
    exported: Verdicts = json.loads((folder / "verdicts.json").read_text())
    if unknown := sorted(set(model_types or ()) - set(exported)):
        raise typer.BadParameter(f"{folder} has no verdict on {', '.join(unknown)}")
    verdicts = {name: exported[name] for name in model_types or exported}
    for name in [name for name, (verdict, _) in verdicts.items() if verdict == "right"]:
        try:
            verdicts[name] = judge(folder / name)
        except Exception as error:
            verdicts[name] = "crashed", f"{type(error).__name__}: {error!s:.300}"
        print(f"{name:28}", *verdicts[name], sep="  ", flush=True)
    print(f"\n{table(verdicts)}")
    if missing := set(MODEL_TYPES) - set(verdicts):
        print(f"{PAGE} is left as it is, since this run lacks {len(missing)} of the architectures.")
    else:
        write_between_markers(PAGE, table(verdicts))
        print(f"Wrote that into {PAGE}.")


if __name__ == "__main__":
    typer.run(main)
