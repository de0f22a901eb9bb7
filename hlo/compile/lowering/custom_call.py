"""A call of one of our kernels as a `stablehlo.custom_call`."""

from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlo.compile.kernel import FLOAT32
from hlo.ir.builder import Builder
from hlo.ir.graph import Value
from hlo.ir.tensors import TensorType
from hloserve.model.kernels.calls import Call
from hloserve.model.kernels.cpu import CpuKernels

_TYPED_FFI = np.int32(4)  # The `api_version` with which XLA takes `backend_config` as a dictionary.


def add_custom_call(builder: Builder, kernels: CpuKernels, call: Call) -> list[Value]:
    with builder.context, ir.Location.unknown():
        config = {name: _attribute(value) for name, value in kernels.attributes_of(call).items()}
        attributes = {
            "call_target_name": ir.StringAttr.get(f"hloserve_{call.handler}"),
            "api_version": _attribute(_TYPED_FFI),
            "backend_config": ir.DictAttr.get(config),
            "operand_layouts": ir.ArrayAttr.get([_row_major(operand.shape) for operand in call.operands]),
            "result_layouts": ir.ArrayAttr.get([_row_major(shape) for shape in call.results]),
        }
    types = [TensorType(shape, FLOAT32) for shape in call.results]
    return builder.add("stablehlo.custom_call", call.operands, types, attributes)


def _attribute(value: Any) -> ir.Attribute:
    """An int32, or an array of float32 or int64."""
    if isinstance(value, np.int32):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), int(value))
    if value.dtype == FLOAT32:
        return ir.DenseF32ArrayAttr.get(value.tolist())
    return ir.DenseI64ArrayAttr.get(value.tolist())


def _row_major(shape: tuple[int, ...]) -> ir.Attribute:
    minor_to_major = list(reversed(range(len(shape))))
    return ir.Attribute.parse(f"dense<{minor_to_major or ''}> : tensor<{len(shape)}xindex>")
