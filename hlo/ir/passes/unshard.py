"""Writes a sharded program for one device. Each device's share is computed apart, and a collective is arithmetic.

Work that is the same on several devices is done once.
"""

import math
import re
from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.collectives import COLLECTIVES, Collectives, Shares
from hlo.ir.graph import Graph, Node, Origin, Value, walk
from hlo.ir.sharding import Tiling, device_count, frontend_attribute, meshes, process_grid, shardy_tilings, xla_tiling
from hloserve.model.errors import InputError, about

Shape = tuple[int, ...]

MAX_OPERATIONS = 1_000_000  # Of all devices together.
_ENTRIES = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
_EXITS = ("SPMDShardToFullShape", "xla.sdy.LocalToGlobalShape")


def is_manual(node: Node) -> bool:
    """Whether it goes between whole tensors and the tiles that devices hold."""
    return node.kind == "sdy.manual_computation" or node.target in (*_ENTRIES, *_EXITS)


def takes_tiles(graph: Graph) -> bool:
    """Whether the function is one device's program, whose arguments and results are that device's tiles."""
    is_collective = any(node.name in COLLECTIVES for node in graph.walk())
    is_per_device = (is_collective or graph.module.is_partitioned) and device_count(graph) > 1
    return is_per_device and not any(map(is_manual, graph.walk()))


def is_sharded(graph: Graph) -> bool:
    return any(is_manual(node) or node.name in COLLECTIVES for node in graph.walk()) or takes_tiles(graph)


def unshard(graph: Graph, arguments: Sequence[Shape | None] = (), results: Sequence[Shape | None] = ()) -> Graph:
    """The graph for one device, which takes and returns whole tensors.

    Where a function takes tiles and does not say of what, `arguments` and `results` give the whole shapes, and devices
    hold tiles in row-major order. Without a shape, the devices' tensors are stacked on a new first axis, as by `pmap`.
    """
    if not is_sharded(graph):
        return graph
    devices = _Devices(graph)
    builder, wholes_in, wholes_out = devices.builder, dict(enumerate(arguments)), dict(enumerate(results))
    if not takes_tiles(graph):
        outputs = devices.run(graph, [[builder.argument(each)] * devices.count for each in graph.arguments])
        return builder.finish([shares[0] for shares in outputs], graph.line)
    outputs = devices.run(graph, [devices.add_argument(each, wholes_in.get(each.index)) for each in graph.arguments])
    return builder.finish(
        [devices.whole_result(each, wholes_out.get(index)) for index, each in enumerate(outputs)], graph.line
    )


