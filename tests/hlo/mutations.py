"""Random edits of small exports, judged by running both modules whole in float64.

    python -m tests.hlo.mutations COUNT [FIRST_SEED]

prints the tally that the docs give. The exports are of every form and family, in float32 and in bfloat16.
"""

import json
import lzma
import random
import re
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from hlo.formats.read import parse_module
from hlo.ir.from_mlir import from_mlir
from hlo.ir.passes.inline import inline
from hlo.ir.passes.unroll import unroll
from hlo.ir.passes.unshard import unshard
from hlo.ir.to_mlir import to_mlir
from hlo.ir.xla import compile_module
from hlo.verify import verifier
from hlo.verify.compare.against import check_same_model
from hlo.verify.finding import MismatchError
from hlo.verify.verifier import verify_file
from hloserve.model.errors import InputError
from tests.hlo.exporters import hf_configs, jax_forms

DUMPS = Path(__file__).parent / "dumps"
LLAMAS = ["xla_prefill", "xla_decode", "xla_real_tables", "xla_halves_returned", "hf_eager", "hf_qwen2"]
EXPORTS = [
    *LLAMAS,
    *("xla_bfloat16", "hf_sdpa_bfloat16", "hf_phi3_fused", "hf_gemma2_bfloat16", "hf_granite_bfloat16"),
    *hf_configs.CONFIGS,
    *jax_forms.FORMS,
    *(f"{name}_bfloat16" for name in ("scan", "fused", "int8", "inlined", "stacked_cache", "growing_cache")),
    *(f"{name}_bfloat16" for name in ("sharded", "rope_tables", "no_batch", "gathered_experts")),
]
OPERATION = re.compile(r' +(?P<result>%\w+) = "?stablehlo\.(?P<name>\w+)(?P<rest>.*?)(?P<type>tensor<[\w<>]*>)$')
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


@cache
def dump_text(name):
    """A stored dump, or one of the JAX forms."""
    if form := jax_forms.FORMS.get(name.removesuffix("_bfloat16")):
        return jax_forms.lower(replace(form, dtype="bfloat16") if name.endswith("_bfloat16") else form).as_text()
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
    if not site.type.endswith(("xf32>", "xbf16>")) or not site.operands:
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


def rare_edits(site, rng):
    """Guards that ordinary inputs do not trip. Whether some input does is for the caller to find."""
    flags = f"({site.type}, {site.type}) -> {re.sub(r'[a-z]+[0-9]+>', 'i1>', site.type)}"

    def replaced_where(direction, number, tested="%m"):
        return site.followed_by(
            f"constant dense<{number}>",
            "abs %m",
            f"compare {direction}, {tested}, %m0 : {flags}",
            "add %m, %m",
            f"select %m2, %m3, %m : {flags.rpartition(' ')[2]}, {site.type}",
        )

    if site.name == "constant" or not site.axes:
        return
    if site.type.endswith(("xi32>", "xi64>")):
        yield from [replaced_where("EQ", rng.randrange(2, RARE_IDS))] * 8
    elif site.type.endswith(("xf32>", "xbf16>")):
        bound = f"{rng.choice([48, 384, 3072]):.1f}"
        yield site.followed_by(f"constant dense<{bound}>", "minimum %m, %m0")
        yield site.followed_by(f"constant dense<-{bound}>", "maximum %m, %m0")
        yield replaced_where("GT", bound, "%m1")
        yield replaced_where("LT", "1.0e-9", "%m1")


EXTREMES = 100, 1e4, 1e-10  # Factors on norms, biases and caches. With the first, exp overflows float64.
RARE_IDS = 32  # An edit may single out one below this.
EDITS = {"gross": gross_edits, "subtle": subtle_edits, "equivalent": equivalent_edits, "rare": rare_edits}


