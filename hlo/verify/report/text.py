"""The report as people read it in a terminal."""

import itertools
from collections.abc import Iterator

from hlo.verify.finding import Finding
from hlo.verify.report.record import Comparison, Report


def layer_ranges(layers: list[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda x: x[1] - x[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def place(finding: Finding) -> str:
    part = "final norm" if finding.part == "norm" and finding.layer is None else finding.part
    parts = [None if finding.layer is None else f"layer {finding.layer}", part, finding.line and f"line {finding.line}"]
    return ", ".join(str(part) for part in parts if part)


def headline(report: Report) -> str:
    if report.first_mismatch:
        return f"MISMATCH in {place(report.first_mismatch)}: {report.first_mismatch.message}."
    if report.verdict == "error":
        return f"CANNOT CHECK: {report.error}"
    if report.same_as:
        return f"MATCH: the module computes the same as {report.same_as}. It was not verified as a Llama."
    return "MATCH: the module agrees with the Flax Llama within the stated tolerances. This is a test, not a proof."


def describe_model(report: Report) -> list[tuple[str, str]]:
    if not (config := report.config) or not report.signature:
        return []
    sizes = (
        "{layers} layers, hidden {hidden_size}, {heads} heads ({kv_heads} KV) of {head_dim}, "
        "feed-forward {ffn_size}, vocabulary {vocab_size}"
    )
    traits = [
        config["dtype"],
        config["norm_eps"] and f"epsilon {config['norm_eps']:g}",
        config["rope_layout"] and f"RoPE on {config['rope_layout']}",
        config["rope_theta"] and f"base {config['rope_theta']:g}",
        config["rope_stretch"] and "Llama 3 scaling",
        config["tied_embeddings"] and "tied embeddings",
        config["qkv_bias"] and "q/k/v biases",
    ]
    ports = report.signature.arguments
    cache = f"a cache of {config['slots']} slots" if report.signature.find("keys") else "no cache"
    rows = [("Model", sizes.format(**config)), ("", ", ".join(filter(None, traits)))]
    if report.is_bound:
        unbound = [str(index) for index, port in enumerate(ports) if not port.role]
        bound = f"{len(ports) - len(unbound)} of {len(ports)} arguments bound"
        rows.append(("Inputs", f"{config['batch']} x {config['length']} tokens, {cache}"))
        rows.append(("Binding", bound + (f"; without a role: {', '.join(unbound[:12])}" if unbound else "")))
    return rows


def render(report: Report) -> str:
    return "\n".join(_lines(report))


def _lines(report: Report) -> Iterator[str]:
    if rows := describe_model(report):
        yield from (f"{label:<12}{text}" for label, text in [("File", report.file), *rows])
        yield ""
    if report.comparisons:
        yield f"{'Stage':<16}{'Layers':<16}{'Error':>9}{'Tolerance':>11}"
        yield from map(_row, report.comparisons)
        if report.round_trip is not None:
            yield f"{'round trip':<32}{report.round_trip:>9.1e}{'':>11}  ok"
        if report.end_to_end:
            worst = max(report.end_to_end, key=lambda each: each.error / each.tolerance)
            yield _row(
                Comparison(
                    "end to end",
                    sorted({n for each in report.end_to_end for n in each.layers}),
                    worst.error,
                    worst.tolerance,
                )
            )
        yield ""
    for title, items in (("Settled", report.settled), ("Assumed", report.assumed)):
        if items and report.verdict == "match":
            yield from (f"{title}:", *(f"  - {item}" for item in items), "")
    yield headline(report)
    if finding := report.first_mismatch:
        yield from _evidence(report, finding)


def _row(comparison: Comparison) -> str:
    mark = "ok" if comparison.error <= comparison.tolerance else "DIFFERS"
    numbers = f"{comparison.error:>9.1e}{comparison.tolerance:>11.1e}"
    return f"{comparison.stage + ' ':<16}{layer_ranges(comparison.layers) + ' ':<16}{numbers}  {mark}"


def _evidence(report: Report, finding: Finding) -> Iterator[str]:
    def listing(lines: tuple[int, ...]) -> Iterator[str]:
        return (f"  {line:>6} | {report.module.excerpt(line) if report.module else ''}" for line in lines)

    if finding.error is not None:
        yield f"The error is {finding.error:.1e} of a row's size, and the tolerance {finding.tolerance:.1e}."
    if finding.line and finding.line not in finding.differing_lines:
        yield from listing((finding.line,))
    if finding.differing_lines:
        yield f"Layer {finding.layer} has:"
        yield from listing(finding.differing_lines)
    if finding.sibling_lines:
        yield f"Layer {finding.sibling}, which matches, has:"
        yield from listing(finding.sibling_lines)
