"""The report as people read it in a terminal."""

import itertools
from collections.abc import Iterator

from hlo.verify.finding import Finding
from hlo.verify.report.record import Comparison, Report
from hloserve.model.families import families
from hloserve.model.spec import ModelSpec, usual_score_scale


def layer_ranges(layers: list[int]) -> str:
    """Layers as in "0-6, 8-31"."""
    runs = [[layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda x: x[1] - x[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def place(finding: Finding) -> str:
    """Where a finding is, as in "layer 7, norm before attention, line 791"."""
    part = "final norm" if finding.part == "norm" and finding.layer is None else finding.part
    part = f"{part} {finding.norm}" if finding.norm else part
    parts = [None if finding.layer is None else f"layer {finding.layer}", part, finding.line and f"line {finding.line}"]
    return ", ".join(str(part) for part in parts if part)


def a_family(family: str | None) -> str:
    """A family's name with its article, as in "an Olmo2"."""
    name = families()[family].__name__ if family else "Llama"
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


def headline(report: Report) -> str:
    if report.first_mismatch:
        return f"MISMATCH in {place(report.first_mismatch)}: {report.first_mismatch.message}."
    if report.verdict == "error":
        return f"CANNOT CHECK: {report.error}"
    if report.same_as:
        return f"MATCH: the module computes the same as {report.same_as}. It was not verified as a decoder."
    model = a_family(report.family).partition(" ")[2]
    if report.is_proved:
        return f"MATCH: the module is proved equal to the Flax {model} for all weights and inputs, as assumed above."
    return f"MATCH: the module agrees with the Flax {model}. The lines marked as tested have no proof."


def other_family(report: Report) -> str | None:
    """What a module that is no Llama is instead."""
    if not (other := report.nearest) or not other.measured:
        return None
    traits, option = ", ".join(_traits(other.measured)), f"--family {other.family}"
    if other.verdict == "match":
        name = a_family(other.family).partition(" ")[2]
        return f"This is no plain Llama, but a correct {name} ({traits}). Check it with {option}."
    first = f"{place(finding)}: {finding.message}" if (finding := other.first_mismatch) else other.error
    nearest = f"is nearest to {a_family(other.family)} ({option})"
    return f"This is no plain Llama. It has {traits}, and {nearest}. The first thing that does not fit is at {first}."


def _traits(spec: ModelSpec) -> list[str]:
    """What the model has beyond a plain Llama, in any layer."""
    traits: list[object] = [
        spec.norm_offset and "norm weights plus one",
        spec.embedding_scale != 1 and f"embedding times {spec.embedding_scale:.4g}",
        spec.logit_scale != 1 and f"logits times {spec.logit_scale:.4g}",
        spec.logit_cap and f"logits capped at {spec.logit_cap:g}",
    ]
    for layer in dict.fromkeys(spec.layers):
        rope, routing = layer.rope, layer.routing
        traits += [
            layer.qkv_bias and "q/k/v biases",
            (layer.output_bias or layer.ffn_bias) and "further biases",
            layer.qk_norm and "q/k norms",
            layer.norm_after and "norms after the blocks",
            layer.window and f"a sliding window of {layer.window}",
            not rope and "layers without RoPE",
            rope and (rope.stretch or rope.scale != 1) and "scaled RoPE",
            rope and rope.dims < spec.head_dim and "partial RoPE",
            layer.score_scale != usual_score_scale(spec.head_dim) and f"scores times {layer.score_scale:.4g}",
            layer.score_cap and f"scores capped at {layer.score_cap:g}",
            layer.qkv_clip and f"q/k/v clipped at {layer.qkv_clip:g}",
            layer.residual_scale != 1 and f"residuals times {layer.residual_scale:.4g}",
            routing and f"{routing.chosen} of {routing.experts} experts",
        ]
    return [str(each) for each in dict.fromkeys(traits) if each]


def describe_model(report: Report) -> list[tuple[str, str]]:
    """The labelled rows at the top of a report."""
    if not (config := report.config) or not report.binding:
        return []
    signature, passes = report.binding.signature, report.binding.plain.passes
    sizes = (
        "{layers} layers, hidden {hidden_size}, {heads} heads ({kv_heads} KV) of {head_dim}, "
        "feed-forward {ffn_size}, vocabulary {vocab_size}"
    )
    traits = [
        config["dtype"],
        config["norm_eps"] and f"epsilon {config['norm_eps']:g}",
        f"RoPE on {config['rope_layout']}",
        config["rope_theta"] and f"base {config['rope_theta']:g}",
        config["tied_embeddings"] and "tied embeddings",
        *_traits(signature.config),
    ]
    cache = f"a cache of {config['slots']} slots" if signature.find("keys") else "no cache"
    unbound = [str(index) for index, each in enumerate(report.arguments) if not each["role"]]
    bound = f"{len(report.arguments) - len(unbound)} of {len(report.arguments)} arguments bound"
    passes = [*passes, "widen"] if report.binding.is_widened else passes
    return [
        ("Model", sizes.format(**config)),
        ("", ", ".join(filter(None, traits))),
        ("Inputs", f"{config['batch']} x {config['length']} tokens, {cache}"),
        ("Binding", bound + (f"; without a role: {', '.join(unbound[:12])}" if unbound else "")),
        ("Passes", ", ".join(passes) or "none needed"),
    ]


def stage_rows(report: Report) -> list[Comparison]:
    """The rows of the table of stages. A run end to end adds one, for its worst stage."""
    if not report.end_to_end:
        return report.comparisons
    worst = max(report.end_to_end, key=lambda each: each.error / each.tolerance)
    layers = sorted({layer for each in report.end_to_end for layer in each.layers})
    return [*report.comparisons, Comparison("end to end", layers, worst.error, worst.tolerance)]


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    if sentence := other_family(report):
        yield from (sentence, "")
    if rows := describe_model(report):
        yield from (f"{label:<12}{text}" for label, text in [("File", report.file), *rows])
        yield ""
    if report.comparisons:
        yield f"{'Stage':<16}{'Layers':<16}{'Error':>9}{'Tolerance':>11}"
        yield from map(_row, stage_rows(report))
        if report.round_trip is not None:
            yield f"{'round trip':<32}{report.round_trip:>9.1e}{'':>11}  ok"
        yield ""
    for title, items in (("Settled", report.settled), ("Assumed", report.assumed)):
        if items and report.verdict == "match":
            yield from (f"{title}:", *(f"  - {item}" for item in items), "")
    yield headline(report)
    if finding := report.first_mismatch:
        yield from _evidence(report, finding)


def status(comparison: Comparison) -> str:
    if comparison.error > comparison.tolerance:
        return "DIFFERS"
    if comparison.unproved_lines:
        return "tested: lines {} to {}".format(*comparison.unproved_lines)
    return "proved" if comparison.proved else "ok"


def _row(comparison: Comparison) -> str:
    numbers = f"{comparison.error:>9.1e}{comparison.tolerance:>11.1e}"
    return f"{comparison.stage + ' ':<16}{layer_ranges(comparison.layers) + ' ':<16}{numbers}  {status(comparison)}"


def _evidence(report: Report, finding: Finding) -> Iterator[str]:
    """The lines of the module that a finding cites, beside those of a layer that matches."""

    def listing(lines: tuple[int, ...]) -> Iterator[str]:
        return (f"  {line:>6} | {report.module.excerpt(line) if report.module else ''}" for line in lines)

    if finding.error is not None:
        yield f"The error is {finding.error:.1e} of the values' size, and the tolerance {finding.tolerance:.1e}."
    if finding.line and finding.line not in finding.differing_lines:
        yield from listing((finding.line,))
    if finding.differing_lines:
        yield f"Layer {finding.layer} has:"
        yield from listing(finding.differing_lines)
    if finding.sibling_lines:
        yield f"Layer {finding.sibling}, which matches, has:"
        yield from listing(finding.sibling_lines)