def mutate(text, kind, rng):
    lines = text.split("\n")
    sites, earlier, inner, is_sharded = {}, {}, set(), "sdy.manual_computation" in text
    for number, line in enumerate(lines):
        if "func.func" in line or "sdy.manual_computation" in line:
            earlier = dict(re.findall(r"(%arg\d+): (tensor<[\w<>]*>)", line.rpartition("manual_axes")[2]))
        elif line.lstrip().startswith(("}", "cond {", "^bb")):  # Values of a region that has ended are out of sight.
            earlier = {name: type for name, type in earlier.items() if name not in inner}
        elif match := OPERATION.match(line):
            operands = re.findall(r"%\w+", match["rest"])
            sites[number] = Site(line, match["result"], match["name"], operands, match["type"], dict(earlier))
            earlier[match["result"]] = match["type"]
            inner |= {match["result"]} if line.startswith(" " * (8 if is_sharded else 6)) else set()
    while True:
        number = rng.choice(list(sites))
        if edits := [edit for edit in EDITS[kind](sites[number], rng) if edit != lines[number]]:
            edited = "\n".join([*lines[:number], rng.choice(edits), *lines[number + 1 :]])
            with suppress(InputError):  # Not every edit is valid for every type.
                parse_module(edited)
                return edited, number + 1


def draw_argument(type, port, signature, start, loudness, rng):
    """A valid value for the argument, made without the verifier's own inputs."""
    shape, role, head_dim = type.shape, port.role or "", signature.config.head_dim
    frequencies = 1e4 ** -(np.arange(0, head_dim, 2) / head_dim)
    if role == "tokens":
        return rng.integers(signature.config.vocab_size, size=shape)
    if role == "positions":
        return start + np.arange(signature.length)
    if role == "start":
        return np.maximum(start - np.arange(type.size) * 3, 0).reshape(shape)
    if role == "mask":
        return np.triu(np.full(shape, -np.inf), 1)
    if role == "rope_frequencies":
        return frequencies[: type.size] * rng.uniform(0.5, 1)
    if role.startswith("rope_") and shape:
        table = np.exp(1j * np.outer(np.arange(shape[0]), np.resize(frequencies, shape[1])))
        return {"rope_table": table, "rope_cos": table.real, "rope_sin": table.imag}[role]
    if not shape:
        return np.array(port.value or 0)
    if type.is_integer or port.part:
        return rng.integers(-127, 128, shape) if type.is_integer else rng.uniform(2e-3, 4e-3, shape)
    is_matrix = sum(size > 1 for size in port.type.shape) > 1 and port.is_weight
    return rng.standard_normal(shape) * (signature.config.hidden_size**-0.5 if is_matrix else loudness)


def in_float64(text, is_narrow):
    """In a module of float32, a rounding to bfloat16 stays."""

    def widened(match):
        dtype = jax.numpy.dtype({"f32": "float32", "bf16": "bfloat16"}[match["type"]])
        data = bytes.fromhex(match["hex"])
        wide = np.frombuffer(data if match["quote"] else data[::-1], dtype).astype(np.float64)
        return f'dense<"0x{wide.tobytes().hex()}"> : {match["shape"]}f64>'

    types = "f32|bf16" if is_narrow else "f32"
    text = re.sub(rf'dense<(?P<quote>"?)0x(?P<hex>\w+)"?> : (?P<shape>tensor<[\dx]*)(?P<type>{types})>', widened, text)
    text = re.sub(rf"({types})>", "f64>", text)
    return (
        str(to_mlir(unshard(unroll(inline(from_mlir(parse_module(text)))))))
        if "sdy.manual_computation" in text
        else text
    )


def compile_in_float64(text, binding):
    program = compile_module(in_float64(text, binding.is_widened), jax.devices("cpu")[0], quickly=True)

    def run(arrays):
        types = {"f": np.float64, "V": np.float64, "c": np.complex128}
        pairs = zip(arrays, binding.plain.flat.arguments, strict=True)
        wide = [np.asarray(x, types.get(each.type.dtype.kind, each.type.dtype)) for x, each in pairs]
        with jax.enable_x64(True):
            return np.concatenate([np.ravel(each) for each in program.execute(list(map(jax.device_put, wide)))])

    return run


def run_in_float64(text, binding):
    """The outputs at several positions, and those for each of the `EXTREMES`."""
    signature, run, rng = binding.signature, compile_in_float64(text, binding), np.random.default_rng(0)
    ports = {part.whole: port for part, port in zip(binding.plain.arguments, signature.arguments, strict=True)}

    def outputs(start, loudness):
        arguments = binding.plain.flat.arguments
        return run([draw_argument(x.type, ports[x.index], signature, start, loudness, rng) for x in arguments])

    starts = np.linspace(signature.starts[0], signature.starts[-1], 8).astype(int)
    return np.concatenate([outputs(start, 1) for start in starts]), [outputs(starts[-1], each) for each in EXTREMES]


