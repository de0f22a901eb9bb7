"""Collectives as plain operations on the tensors of all devices."""

import re
from functools import cache, reduce

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.builder import Builder
from hlo.ir.graph import Graph, Node, Value
from hlo.ir.sharding import Mesh, meshes
from model.errors import InputError

Shares = list[Value]  # One for each device.

COLLECTIVES = frozenset(
    {"all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute", "collective_broadcast"}
    | {"partition_id", "replica_id"}
)


class Collectives:
    """Rewrites collectives as arithmetic and slices. Devices that end up with the same tensor get the same value."""

    def __init__(self, builder: Builder, devices: int, replicas: int) -> None:
        self._builder, self._devices, self._replicas = builder, devices, replicas
        self._partitions = devices // replicas
        self._concatenate, self._slice = cache(builder.concatenate), cache(builder.slice_axis)
        self._reduced = cache(self._reduce)

    def apply(self, node: Node, operands: list[Shares]) -> list[Shares]:
        """Each of the node's results on every device, from each of its operands on every device."""
        devices = range(self._devices)
        if node.name in ("partition_id", "replica_id"):
            is_partition = node.name == "partition_id"
            ids = [device % self._partitions if is_partition else device // self._partitions for device in devices]
            constants = {each: self._builder.constant(np.array(each, np.uint32)) for each in set(ids)}
            return [[constants[each] for each in ids]]
        if node.name == "collective_permute":
            pairs, (shares,) = node.numbers("source_target_pairs"), operands
            sources = dict(zip(pairs[1::2], pairs[::2], strict=True))
            return [[shares[sources[each]] if each in sources else self._zeros(shares[each]) for each in devices]]
        groups = self._groups(node)
        return [[self._exchange(node, shares, groups.get(each), each) for each in devices] for shares in operands]

    def _exchange(self, node: Node, shares: Shares, group: list[int] | None, device: int) -> Value:
        """What one device has after a collective among its group."""
        if group is None:
            return self._zeros(shares[device]) if node.name == "collective_broadcast" else shares[device]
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
            values = {x: builder.convert(y, x.type.dtype) for x, y in zip(region.arguments, operands, strict=True)}
            for node in region.nodes:
                type = node.result.type._replace(shape=shape)
                if node.name == "constant":
                    values[node.result] = builder.op("broadcast", builder.copy(node, []), type, broadcast_sizes=shape)
                else:
                    (values[node.result],) = builder.copy(node, [values[each] for each in node.operands], [type])
            return values[region.results[0]]

        return reduce(combine, members)

    def _groups(self, node: Node) -> dict[int, list[int]]:
        """For each device, the devices that it takes part in this collective with."""
        attribute = node.attributes["replica_groups"]
        if isinstance(attribute, ir.DenseIntElementsAttr):
            rows = np.asarray(attribute).tolist() if len(attribute) else [list(range(self._replicas))]
        elif by_axes := re.search(r"mesh = (.*), axes = (.*)", str(attribute)):
            rows = (meshes(self._builder.module).get(by_axes[1]) or Mesh.parse(by_axes[1])).groups(by_axes[2])
        else:
            raise InputError(f"replica groups of the form {str(attribute)[:60]} are not supported")
        rows = [[each for each in row if each >= 0] for row in rows]
        if sum(map(len, rows)) == self._replicas and "use_global_device_ids" not in node.attributes:
            # These are replicas. A channel joins all their partitions; without one, each partition is by itself.
            partitions = range(self._partitions)
            spans = [partitions] if "channel_handle" in node.attributes else [[each] for each in partitions]
            rows = [[each * len(partitions) + own for own in span for each in row] for row in rows for span in spans]
        return {device: row for row in rows for device in row}

    def _zeros(self, like: Value) -> Value:
        return self._builder.constant(np.zeros((), like.type.dtype), like.shape)
