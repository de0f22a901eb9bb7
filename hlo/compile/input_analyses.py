"""Asks the analyses of a graph about a function's inputs, by their names."""

from collections.abc import Collection

from hlo.formats.program import Function
from hlo.ir.analyses.axes import FollowedAxis
from hlo.ir.analyses.inputs import Purpose, find_purposes
from hlo.ir.builder import without_effects
from hlo.ir.graph import Graph, Value
from hlo.ir.passes.pipeline import flatten, straighten


class InputAnalyses:
    """A function's graph at any symbolic sizes that it has, and the arguments that callers pass."""

    def __init__(self, function: Function) -> None:
        module, names = function.lower(function.example())
        self._passed = [slot.name for slot in function.inputs if not slot.default]
        self.graph: Graph = without_effects(straighten(flatten(module)))
        arguments = zip(names, self.graph.arguments, strict=True)
        self._inputs: dict[str, Value] = {
            name: value for name, value in arguments if isinstance(name, str) and name in self._passed
        }
        # A Core ML program is lowered for one size at a time, so its graph says nothing of the others.
        self.covers_all_sizes = all(
            self._inputs[slot.name].shape == slot.type.shape for slot in function.inputs if slot.name in self._inputs
        )

    def purposes(self) -> dict[str, Purpose]:
        """What each input is for. One that the module never gets has no uses."""
        found = find_purposes(self.graph, list(self._inputs.values()))
        return dict.fromkeys(self._passed, Purpose()) | dict(zip(self._inputs, found, strict=True))

    def ranked_sizes(self) -> list[int]:
        """The sizes of the axes that it takes an argmax along."""
        reductions = (node for node in self.graph.nodes if node.name == "reduce" and len(node.results) == 2)
        return [node.operands[0].shape[axis] for node in reductions for axis in node.numbers("dimensions")]

    def follow(self, names: Collection[str], axis: int) -> FollowedAxis | None:
        """Where this axis of these inputs goes. None if the module gets none of them."""
        axes = {value: axis for name, value in self._inputs.items() if name in names}
        return FollowedAxis(self.graph, axes) if axes else None
