"""Random edits of modules that are not Llamas, judged by running both modules whole in float64.

    python -m tests.hlo.diff_mutations COUNT [FIRST_SEED] --modules MODULE=SHARE ...

prints the tally that the docs give. A module is a file or a bundle, and its share is how often it is picked.
"""

import argparse
import json
import random
import re
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jaxlib.mlir.dialects import stablehlo

from hlo.diff.differ import diff
from hlo.formats.program import Weight
from hlo.formats.read import parse_module
from hlo.formats.sources import open_program
from tests.hlo.mutations import KINDS, mutate

CONSTANT = re.compile(r"(%\w+) = (?:stablehlo|arith)\.constant (dense<.*>) : tensor<((?:\d+x)*)(f32|bf16|f16)>")
ANNOTATION = re.compile(r"stablehlo\.custom_call @tt\.mark_argument\((%\w+)\).* : (.*)")


class Subject(NamedTuple):
    path: Path
    text: str  # As MLIR prints it, an operation to a line.
    draws: list  # Arguments for the runs in float64.


def draw(type, rng, limit):
    """Made without the probes of `diff`. Vectors are positive, since some are variances."""
    if type == ((), bool):
        return np.array(True)  # A flag that a mask is built from.
    if not type.is_float:
        return rng.integers(0, limit, type.shape).astype(type.dtype)
    if sum(size > 1 for size in type.shape) < 2:
        return rng.uniform(0.1, 1, type.shape)
    is_input = len(type.shape) > 2 and max(type.shape[-2:]) > 32
    return rng.standard_normal(type.shape) / (1 if is_input else (type.size / type.shape[0]) ** 0.5)


@cache
def subject(path):
    function = open_program(path).function()
    module, arguments = function.lower(types := function.example())
    text = ANNOTATION.sub(r"stablehlo.convert \1 : \2", str(module.parsed)).replace(f"@{function.name}(", "@main(")
    text = text if path.is_file() else str(module.parsed)
    rng = np.random.default_rng(0)
    own = {each: each.read() for each in arguments if isinstance(each, Weight)}
    own = {each: array.astype(np.float64) if each.type.is_float else array for each, array in own.items()}
    # Indices below 2 are in range of any table, and make a mask with holes.
    draws = [[own[each] if each in own else draw(types[each], rng, 2) for each in arguments] for _ in range(2)]
    return Subject(path, text, draws)


def run_in_float64(text, draws):
    """Constants keep the values that their own types give them."""
    lines = []
    for line in text.split("\n"):
        if found := CONSTANT.search(line):
            name, value, shape, type = found.groups()
            narrow = f"tensor<{shape}{type}>"
            lines.append(f"{name}_n = stablehlo.constant {value} : {narrow}")
            lines.append(f"{name} = stablehlo.convert {name}_n : ({narrow}) -> tensor<{shape}f64>")
        else:
            lines.append(
                re.sub(r"(?:f32|bf16|f16)>", "f64>", re.sub(r" \{(?:tt|result_layout)[^{}]*(\{[^}]*\}\")?\}", "", line))
            )
    device, options = jax.devices("cpu")[0], get_compile_options(1, 1)
    options.env_option_overrides = [("xla_backend_optimization_level", 0)]
    program = device.client.compile_and_load("\n".join(lines), [device], options)
    with jax.enable_x64(True):
        outputs = [program.execute(list(map(jax.device_put, arrays))) for arrays in draws]
        return np.concatenate([np.ravel(output).astype(np.float64) for each in outputs for output in each])


@cache
def expected(path):
    return run_in_float64(subject(path).text, subject(path).draws)


def save(path, text, place):
    """As the original is: a file, or a bundle with its weights."""
    if path.is_file():
        place.write_text(text)
        return place
    (place / "functions").mkdir(parents=True)
    for name in ("data", "constants", "functions/forward.meta"):
        (place / name).symlink_to((path / name).absolute())
    (place / "functions/forward.bytecode").write_bytes(stablehlo.serialize_portable_artifact_str(text, "1.8.0"))
    return place


class Judgement(NamedTuple):
    module: str
    kind: str
    line: int
    changed: bool
    verdict: str
    distance: int | None  # Of the reported line from the edit.

    @property
    def agrees(self):
        return self.verdict == ("different" if self.changed else "same")


def judge(seed, shares):
    rng, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    (path,) = rng.choices(list(shares), list(shares.values()))
    original = subject(path).text
    text, first = mutate(original, kind, rng)
    last = first + text.count("\n") - original.count("\n")
    parse_module(text)
    scale = np.abs(expected(path)).mean()
    changed = not np.allclose(run_in_float64(text, subject(path).draws), expected(path), rtol=0, atol=1e-13 * scale)
    with tempfile.TemporaryDirectory() as folder:
        report = diff(save(path, original, Path(folder, "left")), save(path, text, Path(folder, "right")))
    line = report.first_difference and report.first_difference.right_line
    return Judgement(path.name, kind, first, changed, report.verdict, line and max(first - line, line - last, 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--modules", nargs="+", required=True)
    options = parser.parse_args()
    shares = {Path(path): float(share) for path, _, share in (each.rpartition("=") for each in options.modules)}
    tally, distances = Counter(), []
    for seed in range(options.first, options.first + options.count):
        result = judge(seed, shares)
        print(seed, json.dumps(result), "" if result.agrees else "DISAGREES", flush=True)
        tally[result.kind, "changed" if result.changed else "same", result.verdict] += 1
        distances += [] if result.distance is None else [result.distance]
    for key, number in sorted(tally.items()):
        print(*key, number, sep="\t")
    print(f"reported within 2 lines of the edit: {sum(each <= 2 for each in distances)} of {len(distances)}")
