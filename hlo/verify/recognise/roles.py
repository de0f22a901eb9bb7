"""Says what an argument must be, from the place where it meets the activations."""

from collections import defaultdict
from typing import NamedTuple

from hlo.ir.graph import LAYOUT, Node, Value, ancestors
from hlo.verify.recognise.flow import CACHE_WRITES, Flow
from hlo.verify.recognise.sizes import Sizes
from hlo.verify.recognise.stages import Place

EXTRA = "extra"  # A weight that a Llama does not have.
_NORMS = {"attention": "attention_norm", "feed-forward": "ffn_norm", "head": "final_norm"}
_PARTIAL_USES = CACHE_WRITES | {"slice", "dynamic_slice"}
_CARRIERS = LAYOUT - {"slice", "concatenate"} | {"convert"}


class Use(NamedTuple):
    argument: Value
    node: Node
    place: Place
    role: str | None  # None if it cannot be told.


class RoleFinder:
    def __init__(self, flow: Flow, sizes: Sizes, places: dict[Node, Place]) -> None:
        self._flow, self._sizes, self._places = flow, sizes, places
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in flow.graph.nodes:
            for operand in node.operands:
                self._users[operand].append(node)
        self._meetings = [
            (argument, operand, node)
            for node in places
            for operand in node.operands
            for argument in sorted(flow.leaves.get(operand, ()), key=lambda argument: argument.index)
        ]
        self._after: dict[Value, set[str | None]] = defaultdict(set)
        for argument, _, node in self._meetings:
            self._after[argument].add(places[node].after)

    def uses(self) -> list[Use]:
        uses = []
        for argument, operand, node in self._meetings:
            role = self._role(argument, operand, node)
            # What is cut up or written to may be a cache or a weight in a form that is not known here.
            if role == EXTRA and any(each.name in _PARTIAL_USES for each, _ in self.consumers(argument)):
                role = None
            uses.append(Use(argument, node, self._places[node], role))
        return uses

    def consumers(self, value: Value) -> list[tuple[Node, int]]:
        """The nodes that compute with the value, however it was reshaped on the way, and as which operand."""
        found = []
        for node in dict.fromkeys(self._users[value]):
            found += self.consumers(node.results[0]) if node.name in _CARRIERS else [(node, node.operands.index(value))]
        return found

    def _role(self, argument: Value, operand: Value, node: Node) -> str | None:
        place, type, product = self._places[node], argument.type, self._flow.products.get(node)
        if product and product.weight is argument:
            return next(role for role, each in place.block.products.items() if each is product)
        if argument is self._flow.tokens:
            return "tokens"
        if type.is_integer:
            return self._integer_role(argument, place)
        if type.size == 1 and not (type.dtype.kind == "c" or len(type.shape) > 1):
            return "true" if type.dtype == bool else self._scalar_role(argument, node, place)
        if place.part == "norm":
            is_weight = type.size == self._sizes.config.hidden_size
            return _NORMS[place.block.kind] if is_weight else EXTRA
        if place.after in ("wq", "wk", "wv"):
            return self._role_before_scores(argument, operand, node, place.after)
        if place.after == "scores":
            return self._mask_role(argument)
        return EXTRA if type.is_float else None

    def _integer_role(self, argument: Value, place: Place) -> str | None:
        sizes, shape, size = self._sizes, argument.type.shape, argument.type.size
        if size == 1 and self._only_wraps_negative_indices(argument):
            return "index_wrap"
        is_summed = any(node.name == "reduce_window" for node, _ in self.consumers(argument))  # Into positions.
        if is_summed or not self._after[argument] & {"wq", "wk", "wv"}:
            if place.block.kind == "head" and size in (1, sizes.batch):
                return "logit_position"
            return "padding_mask" if shape == (sizes.batch, sizes.slots) else None
        if shape[-1:] == (sizes.length,) and size in (sizes.length, sizes.batch * sizes.length):
            return "positions"
        return "start" if size in (1, sizes.batch) else None

    def _only_wraps_negative_indices(self, argument: Value) -> bool:
        """As `size` does in select(index < 0, index + size, index)."""
        return all(
            node.name == "add"
            and all((user.name, index) == ("select", 1) for user, index in self.consumers(node.results[0]))
            for node, _ in self.consumers(argument)
        )

    def _scalar_role(self, argument: Value, node: Node, place: Place) -> str | None:
        consumers = self.consumers(argument)
        names = {consumer.name for consumer, _ in consumers}
        if place.part == "norm":
            return "epsilon" if node.name == "add" else None
        if place.after == "scores" and names == {"select"}:
            return "mask_open" if consumers[0][1] == 1 else "mask_closed"
        if place.after in ("wq", "wk", "scores") and names <= {"multiply", "divide"}:
            if any(consumer is node for consumer, _ in consumers):
                return "scale"
            return "rope_scale" if place.after != "scores" else "mask_closed"
        return None

    def _role_before_scores(self, argument: Value, operand: Value, node: Node, after: str) -> str | None:
        config, type = self._sizes.config, argument.type
        pairs, is_shared = config.head_dim // 2, {"wq", "wk"} <= self._after[argument]
        if not is_shared and type.is_float:
            if after != "wq" and type.size == self._sizes.cache_size and len(type.shape) > 2:
                is_flat = type.shape[2:] == (config.kv_heads * config.head_dim,)
                is_known = is_flat or type.shape[-1] == config.head_dim
                return ("keys" if after == "wk" else "values") if is_known else None
            if len(type.shape) > 2 and node.name == "concatenate":
                return None  # A cache that grows.
            heads = config.heads if after == "wq" else config.kv_heads
            return f"b{after[1]}" if type.size == heads * config.head_dim and node.name != "multiply" else EXTRA
        sizes = self._sizes
        if sizes.batch > 1 and type.shape[:2] == (sizes.batch, sizes.length) and sizes.slots > sizes.length:
            return None  # Rows that were looked up outside, for each sequence.
        if type.dtype.kind == "c":
            return "rope_table" if type.shape[-1:] == (pairs,) else None
        if not type.is_float:
            return None
        if any(each.name in ("cosine", "sine", "exponential") for each in ancestors([operand])):
            return "rope_frequencies" if type.size == pairs else None
        if type.shape[-2:] == (pairs, 2) and len(type.shape) > 2:
            return "rope_cos_sin"
        return "rope_cos" if type.shape[-1] in (pairs, config.head_dim) else None  # Or its sines.

    def _mask_role(self, argument: Value) -> str | None:
        sizes, shape = self._sizes, argument.type.shape
        if len(shape) < 2 or argument.type.dtype.kind == "c" or shape[-1] < sizes.slots:
            return None
        if shape[-2] == sizes.length or shape[-2] >= sizes.slots:
            return "mask"
        return "padding_mask" if shape == (sizes.batch, sizes.slots) else None
