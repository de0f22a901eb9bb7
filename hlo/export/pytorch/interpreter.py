"""Runs a graph of `torch.export` on JAX's values, with one rule for each operation."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache, reduce
from itertools import takewhile
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, core, lax
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from hlo.export.pytorch.aten import find_rule
from hlo.export.pytorch.aten.table import Rule
from hloserve.model.errors import InputError

# Arguments that say how or where a result is stored.
_STORAGE = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"})
# What a graph does with sizes, beside Python's own operators.
_ON_SIZES: dict[object, Rule] = {
    torch.sym_max: core.max_dim,
    torch.sym_min: core.min_dim,
    torch.sym_sum: lambda sizes: reduce(operator.add, sizes),
    torch.sym_float: lambda size: jnp.asarray(size, np.float64),
}


def numpy_type(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def outputs_of(graph: fx.Graph) -> list[Any]:
    """What a graph returns: nodes, or None or a number in the place of one."""
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def needed_nodes(results: list[fx.Node]) -> set[fx.Node]:
    """The nodes that the results are computed from. Assertions are not among them."""
    needed, waiting = set(), list(results)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    return needed


def can_run(graph: fx.Graph) -> bool:
    """Whether every operation that is needed has a rule, and every write in place can be taken for a new value."""
    needed = needed_nodes([graph.output_node()])
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return False
        if isinstance(node.target, torch._ops.OpOverload):
            if node in needed and not find_rule(node.target):
                return False
            if node.target._schema.is_mutable and not _is_private_write(node):
                return False
    return True


def _is_private_write(write: fx.Node) -> bool:
    """Whether a write in place is seen only through its own result, and not through an input or an older view."""
    if not write.args or not (memory := _memories(write)) or memory != _memories(write.all_input_nodes[0]):
        return False
    older = (node for node in takewhile(lambda node: node is not write, write.graph.nodes) if _memories(node) & memory)
    return all(node.op != "placeholder" and all(user <= write for user in node.users) for node in older)


def _memories(node: fx.Node) -> set[StorageWeakRef]:
    """The memory behind a node's tensors, which a view shares with its base."""
    example = node.meta.get("val")
    examples = example if isinstance(example, list | tuple) else [example]
    return {StorageWeakRef(each.untyped_storage()) for each in examples if isinstance(each, torch.Tensor)}


def run_graph(module: fx.GraphModule, arguments: Mapping[fx.Node, Any], results: list[fx.Node]) -> list[Any]:
    """The values of `results`, given those of the placeholders that they need."""
    values, needed = dict(arguments), needed_nodes(results)
    for node in module.graph.nodes:
        if node in needed and node not in values:
            values[node] = getattr(module, node.target) if node.op == "get_attr" else _run_node(node, values)
    return [values[node] for node in results]


def _run_node(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    arguments: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args, kwargs = arguments
    try:
        if isinstance(node.target, torch._ops.OpOverload):
            return _run_operation(node.target, args, kwargs, node.meta.get("val"))
        if node.target is torch.ops.higher_order.cond:
            return _conditional(*args)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise InputError("hloserve has no rule for it")
        assert callable(node.target)
        return _ON_SIZES.get(node.target, node.target)(*args, **kwargs)
    except Exception as error:  # JAX refuses in many ways, such as a comparison of sizes that it cannot decide.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{node.target}{_source(node)} cannot be exported: {reason}") from error


def _run_operation(operation: torch._ops.OpOverload, args: tuple, kwargs: Mapping[str, Any], example: Any) -> Any:
    """`example` is PyTorch's stand-in for the result, with its shape and type."""
    examples = example if isinstance(example, list | tuple) else [example]
    if free_unbacked_symbols(examples):
        raise InputError("the size of its result, or a number in Python, depends on the values of a tensor")
    if not (rule := find_rule(operation)):
        raise InputError("hloserve has no rule for it")
    names = [each.name for each in operation._schema.arguments]
    args = tuple(value for name, value in zip(names, args, strict=False) if name not in _STORAGE)
    kwargs = {name: value for name, value in kwargs.items() if name not in _STORAGE}
    if _takes_dtype(rule):
        kwargs["dtype"] = numpy_type(examples[0].dtype)
    result = rule(*args, **kwargs)
    if isinstance(example, list | tuple):
        return [_as_example(*pair) for pair in zip(result, example, strict=True)]
    return _as_example(result, example)


@cache
def _takes_dtype(rule: Callable[..., Any]) -> bool:
    parameter = inspect.signature(rule).parameters.get("dtype")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _as_example(value: Any, example: Any) -> Any:
    return jnp.asarray(value, numpy_type(example.dtype)) if isinstance(example, torch.Tensor) else value


def _conditional(condition: Array, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: tuple) -> list[Array]:
    def run(branch: fx.GraphModule) -> list[Array]:
        arguments = dict(zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True))
        return run_graph(branch, arguments, outputs_of(branch.graph))

    return lax.cond(jnp.reshape(condition, ()), lambda: run(if_true), lambda: run(if_false))


def _source(node: fx.Node) -> str:
    """Where the model's code calls the operation."""
    frames = re.findall(r'File ".*?([^/"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return f" at {':'.join(frames[-1])}" if frames else ""
