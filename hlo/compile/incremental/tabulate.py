"""Evaluates what depends on the position alone, at every position. That is how such a value is proved to be right."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hlo.compile.incremental.operations import compute, require_known
from hlo.compile.lowering.residents import Residents
from hlo.ir.graph import Value, ancestors
from hlo.ir.slice import on_cpu
from hlo.ir.workarounds import safe_options


class Tabulator:
    """Knows the values of a graph's resident arguments, which are all but its first `inputs`."""

    def __init__(self, residents: Residents, inputs: int) -> None:
        self.residents, self._inputs = residents, inputs

    def inputs_of(self, values: Sequence[Value]) -> set[int]:
        """The indices of the inputs that these values depend on."""
        return {each.index for each in _arguments_of(values) if each.index < self._inputs}

    def over(
        self, values: Sequence[Value], variable: Value, count: int, given: Mapping[Value, Any] = {}
    ) -> list[np.ndarray]:
        """The values for each number of a scalar argument below `count`, along a new first axis."""

        def at_each(evaluate: Callable[..., Any], numbers: jax.Array) -> Any:
            return jax.vmap(lambda number: evaluate({**given, variable: number}))(numbers)

        return self.run(values, at_each, np.arange(count, dtype=variable.type.dtype))

    def run(self, values: Sequence[Value], function: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """`function` on the CPU. It takes a function from the inputs to the values, and then these arrays."""
        require_known(ancestors(values))
        resident = [each for each in _arguments_of(values) if each.index >= self._inputs]

        def traced(given: list[jax.Array], *arrays: jax.Array) -> Any:
            known = dict(zip(resident, given, strict=True))
            return function(lambda inputs: compute(values, known | inputs), *arrays)

        cpu = jax.devices("cpu")[0]
        with jax.enable_x64(True), jax.default_device(cpu):
            run = jax.jit(traced, compiler_options=safe_options(cpu))
            return jax.device_get(run([on_cpu(self.residents.array(each)) for each in resident], *arrays))


def _arguments_of(values: Sequence[Value]) -> Iterable[Value]:
    operands = (operand for node in ancestors(values) for operand in node.operands)
    return dict.fromkeys(each for each in (*values, *operands) if not each.node)
