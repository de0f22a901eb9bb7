"""Collectives as plain operations on the tensors of all devices."""

import re
from functools import cache, reduce

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.sharding import Grid, Mesh, group_mode, meshes
from hloserve.model.errors import InputError

Shares = list[Value]  # One for each device.

COLLECTIVES = frozenset(
    {"all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute", "collective_broadcast"}
    | {"partition_id", "replica_id"}
)


class Collectives:
    """Rewrites collectives as arithmetic and slices. Devices that end up with the same tensor get the same value."""

    def __init__(self, builder: Builder, grid: Grid) -> None:
        self._builder, self._grid = builder, grid
        self._concatenate, self._slice = cache(builder.concatenate), cache(builder.slice_axis)
        self._reduced = cache(self._reduce)

    def apply(self, node: Node, operands: list[Shares]) -> list[Shares]:
        """Each of the node's results on every device, from each of its operands on every device."""
        devices = range(self._grid.devices)
        if node.name in ("partition_id", "replica_id"):
            is_partition, partitions = node.name == "partition_id", self._grid.partitions
            ids = [device % partitions if is_partition else device // partitions for device in devices]
            constants = {each: self._builder.constant(np.array(each, np.uint32)) for each in set(ids)}
            return [[constants[each] for each in ids]]
        if node.name == "collective_permute":
            pairs, (shares,) = np.reshape(node.numbers("source_target_pairs"), (-1, 2)).tolist(), operands
            sources = {target: source for source, target in self._process_groups(node, pairs)}
            return [[shares[sources[each]] if each in sources else self._zeros(shares[each]) for each in devices]]
        groups = {device: group for group in self._process_groups(node, self._listed_groups(node)) for device in group}
        if len(groups) < len(devices) and node.name != "collective_broadcast":
            raise InputError(f"the groups of this {node.name} have {len(groups)} of the {len(devices)} devices")
        return [[self._exchange(node, shares, groups.get(each), each) for each in devices] for shares in operands]

    def _exchange(self, node: Node, shares: Shares, group: list[int] | None, device: int) -> Value:
        """What one device has after a collective among its group."""
        if group is None:
            return self._zeros(shares[device])
        members = tuple(shares[each] for each in group)

        def own_part(whole: Value, axis: int) -> Value:
            size = whole.shape[axis] // len(group)
            return self._slice(whole, axis, group.index(device) * size, size)

        if node.name == "collective_broadcast":
            return members[0]
        if node.name == "all_gather":
            return self._concatenate(members, node.number("all_gather_dim"))
        if node.name == "all_to_all" and "split_dimension" not in node.attributes:
            raise InputError("an all_to_all of several tensors is not supported")
        if node.name == "all_to_all":
            parts = tuple(own_part(each, node.number("split_dimension")) for each in members)
            return self._concatenate(parts, node.number("concat_dimension"))
        total = self._reduced(node.regions[0], members)
        return total if node.name == "all_reduce" else own_part(total, node.number("scatter_dimension"))

    def _reduce(self, region: Graph, members: tuple[Value, ...]) -> Value:
        """Applies a reduction's scalar region to whole tensors."""
        builder, shape = self._builder, members[0].shape

        def combine(*operands: Value) -> Value:
            values = dict(zip(region.arguments, operands, strict=True))
            for node in region.nodes:
                type = node.result.type._replace(shape=shape)
                if node.name == "constant":
                    values[node.result] = builder.op("broadcast", builder.copy(node, []), type, broadcast_sizes=shape)
                else:
                    (values[node.result],) = builder.copy(node, [values[each] for each in node.operands], [type])
            return values[region.results[0]]

        return reduce(combine, (builder.convert(each, region.arguments[0].type.dtype) for each in members))

    def _listed_groups(self, node: Node) -> list[list[int]]:
        """A collective's `replica_groups`, without their padding. If it lists none, one group has every id."""
        attribute = node.attributes["replica_groups"]
        if isinstance(attribute, ir.DenseIntElementsAttr):
            rows = np.asarray(attribute).tolist() if len(attribute) else [range(self._devices_by_id(node).shape[-1])]
        elif by_axes := re.search(r"mesh = (.*), axes = (.*)", str(attribute)):
            rows = (meshes(self._builder.module).get(by_axes[1]) or Mesh.parse(by_axes[1])).groups(by_axes[2])
        else:
            raise InputError(f"replica groups of the form {str(attribute)[:60]} are not supported")
        return [[each for each in row if each >= 0] for row in rows]

    def _process_groups(self, node: Node, rows: list[list[int]]) -> list[list[int]]:
        """The groups of devices that these lists of ids stand for, each in the specification's order."""
        by_id, last = self._devices_by_id(node), max((each for row in rows for each in row), default=0)
        if by_id.shape[-1] == 1 and last:
            # PyTorch/XLA and others list a mesh's devices whatever the mode. With one id, nothing else can be meant.
            by_id = by_id.reshape(1, 1, -1)
        if last >= by_id.shape[-1]:
            raise InputError(
                f"this {node.name} lists the id {last}, but as {group_mode(node)} on {self._grid.replicas} replicas "
                f"of {self._grid.partitions} partitions its ids end at {by_id.shape[-1] - 1}"
            )
        return [apart[:, row].ravel().tolist() for row in rows for apart in by_id]

    def _devices_by_id(self, node: Node) -> np.ndarray:
        """The devices as [groups that one list of ids makes, members that one id adds to each, ids]."""
        grid = np.arange(self._grid.devices).reshape(self._grid)
        return {
            "cross_replica": grid.T[:, None],
            "cross_partition": grid[:, None],
            "cross_replica_and_partition": grid.T[None],
            "flattened_ids": grid.reshape(1, 1, -1),
        }[group_mode(node)]

    def _zeros(self, like: Value) -> Value:
        return self._builder.constant(np.zeros((), like.type.dtype), like.shape)
