"""Compares two dumps that have each been verified."""

from hlo.verify.compare.stored import Stored, is_same_weight, own_weights
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.question import describe_value
from hlo.verify.recognise.bind import Binding
from hlo.verify.report.record import Report
from model.families.nearest import differences


def check_same_model(report: Report, other: Report) -> None:
    """A prefill and a decode step may well be the same model."""
    assert report.binding
    assert other.binding
    first, second = report.binding.signature, other.binding.signature
    unknown = report.unknown | other.unknown
    for layer, field, own, theirs in differences(first.config, second.config, 1e-5):
        is_out_of_reach = (
            field == "window" and not (own and theirs) and (own or theirs) >= min(first.slots, second.slots)
        )
        if field not in unknown and not is_out_of_reach:
            raise _differ(f"{field} is {describe_value(own)} here, but {describe_value(theirs)} in {other.file}", layer)
    if first.halves != second.halves:
        raise _differ(f"rope_layout is {report.rope_layout} here, but {other.rope_layout} in {other.file}")
    _check_same_weights(report, report.binding, other.file, other.binding)

    # Two modules that take the same types will be called alike, so they must mean the same by them.
    for kind in ("arguments", "results"):
        ours, others = (_meanings(each, kind) for each in (report.binding, other.binding))
        if [each[0] for each in ours] != [each[0] for each in others]:
            report.settled.append(f"{other.file} is the same model, but its {kind} have other types or another order")
            return
        for (_, part, own), (_, their_part, theirs) in zip(ours, others, strict=True):
            if own.role and theirs.role and (part[:2], own.name) != (their_part[:2], theirs.name):
                raise _differ(
                    f"{kind[:-1]} {part.whole} is {own.name} here, but {theirs.name} in {other.file}", own.layer
                )
    for key in ("inputs_first", "cache_axes", "logits"):
        if getattr(first, key) != getattr(second, key):
            raise _differ(f"{key} is {getattr(first, key)} here, but {getattr(second, key)} in {other.file}")
    report.settled.append(f"{other.file} is the same model, with the same signature")


def _meanings(binding: Binding, kind: str) -> list[tuple]:
    parts, ports = getattr(binding.plain, kind), getattr(binding.signature, kind)
    return [(port.type, part, port) for part, port in zip(parts, ports, strict=True)]


def _check_same_weights(report: Report, binding: Binding, file: str, other: Binding) -> None:
    """Those that both hold, by role."""
    ours, theirs = own_weights(binding), own_weights(other)
    for name in (shared := [name for name in ours if name in theirs]):
        if ours[name] != theirs[name] and not is_same_weight(
            Stored.of(binding.signature, ours[name]), Stored.of(other.signature, theirs[name])
        ):
            port, weight = next(iter(ours[name].items()))
            label = f" ({weight.label})" if weight.label not in ("", name) else ""
            raise _differ(f"{name}{label} has other values in {file}", port.layer, "weights")
    if shared:
        report.settled.append(f"the {len(shared)} weights that both modules hold are the same")


def _differ(message: str, layer: int | None = None, part: str = "configuration") -> MismatchError:
    return MismatchError(Finding(message=f"both verify, but {message}", part=part, layer=layer))
