"""Streams weights from the host into the form and the memory that the kernels read."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

from hloserve.model.devices import own_devices
from hloserve.model.spec import Shape, WeightSpec
from hloserve.model.weights.arena import ALIGNMENT, Arena
from hloserve.model.weights.formats import Format, Tensor
from hloserve.model.weights.packed import PANEL, Matrix, PackedMatrix, pack_tiles, packed_shape
from hloserve.model.weights.shards import shard_tensor
from hloserve.model.weights.tiled import TiledMatrix, is_tiled, tile_matrix

_BAND_ELEMENTS = 1 << 19  # Converted at a time, so that the temporaries stay in the processor's cache.
_BANDS_AHEAD = 16  # For each thread: enough to keep it busy while a tensor is read or a piece is written.


def placed_bytes(format: Format, shape: Shape, *, tile: bool = False) -> int:
    if tile and is_tiled(format, shape):
        return TiledMatrix.abstract(format, shape).nbytes
    return math.prod(packed_shape(format, *shape)) if len(shape) > 1 else math.prod(shape) * format.bits // 8


def place_weights(
    tensors: Iterable[tuple[str, Tensor]],
    specs: Mapping[str, WeightSpec],
    formats: Mapping[str, Format],
    devices: Sequence[jax.Device],
    *,
    pack_floats: bool,
    threads: int,
    tile: bool = False,
) -> list[dict[str, Matrix]]:
    """The weights of each device of this process: its shard, in its format. `specs` are a shard's.

    With `tile`, quantised matrices and experts take the accelerators' layout.
    """
    shapes = {name: weight.shape for name, weight in specs.items()}
    packed = {
        name: placed_bytes(formats[name], shape)
        for name, shape in shapes.items()
        if len(shape) > 1 and not tile and (pack_floats or formats[name].is_quantised)
    }
    shards: dict[jax.Device, dict[str, Matrix]] = {device: {} for device in own_devices(devices)}
    # A processor reads the packed weights where they are. For an accelerator they only pass through the host.
    arena = Arena(sum(packed.values()) * len(shards)) if devices[0].platform == "cpu" else None

    def place(name: str, tensor: Tensor, device: jax.Device) -> Matrix:
        format, shape = formats[name], shapes[name]
        if tile and is_tiled(format, shape):
            return jax.block_until_ready(jax.device_put(tile_matrix(tensor, format, shape[-1], pool.map), device))
        if name not in packed:
            return jax.device_put(tensor.convert(format).trimmed(shape[-1]).data, device).block_until_ready()
        memory = arena.take(packed[name]) if arena else np.empty(packed[name], np.uint8)
        bands = list(_bands(tensor, shape))
        ends = np.cumsum([placed_bytes(format, (len(each.data), shape[-1])) for each in bands])
        list(pool.map(lambda band, part: np.copyto(part, _pack(band, format)), bands, np.split(memory, ends[:-1])))
        tiles = memory.reshape(packed_shape(format, *shape))
        return PackedMatrix(jax.device_put(tiles, device, may_alias=True), format, *shape[-2:])

    with ThreadPoolExecutor(threads) as pool:
        for name, tensor in tensors:
            for device, weights in shards.items():
                part = shard_tensor(tensor, specs[name], devices.index(device)) if len(devices) > 1 else tensor
                weights[name] = place(name, part, device)
    return list(shards.values())


def place_table(table: np.ndarray, device: jax.Device) -> jax.Array:
    """A flat array that every step reads."""
    return jax.device_put(Arena().copy(table), device, may_alias=True)


def packed_pieces(
    tensors: Iterable[tuple[str, Tensor]], specs: Mapping[str, WeightSpec], formats: Mapping[str, Format], threads: int
) -> Iterator[np.ndarray]:
    """The weights for the CPU kernels, in pieces and in order. Zeros fill each weight up to a multiple of ALIGNMENT."""

    def tasks() -> Iterator[Callable[[], np.ndarray]]:
        for name, tensor in tensors:
            format, shape = formats[name], specs[name].shape
            if len(shape) == 1:
                yield partial(np.frombuffer, tensor.convert(format).trimmed(shape[-1]).data.tobytes(), np.uint8)
            else:
                yield from (partial(_pack, band, format) for band in _bands(tensor, shape))
            yield partial(np.zeros, -placed_bytes(format, shape) % ALIGNMENT, np.uint8)

    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[np.ndarray]] = deque()
        for task in tasks():
            started.append(pool.submit(task))
            if len(started) > _BANDS_AHEAD * threads:
                yield started.popleft().result()
        yield from (each.result() for each in started)


def _bands(tensor: Tensor, shape: Shape) -> Iterator[Tensor]:
    """A matrix, or each of a stack in turn, cut into runs of whole panels."""
    rows = PANEL * max(1, _BAND_ELEMENTS // (PANEL * shape[-1]))
    for expert in np.ndindex(shape[:-2]):
        for first in range(0, shape[-2], rows):
            yield Tensor(tensor.format, tensor.data[expert][first : first + rows])


def _pack(band: Tensor, format: Format) -> np.ndarray:
    return pack_tiles(band.convert(format)).reshape(-1)
