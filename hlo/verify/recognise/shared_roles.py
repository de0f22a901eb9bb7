"""The roles of the arguments that all layers may use: integers, scalars, RoPE's tables and masks.

Each function gives None where the role cannot be told.
"""

from hlo.ir.graph import Node, Value, ancestors
from hlo.ir.views import scalar_of
from hlo.verify.recognise.flow import Consumer, Flow
from hlo.verify.recognise.places import Place
from hlo.verify.recognise.sizes import Sizes
from hlo.verify.signature import EXTRA

_ON_TRUE = 1  # The operand of a select that is taken where its condition holds.
_ADJUSTMENTS = frozenset({"multiply", "divide", "negate", "reverse"})  # With a constant, these keep a scalar's role.
_OF_ANGLES = frozenset({"cosine", "sine", "exponential"})


def integer_role(flow: Flow, sizes: Sizes, argument: Value, place: Place, products_met: set[str]) -> str | None:
    """`products_met` has the roles of the products whose results the argument meets anywhere."""
    shape, size = argument.type.shape, argument.type.size
    if size == 1 and _only_wraps_negative_indices(flow, argument):
        return "index_wrap"
    is_one_per_sequence = size in (1, sizes.batch)

    # Positions reach q and k through RoPE, and k and v through the cache. So does a padding mask, but only where the
    # positions are its running sum.
    is_summed = any(each.node.name == "reduce_window" for each in flow.consumers(argument))
    is_used_as_position = not is_summed and not products_met.isdisjoint({"wq", "wk", "wv"})
    if not is_used_as_position:
        if place.block.kind == "head" and is_one_per_sequence:
            return "logit_position"
        if shape in ((sizes.batch, sizes.slots), (sizes.batch, sizes.length)) and shape[-1] > 1:
            return "padding_mask"

    if shape[-1:] == (sizes.length,) and size in (sizes.length, sizes.batch * sizes.length):
        return "positions"
    return "start" if is_one_per_sequence else None


def _only_wraps_negative_indices(flow: Flow, argument: Value) -> bool:
    """Whether the argument is only ever the `size` in select(index < 0, index + size, index)."""

    def is_only_selected(value: Value) -> bool:
        return all(each.node.name == "select" and each.operand == _ON_TRUE for each in flow.consumers(value))

    return all(each.node.name == "add" and is_only_selected(each.node.result) for each in flow.consumers(argument))


def scalar_role(flow: Flow, argument: Value, node: Node, place: Place) -> str | None:
    """The role of a real or boolean scalar, which meets the activations at `node`."""
    if argument.type.dtype == bool:
        return "true"
    consumers = _consumers_past_adjustments(flow, argument, node)
    operations = {each.node.name for each in consumers}
    is_direct = any(each.node is node for each in consumers)  # Otherwise a mask or a table is built from it first.
    product = place.after and place.after.name

    if place.part.endswith("norm"):
        return "epsilon" if node.name == "add" and is_direct else None
    if product == "scores" and "select" in operations:
        select = next(each for each in consumers if each.node.name == "select")
        return "mask_open" if select.operand == _ON_TRUE else "mask_closed"
    if product in ("wq", "wk", "scores") and operations <= {"multiply", "divide"}:
        if is_direct:
            return "scale"
        return "mask_closed" if product == "scores" else "rope_scale"
    if product == "embedding" and operations == {"multiply"}:
        return "embedding_scale"
    return None


def _consumers_past_adjustments(flow: Flow, value: Value, end: Node) -> list[Consumer]:
    """The value's consumers, looking through any before `end` that only adjust it by a constant."""
    found = []
    for consumer in flow.consumers(value):
        node = consumer.node
        others = [each for index, each in enumerate(node.operands) if index != consumer.operand]
        is_adjustment = node.name in _ADJUSTMENTS and all(scalar_of(each) is not None for each in others)
        if is_adjustment and node is not end:
            found += _consumers_past_adjustments(flow, node.result, end)
        else:
            found.append(consumer)
    return found


def rope_role(sizes: Sizes, argument: Value, operand: Value) -> str | None:
    """The role of a tensor that is applied to both q and k, as `operand`."""
    type, head_dim = argument.type, sizes.config.head_dim
    pairs = head_dim // 2  # RoPE rotates a head's elements in pairs, with one frequency for each.
    if not type.is_inexact or type.shape[-1] > head_dim:
        return None
    if type.dtype.kind == "c":
        return "rope_table"
    if any(node.name in _OF_ANGLES for node in ancestors([operand])):
        return "rope_frequencies" if type.size <= pairs else None
    if len(type.shape) > 2 and type.shape[-2:] == (pairs, 2):
        return "rope_cos_sin"
    return "rope_cos"  # A table of sines looks the same. `bind` and `conventions` decide between them.


def mask_role(sizes: Sizes, argument: Value) -> str | None:
    """The role of a tensor that is applied to the attention's scores."""
    shape = argument.type.shape
    if len(shape) < 2 or shape[-1] < sizes.slots:
        return EXTRA if argument.type.is_float else None
    rows = shape[-2]
    if rows == sizes.length or rows >= sizes.slots:  # One for each token, or a table with one for each position.
        return "mask"
    return "padding_mask" if shape == (sizes.batch, sizes.slots) else None
