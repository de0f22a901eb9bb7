"""Finds what would keep a function from running, or let it run and be wrong, before XLA sees it."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jaxlib import xla_client
from jaxlib.mlir import ir
from rich.filesize import decimal

from hlo.formats.program import Function, Lowered, Weight
from hlo.formats.read import Module
from hlo.ir.operations import call_target, callee, is_collective, is_elided, is_placement, line_of, talks_to_host, walk
from hlo.ir.tensors import TensorType
from hlo.run.checks import CHECKS
from model.devices import platform_of
from model.errors import InputError

MAX_OPERATIONS = 2_000_000  # With every call expanded, as XLA does.
_MAX_DEPTH = 100
_DIALECTS = ("stablehlo", "mhlo", "chlo", "func", "shape")
# Exporters compute dynamic sizes with these, and they go away once the sizes are known.
_OTHER_OPERATIONS = frozenset({"arith.constant", "arith.index_cast", "tensor.dim", "tensor.from_elements"})
_OTHER_OPERATIONS |= {"tensor.extract", "tensor.cast", "sdy.sharding_group"}
# XLA itself expands these, so they are in no registry.
_BUILT_IN = {
    "": r"mhlo\.\w+|stablehlo\.dynamic_\w+|shape_assertion|(Approx)?TopK|AllocateBuffer|Qr|Eigh|ProductOfEl\w+",
    "cuda": r"__cu(dnn|blas)\$.+",
    "tpu": "tpu_custom_call|LuDecomposition",
}


def call_counts(module: Module) -> list[tuple[ir.Operation, int]]:
    """Each function that the entry reaches, and how many calls lead to it."""
    functions, order = module.functions(), {}

    def visit(function: ir.Operation, stack: tuple[ir.Operation, ...]) -> None:
        if function in stack or len(stack) > _MAX_DEPTH or not len(function.regions[0].blocks):
            raise InputError(f"line {line_of(function.location)}: the function is recursive, or has no body")
        if function not in order:
            called = Counter(functions[name] for op in walk(function) if (name := callee(op)) in functions)
            for each in called:
                visit(each, (*stack, function))
            order[function] = called

    visit(module.entry(), ())
    counts = Counter({module.entry(): 1})
    for function, called in reversed(order.items()):
        for each, times in called.items():
            counts[each] += counts[function] * times
    return list(counts.items())


def why_unsupported(lowered: Lowered, device: jax.Device) -> str | None:
    """The first one, with its cure."""
    module, total = lowered.module, 0
    try:
        functions = call_counts(module)
    except InputError as error:
        return str(error)
    for function, calls in functions:
        for op in walk(function):
            total += calls
            if problem := _problem(op, module, platform_of(device)):
                return f"line {line_of(op.location)}: {problem}"
    if total > MAX_OPERATIONS:
        return f"with its calls expanded, it has more than the limit of {MAX_OPERATIONS:,} operations"
    return next((each.missing for each in lowered.arguments if isinstance(each, Weight) and each.missing), None)


def memory_shortfall(needed: int, memory: int) -> str | None:
    if needed <= memory:
        return None
    return (
        f"it needs at least {decimal(needed)} of memory, and the device has {decimal(memory)}; "
        "use a larger one, or export with smaller sizes or narrower types"
    )


def boundary_bytes(function: Function, lowered: Lowered, types: Mapping[str, TensorType]) -> dict[str, int]:
    weights = {each for each in lowered.arguments if isinstance(each, Weight)}
    return {
        "inputs": sum(type.nbytes for type in types.values()),
        "weights": sum(weight.type.nbytes for weight in weights),
        "outputs": sum(slot.type.nbytes for slot in function.outputs),
    }


def _problem(op: ir.Operation, module: Module, platform: str) -> str | None:
    name, target = op.name, call_target(op)
    if is_placement(op):
        return None
    is_manual = name == "sdy.manual_computation" or target in ("SPMDFullToShardShape", "SPMDShardToFullShape")
    if (is_manual or is_collective(op)) and ((devices := max(_device_counts(op, module))) > 1 or is_manual):
        return f"{target or name} is written for {devices} devices, and a module runs on one; export it unsharded"
    if talks_to_host(op):
        return f"{target or name} calls back into the program that exported it; export without callbacks and prints"
    if target is not None:
        return _custom_call_problem(target, module, platform)
    if name.startswith(("cf.", "scf.")):
        return f"{name} is control flow that XLA cannot read; export with stablehlo.while and stablehlo.if"
    if name.partition(".")[0] not in _DIALECTS and name not in _OTHER_OPERATIONS:
        return f"{name} is not a StableHLO operation; export the module before it is lowered for another compiler"
    if is_elided(op):
        constant = re.match(r"\s*(%[\w.$-]+)", module.quote(line_of(op.location)))
        return (
            f"the values of the constant {constant[1] + ' ' if constant else ''}({op.results[0].type}) were elided; "
            "export the module as bytecode, or print it without large_elements_limit "
            "(--mlir-elide-elementsattrs-if-larger)"
        )
    return None


def _custom_call_problem(target: str, module: Module, platform: str) -> str | None:
    is_registered = target in xla_client.custom_call_targets(platform.upper() if platform == "cuda" else platform)
    is_built_in = target in CHECKS or any(re.fullmatch(_BUILT_IN.get(key) or "$^", target) for key in ("", platform))
    # A module for several platforms holds the calls of all, and XLA drops the others'.
    has_choice = bool(module.exported and len(module.exported.platforms) > 1 and platform in module.exported.platforms)
    # Our own kernels trust their callers.
    if (is_registered or is_built_in or has_choice) and not target.startswith("hloserve_"):
        return None
    return (
        f"the custom call @{target} is not available on {platform}; "
        f"export for {platform} with a current exporter, or with that operation decomposed"
    )


def _device_counts(op: ir.Operation, module: Module) -> Iterator[int]:
    declared = module.parsed.operation.attributes
    counts = [declared[key] for key in ("mhlo.num_partitions", "mhlo.num_replicas") if key in declared]
    yield math.prod(count.value for count in counts if isinstance(count, ir.IntegerAttr))
    for key in ("replica_groups", "source_target_pairs"):
        if key in op.attributes and isinstance(ids := op.attributes[key], ir.DenseIntElementsAttr):
            yield 1 + int(np.array(ids).max(initial=0))
