"""Finds the operations that would keep a graph from running, or let it run and be wrong, before XLA sees it."""

import re

from jaxlib import xla_client

from hlo.ir.collectives import COLLECTIVES
from hlo.ir.graph import Graph, Node
from hlo.ir.passes.normalise import is_annotation
from hlo.ir.passes.specialise import SHAPE_OPERATIONS
from hlo.ir.passes.unshard import is_manual
from hlo.ir.sharding import device_count

CHECKS = ("check.expect_eq", "check.expect_close", "check.expect_almost_eq")  # Of StableHLO's own test programs.
_WITH_HOST = frozenset({"infeed", "outfeed", "send", "recv"})
_DIALECTS = ("stablehlo", "mhlo", "chlo", "func")
# XLA itself expands these, so they are in no registry.
_BUILT_IN = {
    "": r"mhlo\.\w+|stablehlo\.dynamic_\w+|shape_assertion|(Approx)?TopK|AllocateBuffer|Qr|Eigh|ProductOfEl\w+",
    "cuda": r"__cu(dnn|blas)\$.+",
    "tpu": "tpu_custom_call|LuDecomposition",
}


def first_unsupported(graph: Graph, platform: str) -> str | None:
    """Why an inlined graph cannot run on this platform, with the line and the cure, or None if it can."""
    for node in graph.walk():
        if problem := _problem(node, graph, platform):
            return f"line {node.line}: {problem}"
    return None


def _problem(node: Node, graph: Graph, platform: str) -> str | None:
    kind, target = node.kind, node.target
    if is_annotation(node):
        return None
    if is_manual(node) or node.name in COLLECTIVES:
        if (devices := device_count(graph)) > 1 or is_manual(node):
            return f"{target or kind} is written for {devices} devices, and a module runs on one; export it unsharded"
        return None
    if node.name in _WITH_HOST or "callback" in (target or ""):
        return f"{target or kind} calls back into the program that exported it; export without callbacks and prints"
    if target is not None:
        return _custom_call_problem(target, graph.module.platforms, platform)
    if kind.startswith(("cf.", "scf.")):
        return f"{kind} is control flow that XLA cannot read; export with stablehlo.while and stablehlo.if"
    if kind.partition(".")[0] not in _DIALECTS and kind not in SHAPE_OPERATIONS:
        return f"{kind} is not a StableHLO operation; export the module before it is lowered for another compiler"
    if node.name == "set_dimension_size" and not _is_known(node.operands[1].node):
        return f"{kind} takes a size that is computed as the module runs; export with a mask over the whole axis"
    if node.is_elided:
        constant = re.match(r"\s*(%[\w.$-]+)", graph.module.quote(node.line))
        return (
            f"the values of the constant {constant[1] + ' ' if constant else ''}({node.result.ir_type}) were elided; "
            "export the module as bytecode, or print it without large_elements_limit "
            "(--mlir-elide-elementsattrs-if-larger)"
        )
    return None


def _is_known(size: Node | None) -> bool:
    return size is not None and size.name in ("constant", "get_dimension_size")


def _custom_call_problem(target: str, platforms: tuple[str, ...], platform: str) -> str | None:
    is_registered = target in xla_client.custom_call_targets(platform.upper() if platform == "cuda" else platform)
    is_built_in = target in CHECKS or any(re.fullmatch(_BUILT_IN.get(key) or "$^", target) for key in ("", platform))
    # A module for several platforms holds the calls of all, and XLA drops the others'.
    has_choice = len(platforms) > 1 and platform in platforms
    # Our own kernels trust their callers.
    if (is_registered or is_built_in or has_choice) and not target.startswith("hloserve_"):
        return None
    return (
        f"the custom call @{target} is not available on {platform}; "
        f"export for {platform} with a current exporter, or with that operation decomposed"
    )
