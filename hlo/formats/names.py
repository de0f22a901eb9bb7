"""The inputs and outputs of a module's function, under the names that its exporter gave them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from jaxlib.mlir import ir

from hlo.formats.program import Slot
from hlo.ir.operations import function_type, line_of
from hlo.ir.tensors import TensorType, leaf_types
from hloserve.model.errors import about

Side = Literal["input", "output"]

_KEYS = ("jax.arg_info", "jax.result_info", "tf_saved_model.index_path", "iree.abi.name", "ttir.name")
_PLACE = re.compile(r"(?:input|output)_\d+")


def tensor_types(function: ir.Operation, side: Side) -> list[TensorType]:
    type = function_type(function)
    with about(f"line {line_of(function.location)}"):
        whole = type.inputs if side == "input" else type.results
        return [TensorType.of(leaf) for each in whole for leaf in leaf_types(each)]


def given_names(function: ir.Operation, side: Side) -> list[str]:
    """The exporter's name for each input or output tensor, or an empty one where it gave none."""
    count = len(tensor_types(function, side))
    names = [next((_tidy(each[key]) for key in _KEYS if key in each), "") for each in _attributes(function, side)]
    return names if len(names) == count else [""] * count


def count_hoisted_constants(function: ir.Operation) -> int:
    """How many of its arguments were constants of a JAX function. `jit(...).lower()` leaves their values out."""
    return sum("jax.const" in each for each in _attributes(function, "input"))


def _attributes(function: ir.Operation, side: Side) -> list[ir.DictAttr]:
    key = "arg_attrs" if side == "input" else "res_attrs"
    lists: list[ir.Attribute] = list(ir.ArrayAttr(function.attributes[key])) if key in function.attributes else []
    return list(map(ir.DictAttr, lists))


def _tidy(attribute: ir.Attribute) -> str:
    """A name from JAX's path for it: result['logits'] is logits, and result[0] has none."""
    path = re.sub(r"^result\b", "", str(attribute).strip('"'))
    parts = re.findall(r"[\w-]+", path)
    return "" if all(part.isdigit() for part in parts) else ".".join(parts)


def make_slots(side: Side, described: Sequence[tuple[int, str, TensorType]]) -> tuple[Slot, ...]:
    """Slots from positions, names and types. A name that could mean two tensors is not used."""
    counts = Counter(name for _, name, _ in described)
    slots = []
    for position, name, type in sorted(described, key=lambda each: each[0]):
        place, is_clear = f"{side}_{position}", name and counts[name] == 1 and not _PLACE.fullmatch(name)
        slots.append(Slot(name if is_clear else place, place, type))
    return tuple(slots)


def output_slots(function: ir.Operation) -> tuple[Slot, ...]:
    pairs = zip(given_names(function, "output"), tensor_types(function, "output"), strict=True)
    return make_slots("output", [(position, *pair) for position, pair in enumerate(pairs)])
