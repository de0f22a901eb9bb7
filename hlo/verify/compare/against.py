"""Compares two dumps that have each been verified."""

from hlo.verify.compare.stored import StoredWeight, is_same_weight, own_weights
from hlo.verify.expectation import describe_value
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding
from hlo.verify.report.record import Report
from hloserve.model.families.nearest import differences


def check_same_model(report: Report, other: Report) -> None:
    """Raises MismatchError unless two verified modules are one model, such as its prefill and its decode step."""
    assert report.binding
    assert other.binding
    first, second = report.binding.signature, other.binding.signature
    unknown = report.unknown | other.unknown
    for layer, field, own, theirs in differences(first.config, second.config, 1e-5):
        only_one_has_window = field == "window" and not (own and theirs)
        if field in unknown or (only_one_has_window and (own or theirs) >= min(first.slots, second.slots)):
            continue
        raise _differ(f"{field} is {describe_value(own)} here, but {describe_value(theirs)} in {other.file}", layer)
    if first.rope_on_halves != second.rope_on_halves:
        raise _differ(f"rope_layout is {report.rope_layout} here, but {other.rope_layout} in {other.file}")
    _check_same_weights(report, report.binding, other.file, other.binding)
    report.settled.append(_compare_signatures(report.binding, other.file, other.binding))


def _compare_signatures(binding: Binding, file: str, other: Binding) -> str:
    """Says for the report whether the signatures are the same.

    Two modules that take the same types will be called alike, so it is a mismatch if they mean other things by them.
    """
    first, second = binding.signature, other.signature
    sides = (
        ("argument", first.arguments, second.arguments, binding.plain.arguments, other.plain.arguments),
        ("result", first.results, second.results, binding.plain.results, other.plain.results),
    )
    for kind, ports, their_ports, parts, their_parts in sides:
        if [port.type for port in ports] != [port.type for port in their_ports]:
            return f"{file} is the same model, but its {kind}s have other types or another order"
        for own, theirs, part, their_part in zip(ports, their_ports, parts, their_parts, strict=True):
            is_in_same_place = (part.whole, part.bands) == (their_part.whole, their_part.bands)
            if own.role and theirs.role and not (is_in_same_place and own.name == theirs.name):
                raise _differ(f"{kind} {part.whole} is {own.name} here, but {theirs.name} in {file}", own.layer)
    for key in ("inputs_first", "cache_axes", "logits"):
        if getattr(first, key) != getattr(second, key):
            raise _differ(f"{key} is {getattr(first, key)} here, but {getattr(second, key)} in {file}")
    return f"{file} is the same model, with the same signature"


def _check_same_weights(report: Report, binding: Binding, file: str, other: Binding) -> None:
    """Compares the values of the weights that both modules hold, role by role."""
    ours, theirs = own_weights(binding), own_weights(other)
    shared = [name for name in ours if name in theirs]
    for name in shared:
        if ours[name] != theirs[name] and not is_same_weight(
            StoredWeight.of(binding.signature, ours[name]), StoredWeight.of(other.signature, theirs[name])
        ):
            port, weight = next(iter(ours[name].items()))
            label = f" ({weight.label})" if weight.label not in ("", name) else ""
            raise _differ(f"{name}{label} has other values in {file}", port.layer, "weights")
    if shared:
        report.settled.append(f"the {len(shared)} weights that both modules hold are the same")


def _differ(message: str, layer: int | None = None, part: str = "configuration") -> MismatchError:
    return MismatchError(Finding(message=f"both verify, but {message}", part=part, layer=layer))
