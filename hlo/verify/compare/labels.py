"""Checks roles against the names that a program gives its weights and caches.

Data flow alone cannot tell that two weights have changed places.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

from hlo.formats.program import Carried, Weight
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.bind import Binding
from hloserve.model.families import families
from hloserve.model.families.nearest import majority


def _roles_by_name() -> dict[re.Pattern, set[str]]:
    """Hugging Face's names for a layer's weights, however an exporter has spelled their dots."""
    roles = defaultdict(set)
    for family in families().values():
        for role, names in family.weight_names.items():
            for name in (name for name in names if "{layer}" in name):
                pattern = name.removeprefix("model.").replace(".", "[._]").format(layer=r"(\d+)", expert=r"\d+")
                roles[re.compile(pattern)].add(role)
    return roles


def check_labels(binding: Binding) -> None:
    """Raises MismatchError if a weight is used in another role or layer than its name says.

    A model may have been shortened or pruned, so the number in a name need only be that of the layer's other weights.
    """
    ports, weights, patterns = binding.signature.arguments, binding.plain.weights, _roles_by_name()
    owners: dict[Weight, Weight] = {}
    layers: dict[int | None, dict[int, str]] = defaultdict(dict)
    for index, weight in weights.items():
        for part in weight.parts:
            if owners.setdefault(part, weight) != weight:
                _report(binding, index, f"{weight.label} shares its codes or its scales with {owners[part].label}")
        for pattern, roles in patterns.items():
            if ports[index].role and (found := pattern.search(weight.label)):
                if ports[index].role not in roles:
                    _report(binding, index, f"{weight.label} is used as {ports[index].name}")
                layers[ports[index].layer][index] = found[1]
    for labelled in layers.values():
        for index, layer in labelled.items():
            if layer != majority(labelled.values()):
                _report(binding, index, f"{weights[index].label} is used as {ports[index].name}")


def check_carried(carried: Sequence[Carried], binding: Binding) -> None:
    """Raises MismatchError if the program stores a returned cache in another layer's state, or keys as values."""
    for result, argument, line in carried:
        written, read = binding.signature.results[result], binding.signature.arguments[argument]
        if (written.role, written.layer) != (read.role, read.layer):
            message = f"{written.name} ends up in the state that the next call reads as {read.name}"
            raise MismatchError(Finding(message=message, part="cache write", layer=written.layer, line=line))


def _report(binding: Binding, index: int, message: str) -> NoReturn:
    line = next((use.node.line for use in binding.uses if use.argument.index == index), None)
    raise MismatchError(
        Finding(message=message, part="weights", layer=binding.signature.arguments[index].layer, line=line)
    )
