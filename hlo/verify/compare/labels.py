"""What a program says of its own weights and caches. Data flow alone cannot tell that two have changed places."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

from hlo.formats.program import Carried, Weight
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.sizes import majority
from model.families.family import Family

# Hugging Face's names for a layer's weights, however an exporter has spelled their dots.
_PATTERNS = {
    role: re.compile(name.removeprefix("model.").replace(".", "[._]").format(layer=r"(\d+)"))
    for role, (name, *_) in Family.weight_names.items()
    if "{layer}" in name and "{expert}" not in name
}


def check_labels(weights: Mapping[int, Weight], binding: Binding) -> None:
    """A model may have been cut or pruned, so a label's layer need only be that of its neighbours."""
    ports = binding.signature.arguments
    owners: dict[Weight, Weight] = {}
    layers: dict[int | None, dict[int, str]] = defaultdict(dict)
    for index, weight in weights.items():
        for part in weight.parts:
            if owners.setdefault(part, weight) != weight:
                _report(binding, index, f"{weight.label} shares its codes or its scales with {owners[part].label}")
        for role, pattern in _PATTERNS.items():
            if ports[index].role and (found := pattern.search(weight.label)):
                if role != ports[index].role:
                    _report(binding, index, f"{weight.label} is used as {ports[index].name}")
                layers[ports[index].layer][index] = found[1]
    for labelled in layers.values():
        for index, layer in labelled.items():
            if layer != majority(labelled.values()):
                _report(binding, index, f"{weights[index].label} is used as {ports[index].name}")


def check_carried(carried: Sequence[Carried], binding: Binding) -> None:
    for result, argument, line in carried:
        written, read = binding.signature.results[result], binding.signature.arguments[argument]
        if (written.role, written.layer) != (read.role, read.layer):
            message = f"{written.name} ends up in the state that the next call reads as {read.name}"
            raise MismatchError(Finding(message=message, part="cache write", layer=written.layer, line=line))


def _report(binding: Binding, index: int, message: str) -> NoReturn:
    argument, leaves = binding.flow.graph.arguments[index], binding.flow.leaves
    line = next(
        (node.line for node in binding.places if any(argument in leaves.get(each, ()) for each in node.operands)), None
    )
    raise MismatchError(Finding(message=message, part="weights", layer=binding.port(argument).layer, line=line))
