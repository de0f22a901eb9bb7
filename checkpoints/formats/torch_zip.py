"""Lists the tensors in a PyTorch .pth file without unpickling it.

The pickle's instructions are only read as data: nothing that it names is imported, and nothing is called.
"""

import math
import pickletools
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hloserve.checkpoints.checkpoint import StoredTensor
from hloserve.checkpoints.files import reading
from hloserve.model.errors import InputError
from hloserve.model.weights.formats import FORMATS, Format, Tensor

_MAX_PICKLE_BYTES = 16 << 20
_STORAGES = {"torch FloatStorage": "float32", "torch HalfStorage": "float16", "torch BFloat16Storage": "bfloat16"}
_LITERALS = {"BINUNICODE", "SHORT_BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "GLOBAL", "NONE"}
_FIXED = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MARK = object()


class _View(NamedTuple):
    storage: tuple[Any, ...]  # "storage", its type, its key in the archive, its device, its length
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    with reading(path), zipfile.ZipFile(path) as archive:
        (index,) = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
        if index.file_size > _MAX_PICKLE_BYTES:
            raise InputError("its index is too large to be a list of tensors")
        tensors = {}
        for name, view in _interpret(archive.read(index)).items():
            if not isinstance(view, _View) or view.storage[1] not in _STORAGES:
                raise InputError(f"{name} is not a tensor of float32, float16 or bfloat16")
            format, member = FORMATS[_STORAGES[view.storage[1]]], f"{index.filename[:-8]}data/{view.storage[2]}"
            tensors[name] = StoredTensor(name, format, view.shape, partial(_read, path, member, format, view))
        return tensors


def _read(path: Path, member: str, format: Format, view: _View) -> Tensor:
    with reading(path), zipfile.ZipFile(path) as archive:
        size, data = format.dtype.itemsize, archive.read(member)
        if math.prod(view.shape) * size > len(data):
            raise InputError(f"{member} is shorter than its tensor")
        # NumPy refuses strides that leave the buffer.
        array = np.ndarray(view.shape, format.dtype, data, view.offset * size, [step * size for step in view.strides])
        return Tensor(format, np.ascontiguousarray(array))


def _interpret(pickle: bytes) -> dict[str, Any]:
    stack: list[Any] = []
    memo: dict[int, Any] = {}

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def pop_to_mark() -> list[Any]:
        return pop(next(depth for depth, item in enumerate(reversed(stack), 1) if item is _MARK))[1:]

    for opcode, argument, _ in pickletools.genops(pickle):
        match opcode.name:
            case name if name in _LITERALS or name in _FIXED:
                stack.append(_FIXED.get(name, argument))
            case "MARK":
                stack.append(_MARK)
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(pop_to_mark() if name == "TUPLE" else pop(int(name[-1]))))
            case "SETITEM" | "SETITEMS" as name:
                items = pop(2) if name == "SETITEM" else pop_to_mark()
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "STACK_GLOBAL":
                stack.append(" ".join(pop(2)))
            case "REDUCE":
                stack.append(_describe_call(*pop(2)))
            case "BUILD":  # The attributes of a state dict, which hold no weights.
                stack.pop()
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":
                pass
            case name:
                raise InputError(f"it holds more than a dictionary of tensors (pickle instruction {name})")
    return dict(stack[-1])


def _describe_call(function: str, arguments: tuple[Any, ...]) -> Any:
    match function:
        case "collections OrderedDict":
            return {}
        case "torch._utils _rebuild_tensor_v2":
            return _View(*arguments[:4])
        case "torch._utils _rebuild_parameter":
            return arguments[0]
    raise InputError(f"it asks to run {str(function).replace(' ', '.')[:80]}, and code in a model's files is never run")
