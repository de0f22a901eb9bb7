"""Compares two dumps that have each been verified."""

from hlo.verify.compare.stored import Stored, is_same_weight
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.flax_model import weight_shape
from hlo.verify.report.record import Report

_SHAPE_OF_CALL = ("batch", "length", "slots")  # A prefill and a decode step may well be the same model.


def check_same_model(report: Report, other: Report) -> None:
    assert report.config
    assert other.config
    assert report.signature
    assert other.signature
    for key, own in report.config.items():
        theirs = other.config[key]
        is_open = key.startswith("rope_") and None in (report.config["rope_theta"], other.config["rope_theta"])
        if key in _SHAPE_OF_CALL or (key != "rope_layout" and is_open) or (key == "norm_eps" and None in (own, theirs)):
            continue
        if own != theirs:
            raise _differ(f"{key} is {own} here, but {theirs} in {other.file}")

    _check_same_weights(report, other)

    # Two modules that take the same types will be called alike, so they must mean the same by them.
    first, second = report.signature, other.signature
    for kind, ports in (("argument", (first.arguments, second.arguments)), ("result", (first.results, second.results))):
        if [port.type for port in ports[0]] != [port.type for port in ports[1]]:
            report.settled.append(f"{other.file} is the same model, but its {kind}s have other types or another order")
            return
        for index, (own, theirs) in enumerate(zip(*ports, strict=True)):
            if own != theirs:
                raise _differ(f"{kind} {index} is {own.name} here, but {theirs.name} in {other.file}", own.layer)
    for key in ("inputs_first", "heads_first", "logits"):
        if getattr(first, key) != getattr(second, key):
            raise _differ(f"{key} is {getattr(first, key)} here, but {getattr(second, key)} in {other.file}")
    report.settled.append(f"{other.file} is the same model, with the same signature")


def _check_same_weights(report: Report, other: Report) -> None:
    """Those that both hold, by role."""
    first, second = report.signature, other.signature
    assert first
    assert second
    theirs = {second.arguments[index].name: (second.arguments[index], each) for index, each in other.weights.items()}
    compared = 0
    for index, weight in report.weights.items():
        if weight_shape(first, port := first.arguments[index]) and port.name in theirs:
            compared += 1
            their_port, their_weight = theirs[port.name]
            if (port, weight) != (their_port, their_weight) and not is_same_weight(
                Stored.of(first, port, weight), Stored.of(second, their_port, their_weight)
            ):
                name = f"{port.name} ({weight.label})" if weight.label not in ("", port.name) else port.name
                raise _differ(f"{name} has other values in {other.file}", port.layer, "weights")
    if compared:
        report.settled.append(f"the {compared} weights that both modules hold are the same")


def _differ(message: str, layer: int | None = None, part: str = "configuration") -> MismatchError:
    return MismatchError(Finding(message=f"both are Llamas, but {message}", part=part, layer=layer))
