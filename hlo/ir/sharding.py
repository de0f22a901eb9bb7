"""A module's devices, and which tile of a tensor each holds, read from Shardy's annotations or XLA's."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlo.ir.graph import Graph, Node
from hlo.ir.module import Module
from hlo.ir.operations import symbol
from hloserve.model.errors import InputError

MAX_DEVICES = 1 << 16
_SHARDY = re.compile(r"<(@[\w.$-]+|mesh<[^>]*>), \[((?:\{[^}]*\}(?:p\d+)?(?:, )?)*)\]")
_TILES = re.compile(r"devices=\[([\d,]+)\](?:<=)?([^\s}]+)")
_AXIS = re.compile(r"""['"]([\w.$-]+)['"](?:(?::|, sub_axis_info = )\((\d+)\)(\d+))?""")
# With a channel, these stay within a replica. The other collectives then join the partitions of several.
_WITHIN_A_REPLICA = ("all_to_all", "collective_broadcast", "collective_permute")

# StableHLO's four ways to make groups of devices from the ids that a collective lists.
GroupMode = Literal["cross_replica", "cross_partition", "cross_replica_and_partition", "flattened_ids"]


class Grid(NamedTuple):
    """StableHLO's process grid. A device's number is replica * partitions + partition."""

    replicas: int
    partitions: int

    @property
    def devices(self) -> int:
        return self.replicas * self.partitions


