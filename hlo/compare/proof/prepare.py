"""Rewrites a module for the prover: no branches, complex products or dead guards, and erf for its approximations."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxlib.mlir import ir

from hlo.compare.constants import unit_roundoff
from hlo.compare.domain import Domain
from hlo.compare.guards import RealRanges, is_flag
from hlo.compare.side import Side, Source
from hlo.compare.uses import VIEWS
from hlo.ir.algebra.ranges import Range
from hlo.ir.analyses.ranges import type_range
from hlo.ir.analyses.weights import is_weight
from hlo.ir.builder import Builder, rewrite
from hlo.ir.dimensions import dot_axes
from hlo.ir.graph import LAYOUT, LOOKUPS, Graph, Node, Value
from hlo.ir.passes.approximations import recognise_approximations
from hlo.ir.passes.normalise import normalise
from hlo.ir.passes.roundings import holds_whole_numbers
from hlo.ir.patterns import Op, Rules, behind
from hlo.ir.simplify import simplify
from hlo.ir.tensors import TensorType, leaf_types
from hlo.ir.views import scalar_of, size_of

_rules = Rules()


def prepare(side: Side, domains: Mapping[Source, Domain]) -> Side:
    graph = recognise_approximations(simplify(normalise(rewrite(side.graph, _rules, in_regions=False))))
    sources = dict(zip(graph.arguments, side.sources, strict=True))
    return replace(side, graph=_without_dead_guards(graph, argument_ranges(sources, domains)))


def argument_ranges(sources: Mapping[Value, Source], domains: Mapping[Source, Domain]) -> dict[Value, Range]:
    """The ranges of the integers. One that the modules take in two types fits the narrower."""
    return {
        argument: domains[source].range if source in domains else type_range(source.type.dtype)
        for argument, source in sources.items()
        if source.type.is_integer
    }


@_rules.on(Op("custom_call", "x"))
def _top_k(builder: Builder, node: Node, x: Value) -> list[Value] | None:
    """jax.export and XLA's optimiser each write it as a call of their own. XLA's returns a tuple."""
    if node.target not in ("TopK", "mhlo.topk") or "largest = false" in str(node.attributes.get("mhlo.attributes")):
        return None
    types = [leaf for each in node.results for leaf in leaf_types(each.ir_type)]
    with builder.context:
        k = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), TensorType.of(types[0]).shape[-1])
    results = builder.add("chlo.top_k", [x], types, {"k": k})
    return results if len(node.results) == 2 else builder.add("stablehlo.tuple", results, node.results)


@_rules.on(Op(("real", "imag"), "z"))
def _complex_as_reals(builder: Builder, node: Node, z: Value) -> Value | None:
    """Takes the part before the arithmetic, so that a rotation by complex numbers meets one by cosines and sines."""

    def part(name: str, value: Value) -> Value:
        return builder.op(name, [value], value.type._replace(dtype=node.result.type.dtype))

    if not (source := z.node) or z.type.dtype.kind != "c":
        return None
    if source.name == "complex":
        return source.operands[node.name == "imag"]
    if source.name == "multiply":
        (a, b), (c, d) = ((part("real", each), part("imag", each)) for each in source.operands)
        name, terms = ("subtract", ([a, c], [b, d])) if node.name == "real" else ("add", ([a, d], [b, c]))
        return builder.op(name, [builder.op("multiply", each, node.result) for each in terms], node.result)
    if source.name in LAYOUT | LOOKUPS | {"add", "subtract", "negate", "select"}:
        operands = [part(node.name, each) if each.type.dtype.kind == "c" else each for each in source.operands]
        return builder.copy(source, operands, [node.result])[0]
    return None


@_rules.on(Op("add", Op("add", "x", "large", bind="inner"), "small"))
def _absorbed_constant(
    builder: Builder, node: Node, x: Value, large: Value, inner: Value, small: Value
) -> Value | None:
    """A second epsilon that is within the rounding of the first, as Core ML adds to every root."""
    first, second = (scalar_of(behind(each, VIEWS)) for each in (large, small))
    is_absorbed = first and second and abs(second) <= 2 * unit_roundoff(np.dtype(np.float32)) * abs(first)
    return inner if is_absorbed and inner.type.is_float and inner.type.dtype.itemsize <= 4 else None


@_rules.on(Op("dot_general"))
def _rows_times_weight(builder: Builder, node: Node) -> Value | None:
    """A product with a weight as one of two matrices, so that its operand and its result have one order of elements."""
    axes, sides = dot_axes(node), [side for side in (1, 0) if is_weight(node.operands[side])]
    if not sides or axes[0].batch or not node.result.type.size:
        return None
    x, weight = node.operands if sides[0] else node.operands[::-1]
    own, theirs = axes if sides[0] else axes[::-1]
    summed, inputs = sorted(zip(theirs.contracted, own.contracted, strict=True)), size_of(x, own.contracted)
    shape = size_of(x, own.free), size_of(weight, theirs.free)
    rows = builder.reshape(builder.transpose(x, [*own.free, *(axis for _, axis in summed)]), [shape[0], inputs])
    matrix = builder.reshape(builder.transpose(weight, [*sorted(theirs.contracted), *theirs.free]), [inputs, shape[1]])
    product = builder.op("dot", [rows, matrix], node.result.type._replace(shape=shape))
    return builder.reshape(product if sides[0] else builder.transpose(product, [1, 0]), node.result.shape)


@_rules.on(Op(("if", "case"), "choice"))
def _branch_as_selects(builder: Builder, node: Node, choice: Value) -> list[Value] | None:
    """Computes every branch. A loop stays in its branch, since it might not end elsewhere."""
    if any(each.type.dtype == object for each in node.results):
        return None
    if any(each.name == "while" for region in node.regions for each in region.walk()):
        return None
    *earlier, results = (builder.splice(region, node.operands[1:], node.origin.calls) for region in node.regions)
    builder.origin = node.origin
    for index, branch in enumerate(earlier):  # The last branch is for every index that has none of its own.
        number = builder.constant(np.array(index, choice.type.dtype))
        is_taken = choice if node.name == "if" else builder.compare("EQ", choice, number)
        results = [builder.op("select", [is_taken, yes, no], no) for yes, no in zip(branch, results, strict=True)]
    return results


def _without_dead_guards(graph: Graph, given: Mapping[Value, Range]) -> Graph:
    ranges = RealRanges({})

    def rule(builder: Builder, node: Node) -> Value | None:
        if node.name == "reduce_precision" and holds_whole_numbers(x := node.operands[0]):
            return x if ranges[x].largest_size <= 2 ** (node.number("mantissa_bits") + 1) else None
        if node.name != "compare":
            return ranges.passed_operand(node)
        if (number := ranges[node.result].number) is not None:
            return builder.constant(np.array(bool(number)), node.result.shape)
        for mask, other in (node.operands, node.operands[::-1]):
            if is_flag(mask, ranges) and scalar_of(other) is not None:  # It asks for the mask, or for its opposite.
                flags = builder.convert(mask, bool)
                keeps = RealRanges({mask: Range.at(1)})[node.result].number
                return flags if keeps else builder.op("not", [flags], flags)
        return None

    builder = Builder(graph.module, rule)
    arguments = [builder.argument(each) for each in graph.arguments]
    ranges |= {arguments[each.index]: own for each, own in given.items()}
    return simplify(builder.finish(builder.splice(graph, arguments), graph.line))
