"""Finds an operation of the right module without which two values agree.

It places what the locator's sketches cannot see: a reordering, and a change to a few elements.
"""

from collections.abc import Sequence
from itertools import islice

import jax

from hlo.compare.joint import JointGraph
from hlo.compare.place import Place
from hlo.compare.trials import Refutation, cost
from hlo.ir.error import relative_error
from hlo.ir.graph import Node, ancestors
from hlo.ir.interpreter import Interpreter
from hlo.ir.views import scalar_of

_BUDGET = 2.5  # Seconds, by `cost`.
_CURED = 0.01  # The share of the error that may be left.


def find_superfluous(found: Refutation, near: Place) -> Place | None:
    """Operations of a kind that the left lacks are tried first, and then the others by their distance from `near`."""
    (trials, outcome), joint, interpreter = found, found.trials.joint, Interpreter()
    values, load = joint.values(outcome.pair), trials.loader(outcome.trial)
    (expected,), nodes = interpreter.run(values[:1], load), ancestors([outcome.pair.right])
    usual = {node.name for node in joint.left.graph.nodes}
    middle = next((node.order for node in nodes if node.origin == near.origin), nodes[-1].order if nodes else 0)
    ranked = sorted(nodes, key=lambda node: (node.name in usual, abs(node.order - middle)))
    candidates = {(node.origin.site, node.form, at): node for node in ranked for at in _passed_operands(node, joint)}
    for (site, form, at), node in islice(candidates.items(), int(_BUDGET / cost(nodes))):
        # One operation of the file has a copy for each device, and for each turn of a loop.
        copies = {joint.merged[x.result].node: x for x in nodes if (x.origin.site, x.form) == (site, form)}

        def omit(
            merged: Node, operands: Sequence[jax.Array], _: object, copies: dict = copies, at: int = at
        ) -> list | None:
            if merged not in copies or len(operands) != len(merged.operands):
                return None
            return [operands[merged.operands.index(joint.merged[copies[merged].operands[at]])]]

        (actual,) = interpreter.observing(omit).run(values[1:], load)
        error = relative_error(actual, expected)
        if error <= outcome.tolerance and error <= _CURED * outcome.error:
            return Place(node.origin, node.name)
    return None


def _passed_operands(node: Node, joint: JointGraph) -> list[int]:
    """The operands that could stand for the node's result."""
    if len(node.results) != 1 or joint.merged[node.result] in joint.shared:
        return []
    alike = [at for at, each in enumerate(node.operands) if each.type == node.result.type]
    return [at for at in alike if scalar_of(node.operands[at]) is None] or alike[:1]