class Tiling(NamedTuple):
    """How one tensor is divided among the devices."""

    counts: tuple[int, ...]  # Of tiles, along each axis of the tensor.
    tiles: list[tuple[int, ...]]  # For each device, the index of its tile.
    groups: list[tuple[int, ...]]  # Equal for the devices that hold tiles of one tensor.

    @classmethod
    def in_order(cls, counts: tuple[int, ...], devices: int) -> "Tiling":
        """The tiling in row-major order. If there are more devices than tiles, neighbours hold copies."""
        tiles = list(np.ndindex(counts))
        return cls(counts, [tiles[device * len(tiles) // devices] for device in range(devices)], [()] * devices)


class Mesh(NamedTuple):
    """Devices arranged along named axes."""

    axes: dict[str, int]
    device_ids: list[int]

    @classmethod
    def parse(cls, text: str) -> "Mesh":
        axes = {name: int(size) for name, size in re.findall(r"""['"]([^'"]*)['"]=(\d+)""", text)}
        listed = re.search(r"device_ids=(?:\[([\d, ]*)\]|\((.*)\))", text) if axes else None
        return cls(axes, device_order((listed[1] or listed[2]) if listed else f"[{math.prod(axes.values())}]"))

    def groups(self, axes: str) -> list[list[int]]:
        """The devices that differ only along some axes, or parts of axes, such as 'a','b':(2)4."""
        groups: dict[tuple[int, ...], list[tuple[list[int], int]]] = {}
        for device, place in zip(self.device_ids, np.ndindex(*self.axes.values()), strict=True):
            rest, rank = dict(zip(self.axes, place, strict=True)), []
            for name, before, size in _AXIS.findall(axes):
                if name not in self.axes:
                    raise InputError(f"the mesh has no axis named {name}")
                count = int(size or self.axes[name])
                stride = max(1, self.axes[name] // max(1, int(before or 1) * count))
                rank.append(rest[name] // stride % count)
                rest[name] -= rank[-1] * stride
            groups.setdefault(tuple(rest.values()), []).append((rank, device))
        return [[device for _, device in sorted(members)] for members in groups.values()]


def device_order(text: str) -> list[int]:
    """Device ids from a list, or from XLA's short form: [2,4]T(1,0) is 0 to 7 in that shape, transposed."""
    if not (short := re.match(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text)):
        return _integers(text)
    shape = _integers(short[1])
    if math.prod(shape) > MAX_DEVICES:
        raise InputError(f"it is written for more than the limit of {MAX_DEVICES:,} devices")
    return np.arange(math.prod(shape)).reshape(shape).transpose(_integers(short[2] or "") or None).ravel().tolist()


def meshes(module: Module) -> dict[str, Mesh]:
    """The module's meshes by their symbols. HLO keeps them as text among the module's attributes."""
    operations = (each.operation for each in module.parsed.body.operations)
    texts = {symbol(op): str(op.attributes["mesh"]) for op in operations if op.name == "sdy.mesh"}
    if "mhlo.frontend_attributes" in (attributes := module.parsed.operation.attributes):
        listed = frontend_attribute(attributes["mhlo.frontend_attributes"], "xla.sdy.meshes")
        texts |= dict(re.findall(r"([\w.$-]+) = #sdy\.mesh(<[^>]*>)", listed))
    return {f"@{name}": Mesh.parse(text) for name, text in texts.items()}


def frontend_attribute(attributes: ir.Attribute, key: str) -> str:
    entries = ir.DictAttr(attributes)
    return str(getattr(entries[key], "value", entries[key])) if key in entries else ""


def group_mode(collective: Node) -> GroupMode:
    """What the ids of a collective stand for. A channel whose handle is not positive is no channel."""
    if "use_global_device_ids" in collective.attributes:
        return "flattened_ids"
    if not re.search(r"handle = [1-9]", str(collective.attributes.get("channel_handle"))):
        return "cross_replica"
    return "cross_partition" if collective.name in _WITHIN_A_REPLICA else "cross_replica_and_partition"


def process_grid(graph: Graph) -> Grid:
    """The replicas and partitions that the module is written for. Not every exporter declares them."""
    replicas, partitions = (_declared(graph.module, key) for key in ("num_replicas", "num_partitions"))
    counts = [replicas * partitions, *(len(mesh.device_ids) for mesh in meshes(graph.module).values())]
    listed: dict[GroupMode, int] = defaultdict(lambda: 1)  # How many ids the collectives of each mode need.
    for node in graph.walk():
        for key in ("replica_groups", "source_target_pairs"):
            if isinstance(node.attributes.get(key), ir.DenseIntElementsAttr):
                mode = group_mode(node)
                listed[mode] = max(listed[mode], 1 + max(node.numbers(key), default=0))
        if "mhlo.sharding" in node.attributes and (found := _TILES.search(str(node.attributes["mhlo.sharding"]))):
            counts.append(math.prod(_integers(found[1])))
    if max(counts) == 1:  # Only the collectives tell.
        replicas = max(listed["cross_replica"], listed["cross_replica_and_partition"])
        counts.append(replicas * listed["cross_partition"])
    return Grid(replicas, math.ceil(max([*counts, *listed.values()]) / replicas))


def device_count(graph: Graph) -> int:
    return process_grid(graph).devices


def _declared(module: Module, key: str) -> int:
    """The module's `num_partitions` or `num_replicas`, which is 1 if it declares none."""
    attributes = module.parsed.operation.attributes
    count = f"mhlo.{key}" in attributes and attributes[f"mhlo.{key}"]
    return max(1, count.value) if isinstance(count, ir.IntegerAttr) else 1


def shardy_tilings(text: str, manual: Collection[str], known: Mapping[str, Mesh], devices: int) -> list[Tiling]:
    """The tiling for each of Shardy's shardings in the text. Only the `manual` axes divide a tensor."""
    tilings = []
    for name, dimensions in _SHARDY.findall(text):
        mesh = known.get(name) or Mesh.parse(name)
        if len(mesh.device_ids) != devices and manual:
            raise InputError(f"the mesh {name} has {len(mesh.device_ids)} of the module's {devices} devices")
        places = dict(zip(mesh.device_ids, np.ndindex(*mesh.axes.values()), strict=True))
        coordinates = [dict(zip(mesh.axes, places.get(device, ()), strict=False)) for device in range(devices)]
        dividing = [
            [axis for axis in re.findall(r'"([^"]*)"', each) if axis in manual]
            for each in re.findall(r"\{([^}]*)\}", dimensions)
        ]
        counts = tuple(math.prod(mesh.axes[axis] for axis in axes) for axes in dividing)
        tiles = [tuple(_tile_index(mesh, own, axes) for axes in dividing) for own in coordinates]
        groups = [tuple(index for axis, index in own.items() if axis not in manual) for own in coordinates]
        tilings.append(Tiling(counts, tiles, groups))
    return tilings


def _tile_index(mesh: Mesh, coordinates: Mapping[str, int], axes: list[str]) -> int:
    """Which tile a device holds of a dimension that these axes of the mesh divide, the first being the major one."""
    index = 0
    for axis in axes:
        index = index * mesh.axes[axis] + coordinates[axis]
    return index


def xla_tiling(text: str, rank: int, devices: int) -> Tiling:
    """The tiling for an HloSharding, such as {devices=[2,1,2]<=[4] last_tile_dim_replicate}."""
    if not (found := _TILES.search(text)):
        return Tiling.in_order((1,) * rank, devices)
    shape, ids = _integers(found[1]), device_order(found[2])
    if len(ids) != devices:
        raise InputError(f"the sharding {text} has {len(ids)} of the module's {devices} devices")
    places = dict(zip(ids, np.ndindex(*shape), strict=True))
    return Tiling(tuple(shape[:rank]), [places[device][:rank] for device in range(devices)], [()] * devices)


def _integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
