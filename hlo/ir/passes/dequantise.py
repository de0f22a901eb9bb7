"""Makes an integer argument times its scales one floating-point argument."""

from hlo.ir.graph import WHOLE_VIEWS, Graph, Value
from hlo.ir.passes.arguments import Factored, factor
from hlo.ir.patterns import Op, Through, match

_CODES = Through(WHOLE_VIEWS, "codes")
_SCALES = Through(WHOLE_VIEWS, "scales")
_FORMS = (
    Op("multiply", Through(WHOLE_VIEWS, Op("subtract", _CODES, Through(WHOLE_VIEWS, "zeros"))), _SCALES),
    Op("multiply", _CODES, _SCALES),
    Op("multiply", _SCALES, _CODES),
)


def dequantise(graph: Graph) -> Factored:
    return factor(graph, [node.result for node in graph.nodes if node.name == "multiply" and _is_weight(node.result)])


def _is_weight(value: Value) -> bool:
    for form in _FORMS:
        found = match(form, value)
        if found and not any(each.node and each.node.name != "constant" for each in found.values()):
            codes = found["codes"]
            is_quantised = not codes.node and codes.type.dtype.itemsize == 1 and codes.type.dtype != bool
            if is_quantised and value.type.is_float and codes.type.size == value.type.size > found["scales"].type.size:
                return True
    return False
