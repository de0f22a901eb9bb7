"""The reply to an inference request. A long one is written as it is sent, so it takes no memory beside its tensors."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import fastapi
import numpy as np
from fastapi.responses import StreamingResponse

from hlo.formats.inputs import Array, Arrays
from hlo.ir.tensors import TensorType
from server.api import tensor_json, tensors
from server.api.uploads import JSON_LENGTH

_LONG_JSON = 20_000  # Values. More are converted off the event loop.
_PART_BYTES = 4 << 20  # More are sent in parts, since one copy of them all would hold the GIL.
# Not a `WorkQueue`, which might refuse a reply half way. Each reply has at most one part waiting here.
_WRITERS = ThreadPoolExecutor(2, "hloserve-preparing")


async def reply(head: dict[str, Any], outputs: Arrays, binary: set[str]) -> fastapi.Response:
    """`binary` names the outputs that follow the JSON as bytes."""
    tails = [array for name, array in outputs.items() if name in binary]
    tail_bytes, media_type = sum(map(_wire_bytes, tails)), "application/octet-stream" if binary else "application/json"
    is_long = sum(array.size for name, array in outputs.items() if name not in binary) > _LONG_JSON
    document = _document(head, outputs, binary)
    off_loop = partial(asyncio.get_running_loop().run_in_executor, _WRITERS)
    start = await off_loop(_next_part, document) if is_long else _next_part(document)
    has_more, headers = is_long and len(start) >= _PART_BYTES, {}
    if binary:  # The JSON's length comes before it, so a long one is written twice.
        length = await off_loop(sum, map(len, _document(head, outputs, binary))) if has_more else len(start)
        headers = {JSON_LENGTH: str(length), "Content-Length": str(length + tail_bytes)}
    if not has_more and tail_bytes < _PART_BYTES:
        return fastapi.Response(b"".join([start, *_binary_parts(tails)]), 200, headers, media_type)

    async def parts() -> AsyncIterator[bytes | memoryview]:
        yield start
        while has_more and (part := await off_loop(_next_part, document)):
            yield part
        for tail in _binary_parts(tails):
            yield tail

    return StreamingResponse(parts(), 200, headers, media_type)


def _document(head: dict[str, Any], outputs: Arrays, binary: set[str]) -> Iterator[bytes]:
    """The JSON in pieces, so that no single call has to write a long array."""
    yield json.dumps(head).encode().removesuffix(b"}") + b', "outputs": ['
    for index, (name, array) in enumerate(outputs.items()):
        entry = tensors.describe(name, TensorType(array.shape, array.dtype))
        if index:
            yield b", "
        if name in binary:
            yield json.dumps(entry | {"parameters": {"binary_data_size": _wire_bytes(array)}}).encode()
        else:
            yield json.dumps(entry).encode().removesuffix(b"}") + b', "data": '
            yield from tensor_json.write_array(tensors.encode(array, tensor_json.SLICE_VALUES))
            yield b"}"
    yield b"]}"


def _next_part(pieces: Iterator[bytes]) -> bytes:
    """The next pieces, joined. Only the last part is shorter than `_PART_BYTES`."""
    taken, size = [], 0
    while size < _PART_BYTES and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return b"".join(taken)


def _binary_parts(arrays: Iterable[Array]) -> Iterator[memoryview]:
    for array in arrays:
        for values in tensors.encode(array, _PART_BYTES // array.dtype.itemsize):
            yield values.view(np.uint8).data


def _wire_bytes(array: Array) -> int:
    return tensors.on_the_wire(TensorType(array.shape, array.dtype)).nbytes
