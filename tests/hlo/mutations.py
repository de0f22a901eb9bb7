"""Random edits of small exports, judged by running both modules whole in float64.

    python -m tests.hlo.mutations COUNT [FIRST_SEED]

prints the tally that the docs give.
"""

import lzma
import random
import re
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_compile_options

from hlo.verify import flax_model
from hlo.verify.compare.against import check_same_model
from hlo.verify.compare.stages import Reference
from hlo.verify.finding import MismatchError
from hlo.verify.verifier import verify_file

DUMPS = Path(__file__).parent / "dumps"
EXPORTS = ["xla_prefill", "xla_decode", "xla_real_tables", "xla_halves_returned", "hf_eager", "hf_qwen2"]
OPERATION = re.compile(r'    (?P<result>%\w+) = "?stablehlo\.(?P<name>\w+)(?P<rest>.*?)(?P<type>tensor<[\w<>]*>)$')
OTHER_OPERATIONS = {
    "add": ["subtract", "multiply", "maximum"],
    "subtract": ["add"],
    "multiply": ["add", "divide"],
    "divide": ["multiply"],
    "exponential": ["logistic"],
    "logistic": ["tanh"],
    "rsqrt": ["sqrt"],
    "negate": ["abs"],
    "real": ["imag"],
    "imag": ["real"],
    "sine": ["cosine"],
    "cosine": ["sine"],
}


def dump_text(name):
    return lzma.decompress((DUMPS / f"{name}.mlir.xz").read_bytes()).decode()


class Site(NamedTuple):
    """One single-line operation, and the names and types of the values before it."""

    line: str
    result: str
    name: str
    operands: list
    type: str
    earlier: dict

    def becomes(self, *operations):
        """The last operation takes over the result's name; the others are %m0, %m1 and so on."""
        names = [*(f"%m{index}" for index in range(len(operations) - 1)), self.result]
        typed = (text if " : " in text else f"{text} : {self.type}" for text in operations)
        return "\n".join(f"    {name} = stablehlo.{text}" for name, text in zip(names, typed, strict=True))

    def followed_by(self, *operations):
        """The original result is %m."""
        return self.line.replace(self.result, "%m", 1) + "\n" + self.becomes(*operations)

    @property
    def axes(self):
        return [axis for axis, size in enumerate(re.findall(r"(\d+)x", self.type)) if size != "1"]


def gross_edits(site, rng):
    for other in OTHER_OPERATIONS.get(site.name, []):
        if "complex" not in site.type or other != "maximum":
            yield site.line.replace(f".{site.name}", f".{other}", 1)
    if site.name in ("subtract", "divide", "complex", "power"):
        yield site.line.replace(", ".join(site.operands), ", ".join(site.operands[::-1]))
    for operand in site.operands:
        alike = [name for name, type in site.earlier.items() if type == site.earlier.get(operand) and name != operand]
        if alike:
            yield re.sub(rf"{operand}\b", rng.choice(alike[-12:]), site.line, count=1)
    if site.axes:
        yield site.followed_by(f"reverse %m, dims = [{rng.choice(site.axes)}]")
    if site.type.endswith(("f32>", "bf16>")):
        yield site.followed_by("negate %m")


def subtle_edits(site, rng):
    if not site.type.endswith(("xf32>", "xbf16>")):
        return
    factor = rng.choice([0.997, 1.003] if site.type.endswith("f32>") else [0.97, 1.03])
    if site.name == "constant":
        yield re.sub(r"dense<(-?\d\.[\dEe+-]+)>", lambda match: f"dense<{float(match[1]) * factor:.9e}>", site.line)
        return
    narrow = site.type.replace("f32", "bf16")
    yield site.followed_by(f"convert %m : ({site.type}) -> {narrow}", f"convert %m0 : ({narrow}) -> {site.type}")
    yield site.followed_by(f"constant dense<{factor}>", "multiply %m, %m0")
    for operand in site.operands:
        if operand.startswith("%cst") and site.earlier[operand] == site.type:
            scaled = f"    %m = stablehlo.constant dense<{factor}> : {site.type}\n"
            scaled += f"    %n = stablehlo.multiply {operand}, %m : {site.type}\n"
            yield from [scaled + re.sub(rf"{operand}\b", "%n", site.line)] * 3


def equivalent_edits(site, rng):
    if not site.type.endswith(("xf32>", "xbf16>")) or site.name == "constant":
        return
    first, last, one = site.operands[0], site.operands[-1], "constant dense<1.0>"
    rewritten = {
        "add": [f"add {last}, {first}"],
        "multiply": [f"multiply {last}, {first}"],
        "power": [f"multiply {first}, {first}"],
        "subtract": [f"negate {last}", f"add %m0, {first}"],
        "divide": [one, f"divide %m0, {last}", f"multiply {first}, %m1"],
        "rsqrt": [one, f"sqrt {first}", "divide %m0, %m1"],
        "logistic": [one, f"negate {first}", "exponential %m1", "add %m0, %m2", "divide %m0, %m3"],
    }
    if site.name in rewritten:
        yield from [site.becomes(*rewritten[site.name])] * 4
    yield site.followed_by("negate %m", "negate %m0")
    yield site.followed_by("constant dense<0.25>", "multiply %m, %m0", "divide %m1, %m0")
    flat = (
        f"tensor<{np.prod([int(size) for size in re.findall(r'([0-9]+)x', site.type)])}x{site.type.rpartition('x')[2]}"
    )
    yield site.followed_by(f"reshape %m : ({site.type}) -> {flat}", f"reshape %m0 : ({flat}) -> {site.type}")
    if site.axes:
        axis = rng.choice(site.axes)
        yield site.followed_by(f"reverse %m, dims = [{axis}]", f"reverse %m0, dims = [{axis}]")