def verify_text(text, config=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "dump.mlir").write_text(text)
        if config:
            options["config"] = Path(folder) / "config.json"
            options["config"].write_text(json.dumps(config))
        return verify_file(path, **options)


def config_of(name):
    kind, settings = hf_configs.CONFIGS[name.removesuffix("_bfloat16")]
    return hf_configs.SIZES | settings | {"model_type": kind}


def options_for(name):
    """What its owner would ask of the verifier."""
    if name.removesuffix("_bfloat16") in hf_configs.CONFIGS:
        return {"config": config_of(name)}
    return {"family": "mixtral"} if "experts" in name else {}


@cache
def original(name):
    report = verify_text(dump_text(name), **options_for(name))
    assert report.verdict == "match", name
    return report, run_in_float64(dump_text(name), report.binding)


def are_apart(new, old, tolerance):
    """An overflow says nothing about the real numbers."""
    return bool(np.isfinite([old, new]).all()) and not np.allclose(new, old, 0, tolerance * abs(old).mean())


def changes(export, text):
    """Whether the edit shows on the ordinary draws, and whether it plainly does on an extreme one."""
    before, (expected, expected_extremes) = original(export)
    outputs, extremes = run_in_float64(text, before.binding)
    overflows = np.isfinite(expected_extremes[0]).all() and not np.isfinite(extremes[0]).all()
    ordinarily = overflows or not np.allclose(outputs, expected, rtol=0, atol=1e-11)
    return bool(ordinarily), any(are_apart(*each, 1e-3) for each in zip(extremes, expected_extremes, strict=True))


class Judgement(NamedTuple):
    export: str
    kind: str
    line: int
    changed: bool
    verdict: str  # "another model" is a match that fails --against.
    proved: bool
    distance: int | None  # Of the reported line from the edit. A constant's use counts as the constant.

    @property
    def agrees(self):
        return self.verdict in (("mismatch", "another model") if self.changed else ("match",))


def edit_for(seed):
    """Successive seeds stay with one export for a while, so that its Flax side is lowered once.

    A rare edit counts only with a witness, and only if the ordinary draws miss it. Without arguments to make loud, an
    export gets a gross one in its place.
    """
    rng, export, kind = random.Random(seed), EXPORTS[seed // 16 % len(EXPORTS)], list(EDITS)[seed % len(EDITS)]
    kind = "gross" if kind == "rare" and "inlined" in export else kind
    while True:
        text, line = mutate(dump_text(export), kind, rng)
        ordinarily, rarely = changes(export, text)
        if kind != "rare" or (rarely and not ordinarily):
            return export, kind, text, line, ordinarily or kind == "rare"


def judge(seed):
    export, kind, text, first, changed = edit_for(seed)
    before, report = original(export)[0], verify_text(text, **options_for(export))
    verdict = report.verdict
    if verdict == "match":
        try:
            check_same_model(report, before)
        except MismatchError:
            verdict = "another model"
    if not changed and report.witness and (arrays := report.witness.of_module()):
        changed = are_apart(*(compile_in_float64(x, before.binding)(arrays) for x in (text, dump_text(export))), 1e-6)
    distance, last = None, first + text.count("\n") - dump_text(export).count("\n")
    if report.first_mismatch:
        line, edited = report.first_mismatch.line or 0, dump_text(export).split("\n")[first - 1]
        is_at_a_use = "stablehlo.constant" in edited and re.search(
            rf"{edited.split()[0]}\b", text.split("\n")[line - 1]
        )
        distance = 0 if is_at_a_use else max(first - line, line - last, 0)
    return Judgement(export, kind, first, changed, verdict, report.is_proved, distance)


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    # Neither depends on the edit or changes a verdict, and together they would take most of the time.
    verifier.round_trip, verifier._as_nearest_family = (lambda _: 0.0), (lambda *_: None)
    tally, distances = Counter(), []
    for seed in range(first, first + count):
        result = judge(seed)
        print(seed, json.dumps(result), "" if result.agrees else "DISAGREES", flush=True)
        is_proved = result.proved and result.verdict == "match"
        tally[result.kind, "changed" if result.changed else "same", "proved" if is_proved else result.verdict] += 1
        distances += [] if result.distance is None else [result.distance]
    for key, number in sorted(tally.items()):
        print(*key, number, sep="\t")
    print(f"reported within 2 lines of the edit: {sum(each <= 2 for each in distances)} of {len(distances)}")
