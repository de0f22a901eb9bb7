"""Exports a small random model of each causal architecture in transformers, and compares its bundle with PyTorch.

Each leaves OUT/NAME, the bundle, and OUT/NAME.json, with prompts and PyTorch's greedy tokens and log-probabilities.
OUT/verdicts.json collects the results of all runs.
"""

import gc
import json
import multiprocessing
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import transformers
import typer

import hlo
from hlo.export.checked import CheckFailedError
from hlo.export.pytorch.language_model import trace_language_model  # noqa: F401 (imported once, for all processes)
from hlo.export.transformers_model import export_language_model
from hloserve.model.errors import InputError
from tests.hlo.exporters.small_models import MODEL_TYPES, VOCABULARY, greedy, small_config, small_model

PROMPT_LENGTHS = (3, 20, 72)
TOLERANCE = 1e-3  # Of a log-probability.


def judge(model_type: str, out: Path) -> tuple[str, str]:
    """The verdict on one architecture, and its reason or its largest error."""
    with tempfile.TemporaryDirectory() as checkpoint:
        try:
            model = small_model(model_type)
            prompts = [torch.randint(10, VOCABULARY, (length,)).tolist() for length in PROMPT_LENGTHS]
            expected = [greedy(model, prompt) for prompt in prompts]
            model.save_pretrained(checkpoint)
            if (
                model.config.model_type not in MODEL_TYPES
            ):  # It is the text part, which loads only as part of the whole.
                small_config(model_type).save_pretrained(checkpoint)
        except Exception as error:
            return "no model", f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        shutil.rmtree(out / model_type, ignore_errors=True)
        try:
            export_language_model(checkpoint, out / model_type)
        except InputError as error:
            verdict = "failed its check" if isinstance(error.__cause__, CheckFailedError) else "refused"
            return verdict, str(error).removeprefix(f"{checkpoint}: ")
    (out / f"{model_type}.json").write_text(json.dumps(expected))
    error = largest_error(out / model_type, expected)
    return "right" if error <= TOLERANCE else "wrong", f"{error:.1e}"


def largest_error(bundle: Path, expected: list[dict]) -> float:
    """Runs the texts as one padded batch, of a size that the export's own check did not run."""
    texts = [each["prompt"] + each["tokens"] for each in expected]
    tokens = np.array([text + [5] * (max(map(len, texts)) - len(text)) for text in texts])
    scores = torch.from_numpy(hlo.load(bundle, tune=False)(tokens)[0]).log_softmax(-1)
    errors = []
    for row, each in zip(scores, expected, strict=True):
        steps = row[len(each["prompt"]) - 1 :][: len(each["tokens"])]
        for ours in (steps.max(-1).values, steps[range(len(steps)), each["tokens"]]):
            errors.append((ours - torch.tensor(each["logprobs"])).abs().nan_to_num(torch.inf).max().item())
    return max(errors)


def main(out: Path, model_types: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    out.mkdir(parents=True, exist_ok=True)
    record = out / "verdicts.json"
    verdicts = json.loads(record.read_text()) if record.exists() else {}
    gc.freeze()  # Or each fork would copy all of this process as it collects garbage.
    for model_type in model_types or MODEL_TYPES:
        # A fork need not import PyTorch again, and takes its memory and any crash with it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                verdicts[model_type] = process.submit(judge, model_type, out).result()
            except Exception as error:
                verdicts[model_type] = "crashed", f"{type(error).__name__}: {error!s:.300}"
        print(f"{model_type:28}", *verdicts[model_type], sep="  ", flush=True)
        record.write_text(json.dumps(verdicts, indent=1, sort_keys=True))
    gc.unfreeze()
    print(", ".join(f"{count} {name}" for name, count in Counter(each for each, _ in verdicts.values()).most_common()))


if __name__ == "__main__":
    typer.run(main)