KINDS = {"gross": gross_edits, "subtle": subtle_edits, "equivalent": equivalent_edits}


def mutate(text, kind, rng):
    lines = text.split("\n")
    sites, earlier = {}, {}
    for number, line in enumerate(lines):
        if "func.func" in line:
            earlier = dict(re.findall(r"(%arg\d+): (tensor<[\w<>]*>)", line))
        elif match := OPERATION.match(line):
            operands = re.findall(r"%\w+", match["rest"])
            sites[number] = Site(line, match["result"], match["name"], operands, match["type"], dict(earlier))
            earlier[match["result"]] = match["type"]
    while True:
        number = rng.choice(list(sites))
        if edits := [edit for edit in KINDS[kind](sites[number], rng) if edit != lines[number]]:
            lines[number] = rng.choice(edits)
            return "\n".join(lines), number + 1


def draw_argument(port, signature, start, rng):
    """A valid value for the argument, made without the verifier's own probes."""
    shape, role, head_dim = port.type.shape, port.role, signature.config.head_dim
    frequencies = 1e4 ** -(np.arange(0, head_dim, 2) / head_dim)
    if role == "tokens":
        return rng.integers(signature.config.vocab_size, size=shape)
    if role == "positions":
        return start + np.arange(signature.length)
    if role == "mask":
        return np.triu(np.full(shape, -np.inf), 1)
    if role == "rope_frequencies":
        return frequencies
    if role.startswith("rope_") and shape:
        table = np.exp(1j * np.outer(np.arange(shape[0]), np.resize(frequencies, shape[1])))
        return {"rope_table": table, "rope_cos": table.real, "rope_sin": table.imag}[role]
    if not shape:
        return np.array(True if role == "true" else float(port.value))
    return rng.standard_normal(shape) / (shape[1] ** 0.5 if len(shape) == 2 else 1)


def run_in_float64(text, signature):
    text = text.replace("0xFF800000", "0xFFF0000000000000").replace("f32>", "f64>")
    device = jax.devices("cpu")[0]
    options = get_compile_options(1, 1)
    options.env_option_overrides = [("xla_allow_excess_precision", False), ("xla_backend_optimization_level", 0)]
    program = device.client.compile_and_load(text, [device], options)
    rng, outputs = np.random.default_rng(0), []
    with jax.enable_x64(True):
        for start in np.linspace(0, signature.slots - signature.length, 8).astype(int):
            arrays = [jax.device_put(draw_argument(port, signature, start, rng)) for port in signature.arguments]
            outputs += [np.ravel(output) for output in program.execute(arrays)]
    return np.concatenate(outputs)


def verify_text(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "dump.mlir").write_text(text)
        return verify_file(path)


@cache
def original(name):
    report = verify_text(dump_text(name))
    assert report.verdict == "match"
    return report, run_in_float64(dump_text(name), report.signature)


class Judgement(NamedTuple):
    export: str
    kind: str
    line: int
    changed: bool
    verdict: str  # "another Llama" is a match that fails --against.
    reported_line: int | None

    @property
    def agrees(self):
        return self.verdict in (("mismatch", "another Llama") if self.changed else ("match",))


def edit_for(seed):
    rng = random.Random(seed)
    export, kind = rng.choice(EXPORTS), list(KINDS)[seed % len(KINDS)]
    return export, kind, *mutate(dump_text(export), kind, rng)


def judge(seed):
    export, kind, text, line = edit_for(seed)
    before, expected = original(export)
    changed = not np.allclose(run_in_float64(text, before.signature), expected, rtol=0, atol=1e-11)
    report = verify_text(text)
    verdict = report.verdict
    if verdict == "match":
        try:
            check_same_model(report, before)
        except MismatchError:
            verdict = "another Llama"
    return Judgement(export, kind, line, changed, verdict, report.first_mismatch and report.first_mismatch.line)


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    # Most edits leave the Flax side as it was, and tracing it again would take most of the time.
    Reference.lower, flax_model.lower = cache(Reference.lower), cache(flax_model.lower)
    tally, distances = Counter(), []
    for seed in range(first, first + count):
        result = judge(seed)
        tally[result.kind, "changed" if result.changed else "same", result.verdict] += 1
        if result.reported_line:
            distances.append(abs(result.reported_line - result.line))
        if not result.agrees:
            print("disagrees:", seed, result)
    for key, number in sorted(tally.items()):
        print(*key, number, sep="\t")
    print(f"reported within 3 lines of the edit: {sum(each <= 3 for each in distances)} of {len(distances)}")
