"""Runs the GPU's kernels in Triton's interpreter. That takes a process of its own, in which nothing can be compiled."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import ml_dtypes
import numpy as np


def interpret(launch, inputs, outputs):
    """Stands in for `hloserve.model.kernels.triton.launch.run`."""
    import jax

    name = launch.kernel.fn.__module__, launch.kernel.fn.__name__
    types = [(each.shape, each.dtype) for each in outputs]

    def call(*inputs):
        arrays = jax.tree.map(np.array, inputs)
        return _worker().submit(_run, name, tuple(launch.grid), dict(launch.constants), arrays, types).result()

    return jax.pure_callback(call, list(outputs), *inputs)


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter)


def _start_interpreter():
    """Gives the interpreter the arithmetic in bfloat16 that it lacks, and the kernels' one piece of PTX."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    def floats(handle):
        is_bits = handle.dtype.scalar == tl.bfloat16
        return handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if is_bits else handle.data

    def handle_of(values, dtype):
        return TensorHandle(np.array(values, ml_dtypes.bfloat16, ndmin=1).view(np.uint16), dtype)

    binary_op, cast = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl

    def binary_op_of_any(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(self, left, right, op)
        return handle_of(op(floats(left), floats(right)), tl.bfloat16)

    def cast_to_any(self, source, dtype):
        return handle_of(floats(source), tl.bfloat16) if dtype.scalar == tl.bfloat16 else cast(self, source, dtype)

    def dot(self, left, right, total, *_):
        return TensorHandle(np.matmul(floats(left), floats(right), dtype=np.float32) + total.data, tl.float32)

    def masked_halves(text, constraints, operands, *_, **__):
        assert text == "{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0xEA; mov.b32 {$0, $1}, pair; }"
        pairs = operands[0] & operands[1] | operands[2]
        return [(pairs >> shift).to(tl.int16).to(tl.bfloat16, bitcast=True) for shift in (0, 16)]

    InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl = binary_op_of_any, cast_to_any
    InterpreterBuilder.create_dot, InterpreterBuilder.get_bf16 = dot, lambda _, value: handle_of(value, tl.bfloat16)
    tl.inline_asm_elementwise = masked_halves
    # The arrays are on the host already.
    GridExecutor._init_args_hst = lambda _, arguments, named: (arguments, named)
    GridExecutor._restore_args_dev = lambda *_: None


class _Pointer:
    """A NumPy array, as Triton takes a tensor."""

    def __init__(self, array):
        self.dtype, self.data_ptr = array.dtype.name, lambda: array.ctypes.data


def _run(name, grid, constants, inputs, types):
    def pointers(argument):
        if isinstance(argument, tuple):
            return tuple(map(pointers, argument))
        return None if argument is None else _Pointer(argument)

    outputs = [np.full(shape, np.nan, dtype) for shape, dtype in types]  # So that what is left unwritten shows.
    with np.errstate(all="ignore"):
        getattr(importlib.import_module(name[0]), name[1])[grid](*pointers((*inputs, *outputs)), **constants)
    return outputs
