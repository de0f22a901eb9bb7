"""What each input of a text model's function is: its token ids, their positions, a mask, a cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlo.compile.input_analyses import InputAnalyses
from hlo.formats.inputs import listing
from hlo.formats.program import Function, Slot
from hlo.ir.analyses.inputs import Purpose
from hlo.ir.graph import WRITES
from hlo.ir.tensors import ANY
from hloserve.model.errors import InputError

PER_TOKEN = ("tokens", "padding_mask", "positions")  # In the order of transformers' arguments.
# Beside those. A start is the first token's position, and a pick chooses the token whose logits are given.
ROLES = (*PER_TOKEN, "start", "mask", "token_types", "cache", "pick")
_PADDED_VOCABULARY = 0.1  # The share by which a model's table and its head may differ in their number of tokens.
_TOKEN_TYPES = 4  # A table with no more rows than this is not one of positions.
_BY_NAME = {  # The first word that a name contains decides.
    "mask": "padding_mask",
    **dict.fromkeys(("type", "segment"), "token_types"),
    "start": "start",
    "pos": "positions",
    **dict.fromkeys(("token", "ids"), "tokens"),
}


class Inputs(NamedTuple):
    """The inputs that a caller must pass."""

    roles: dict[Slot, str]
    guessed: list[Slot]  # Those whose role only their order gave, but for the tokens.
    purposes: Mapping[str, Purpose]
    lengths: tuple[int, int]  # The least that every input allows, and the most or ANY.
    writes: bool  # Whether the function writes into a tensor, as it would into a cache.

    @property
    def tokens(self) -> Slot:
        return next(slot for slot, role in self.roles.items() if role == "tokens")

    @property
    def vocabularies(self) -> frozenset[int]:
        """The rows of the tables in which the tokens are looked up."""
        return self.purposes[self.tokens.name].table_rows


def read_inputs(
    function: Function,
    declared: Mapping[str, str] | None = None,
    slots: Sequence[Slot] | None = None,
    *,
    is_encoder: bool = False,
    analyses: InputAnalyses | None = None,
) -> Inputs:
    """Raises InputError if an input's role cannot be told.

    `declared` has the roles that are known already, by name. `slots` takes the place of the function's own inputs.
    A caller that has the function's `analyses` passes them, which spares building its graph again.
    """
    slots = [slot for slot in function.inputs if not slot.default] if slots is None else slots
    analyses = analyses or InputAnalyses(function)
    purposes = analyses.purposes()
    widths = [slot.type.shape[-1] for slot in function.outputs if slot.type.is_float and slot.type.shape]
    rows = [each for slot in slots for each in purposes[slot.name].table_rows]
    # An encoder has no logits to tell its vocabulary by, but that is its largest table.
    roles = known_roles(
        slots, declared or {}, purposes, sorted(rows)[-1:] if is_encoder else widths + analyses.ranked_sizes()
    )
    if is_encoder:
        roles = _with_encoder_roles(slots, roles, purposes)
    guessed = {} if declared or is_encoder else _by_order(slots, roles)
    roles |= guessed
    tokens = [slot for slot, role in roles.items() if role == "tokens" and len(slot.type.shape) <= 2]
    if not tokens:
        raise InputError("it takes no token ids")
    if unknown := [x for x in slots if x not in roles or (roles[x] == "tokens" and x is not tokens[0])]:
        raise cannot_tell(unknown)
    limits = [function.ranges[x.name][-1] for x in roles if function.ranges.get(x.name) and x.type.shape[-1] == ANY]
    lengths = max((low for low, _ in limits), default=1), min((high for _, high in limits if high >= 0), default=ANY)
    writes = any(node.name in WRITES and node.result.type.is_float for node in analyses.graph.nodes)
    return Inputs(roles, [slot for slot in guessed if slot is not tokens[0]], purposes, lengths, writes)


def cannot_tell(slots: Sequence[Slot]) -> InputError:
    return InputError(f"what to pass as {listing(slots)} cannot be told; give values with --inputs or --weights")


def known_roles(
    slots: Sequence[Slot], declared: Mapping[str, str], purposes: Mapping[str, Purpose], widths: Sequence[int]
) -> dict[Slot, str]:
    """The roles that are declared or that the names give, and else those that the inputs' uses show.

    `widths` are those of the values that may be logits.
    """
    roles = {slot: role for slot in slots if (role := declared.get(slot.name) or _named_role(slot))}
    others = [slot for slot in slots if slot not in roles]

    def has_a_row_for_each_logit(slot: Slot) -> bool:
        return any(is_vocabulary(rows, width) for rows in purposes[slot.name].table_rows for width in widths)

    if "tokens" not in roles.values() and (tokens := next(filter(has_a_row_for_each_logit, others), None)):
        roles[tokens] = "tokens"
    # Ids that are not looked up in a table, as one-hot rows are not, are told by their order.
    for slot in others if "tokens" in roles.values() else [each for each in others if each.type.is_integer][1:]:
        purpose, is_scalar = purposes[slot.name], slot.type.is_static and slot.type.size == 1
        is_position = purpose.is_angle or purpose.places_a_write or max(purpose.table_rows, default=0) > _TOKEN_TYPES
        if purpose.is_written:
            roles.setdefault(slot, "cache")
        elif purpose.mask and not is_scalar and not purpose.places_a_write:
            roles.setdefault(slot, "mask" if len(slot.type.shape) > 2 else "padding_mask")
        elif slot.type.is_integer and is_position:
            roles.setdefault(slot, "start" if is_scalar else "positions")
        elif slot.type.is_integer and is_scalar and purpose.picks:
            roles.setdefault(slot, "pick")
    # Beside a cache, one more integer for each token says how far the cache is filled. The masks' proof tests that.
    for slot in (each for each in others if "cache" in roles.values() and purposes[each.name].bounds_a_count):
        roles.setdefault(slot, "positions")
    return roles


def is_vocabulary(table_rows: int, logits: int) -> bool:
    return abs(table_rows - logits) <= _PADDED_VOCABULARY * table_rows


def _with_encoder_roles(
    slots: Sequence[Slot], known: Mapping[Slot, str], purposes: Mapping[str, Purpose]
) -> dict[Slot, str]:
    """Beside the known roles: what indexes a small table has the tokens' types, and what indexes none is a mask."""
    roles = dict(known)
    for slot in (each for each in slots if each not in known):
        if (role := "token_types" if purposes[slot.name].table_rows else "padding_mask") not in roles.values():
            roles[slot] = role
    return roles


def _by_order(slots: Sequence[Slot], known: Mapping[Slot, str]) -> dict[Slot, str]:
    roles: dict[Slot, str] = {}
    for slot in (each for each in slots if each not in known and each.type.is_integer):
        order = PER_TOKEN if len(slot.type.shape) == 2 else ("tokens", "positions")
        unused = [role for role in order if role not in (*known.values(), *roles.values())]
        if slot.type.is_static and slot.type.size == 1:
            roles[slot] = "start"
        elif unused:
            roles[slot] = unused[0]
    return roles


def _named_role(slot: Slot) -> str | None:
    if slot.name.rpartition(".")[2] in ("keys", "values") and slot.type.is_float:  # As in our own bundles.
        return "cache"
    named = next((role for word, role in _BY_NAME.items() if word in slot.name.lower()), None)
    if named == "padding_mask":
        return "mask" if len(slot.type.shape) > 2 else named
    return named if slot.type.is_integer else None
