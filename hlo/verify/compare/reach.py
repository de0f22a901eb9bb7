"""Extends a match from the module's own sizes to all positions up to the context."""

import logging
from collections.abc import Mapping

from hlo.formats.program import Function
from hlo.ir.tensors import TensorType
from hlo.verify.compare.guards import find_unaccounted
from hlo.verify.compare.terms import check_longer, check_past_range, table_rows
from hlo.verify.recognise.bind import Binding
from hlo.verify.recognise.lengths import FlexibleLength, OpenLength
from hlo.verify.recognise.origins import Origins

logger = logging.getLogger("hloserve")

OPEN_CONTEXT = 4096  # For a symbolic length with no bound. A module does not say what it was trained for.
MOST_BY_DEFAULT = 32768  # For one with a bound. Checking a mask takes time in proportion to the square of this.
_SPARE_SLOTS = 5


def check_reach(function: Function, types: Mapping[str, TensorType], binding: Binding, context: int | None) -> int:
    """Checks a module whose stages agree with the model's, and returns the longest text for which it shows that.

    `types` are those that it was bound at, and `context` is the one that it is to be served at, if any is given.
    """
    origins = Origins(binding, binding.signature.reach)
    open = FlexibleLength(function, binding) if function.own_dump else OpenLength(function, types, binding)
    if open.exists:
        wanted = context or (min(open.longest, MOST_BY_DEFAULT) if open.is_bounded else OPEN_CONTEXT)
        long = _origins_at(open, wanted)
        if binding.signature.reach <= (rows := table_rows(long)) < long.context:
            long = _origins_at(open, int(rows))
        open.check_sizes(long.context)
        if long.context > MOST_BY_DEFAULT:
            logger.info("Checking its mask at all %d positions. A shorter context is quicker.", long.context)
        check_longer(origins, long)
        if suspect := find_unaccounted(long):
            raise suspect.unsettled()
        origins = long
    if context and context > origins.context and binding.signature.find("positions", "start"):
        check_past_range(Origins(origins.binding, context))
    return _with_spare_slots(function, origins.context) if function.own_dump else origins.context


def _with_spare_slots(function: Function, reach: int) -> int:
    """A Core ML program is run a few slots short of the end of its state, to show that it does not read those."""
    declared = {sizes[-1][1] for sizes in function.ranges.values() if sizes}
    stored = {size for slot in function.inputs for size in slot.type.shape}
    return min((size for size in declared & stored if reach < size <= reach + _SPARE_SLOTS), default=reach)


def _origins_at(open: OpenLength | FlexibleLength, context: int) -> Origins:
    binding = open.bind(context)
    return Origins(binding, binding.signature.reach)