class _Devices:
    """Runs a graph on every device at once, by adding each one's operations to a builder."""

    def __init__(self, graph: Graph) -> None:
        grid = process_grid(graph)
        self.builder, self.count = Builder(graph.module), grid.devices
        if self.count * sum(1 for _ in graph.walk()) > MAX_OPERATIONS:
            raise InputError(f"on its {self.count} devices it has more than the limit of {MAX_OPERATIONS:,} operations")
        self.builder.origin = Origin(graph.line)
        self._module, self._meshes = graph.module, meshes(graph.module)
        self._collectives = Collectives(self.builder, grid)
        self._slice, self._concatenate = cache(self.builder.slice), cache(self.builder.concatenate)

    def run(self, graph: Graph, arguments: list[Shares]) -> list[Shares]:
        values = dict(zip(graph.arguments, arguments, strict=True))
        for node in graph.nodes:
            self.builder.origin = node.origin
            operands = [values[operand] for operand in node.operands]
            if node.kind == "sdy.manual_computation":
                results = self._manual_computation(node, operands)
            else:
                with about(f"line {node.line}"):
                    results = self._node(node, operands)
            values.update(zip(node.results, results, strict=True))
        return [values[result] for result in graph.results]

    def add_argument(self, argument: Value, whole: Shape | None) -> Shares:
        """Adds a whole argument in place of one that was a tile, and returns each device's tile of it."""
        builder, tile, attributes = self.builder, argument.shape, self._module.entry().attributes
        described = list(map(str, ir.ArrayAttr(attributes["arg_attrs"]))) if "arg_attrs" in attributes else []
        own = described[argument.index] if argument.index < len(described) else ""
        annotation = re.search(r'mhlo\.sharding = "([^"]*)"', own)
        tiling = xla_tiling(annotation[1], len(tile), self.count) if annotation else self._in_order(tile, whole)
        if not tiling:
            stack = builder.argument(argument.type._replace(shape=(self.count, *tile)))
            return [builder.reshape(builder.slice_axis(stack, 0, device, 1), tile) for device in range(self.count)]
        shape = tuple(size * count for size, count in zip(tile, tiling.counts, strict=True))
        return self._scatter([builder.argument(argument.type._replace(shape=shape))] * self.count, tiling)

    def whole_result(self, shares: Shares, whole: Shape | None) -> Value:
        """Joins the devices' tiles of a result."""
        tile = shares[0].shape
        if not (tiling := self._in_order(tile, whole)):
            return self.builder.concatenate([self.builder.reshape(each, (1, *tile)) for each in shares], 0)
        if len(distinct := list(dict.fromkeys(shares))) == math.prod(tiling.counts):  # The others hold copies.
            order = list(np.ndindex(tiling.counts))
            tiling = tiling._replace(tiles=[order[distinct.index(each)] for each in shares])
        return self._gather(shares, tiling)[0]

    def _in_order(self, tile: Shape, whole: Shape | None) -> Tiling | None:
        """The row-major tiling of `whole` into tiles of this shape, or None if there is none."""
        if whole is None or len(whole) != len(tile) or any(not b or a % b for a, b in zip(whole, tile, strict=True)):
            return None
        counts = tuple(a // b for a, b in zip(whole, tile, strict=True))
        return Tiling.in_order(counts, self.count) if all(counts) and not self.count % math.prod(counts) else None

    def _node(self, node: Node, operands: list[Shares]) -> list[Shares]:
        if is_manual(node):
            return self._boundary(node, operands)
        if node.name in COLLECTIVES:
            return self._collectives.apply(node, operands)
        if any(inner.name in COLLECTIVES or is_manual(inner) for inner in walk(node)):
            raise InputError(f"this {node.name} has collectives inside it, and cannot be unrolled")
        by_device = [tuple(shares[device] for shares in operands) for device in range(self.count)]
        copies: dict[tuple[Value, ...], list[Value]] = {}
        for device, own in enumerate(by_device):
            if own not in copies:
                self.builder.origin = node.origin._replace(device=None if len(set(by_device)) == 1 else device)
                copies[own] = self.builder.copy(node, own)
        return [[copies[own][result.index] for own in by_device] for result in node.results]

    def _manual_computation(self, node: Node, operands: list[Shares]) -> list[Shares]:
        with about(f"line {node.line}"):
            into, out = (self._shardy(node, key) for key in ("in_shardings", "out_shardings"))
        tiles = [self._scatter(*each) for each in zip(operands, into, strict=False)]
        results = self.run(node.regions[0], tiles + operands[len(tiles) :])
        self.builder.origin = node.origin
        return [self._gather(*each) for each in zip(results, out, strict=True)]

    def _boundary(self, node: Node, operands: list[Shares]) -> list[Shares]:
        """Rewrites one of the custom calls that stand at both ends of a manual computation in HLO."""
        is_entry = node.target in _ENTRIES
        if str(node.target).startswith("xla.sdy."):
            tilings = self._shardy(node, "in_shardings" if is_entry else "out_shardings")
        else:  # The annotation is on the side that has the whole tensor.
            whole = node.operands[0] if is_entry else node.result
            text = str(whole.node.attributes.get("mhlo.sharding")) if whole.node else ""
            tilings = [xla_tiling(text, len(whole.shape), self.count)]
        move = self._scatter if is_entry else self._gather
        results = [move(*each) for each in zip(operands, tilings, strict=True)]
        if not node.results or not isinstance(node.result.ir_type, ir.TupleType):
            return results
        by_device = list(zip(*results, strict=True))
        tuples = {own: self.builder.op("tuple", own, node.result) for own in dict.fromkeys(by_device)}
        return [[tuples[own] for own in by_device]]

    def _shardy(self, node: Node, key: str) -> list[Tiling]:
        if hints := node.attributes.get("mhlo.frontend_attributes"):
            text, axes = (frontend_attribute(hints, f"xla.sdy.{each}") for each in (key, "manual_axes"))
        else:
            text, axes = str(node.attributes[key]), str(node.attributes["manual_axes"])
        return shardy_tilings(text, re.findall(r'"([^"]*)"', axes), self._meshes, self.count)

    def _scatter(self, shares: Shares, tiling: Tiling) -> Shares:
        shape = tuple(size // count for size, count in zip(shares[0].shape, tiling.counts, strict=True))
        starts = [tuple(index * size for index, size in zip(tile, shape, strict=True)) for tile in tiling.tiles]
        origin, tiles = self.builder.origin, []
        for device, (whole, start) in enumerate(zip(shares, starts, strict=True)):
            self.builder.origin = origin._replace(device=device)
            tiles.append(self._slice(whole, start, shape))
        self.builder.origin = origin
        return tiles

    def _first(self, copies: tuple[Value, ...]) -> Value:
        """The first of several devices' copies of one tile, which is the one that XLA would return.

        If they have not computed it alike, a collective may be missing. The others' work then stays in the graph, since
        only all the shares together can be compared with a whole tensor.
        """
        if len(copies) == 1:
            return copies[0]
        builder, shape = self.builder, copies[0].shape
        stack = builder.concatenate([builder.reshape(each, (1, *shape)) for each in copies], 0)
        return builder.reshape(builder.slice_axis(stack, 0, 0, 1), shape)

    def _gather(self, shares: Shares, tiling: Tiling) -> Shares:
        holders = list(zip(tiling.groups, tiling.tiles, strict=True))

        def join(group: Shape, index: Shape) -> Value:
            if len(index) == len(tiling.counts):
                copies = [each for each, holder in zip(shares, holders, strict=True) if holder == (group, index)]
                return self._first(tuple(dict.fromkeys(copies)))
            parts = tuple(join(group, (*index, each)) for each in range(tiling.counts[len(index)]))
            return self._concatenate(parts, len(index))

        wholes = {group: join(group, ()) for group in dict.fromkeys(tiling.groups)}
        return [wholes[group] for group in tiling.groups]
