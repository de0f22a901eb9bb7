"""The rewrites, in the order in which they run."""

from collections.abc import Callable
from typing import NamedTuple

from hlo.compile.lowering.fusion import fuse_epilogues, fuse_prologues, merge_projections
from hlo.compile.raising.activations import raise_gelus
from hlo.compile.raising.attention import raise_attention
from hlo.compile.raising.blockwise import raise_blockwise_attention
from hlo.compile.raising.convolutions import raise_convolutions, raise_poolings
from hlo.compile.raising.experts import raise_experts
from hlo.compile.raising.guards import drop_dead_guards
from hlo.compile.raising.layouts import sink_layouts, sink_row_orders
from hlo.compile.raising.linear import raise_products
from hlo.compile.raising.norms import raise_norms
from hlo.compile.raising.scales import fold_scales
from hlo.compile.raising.softmax import raise_safe_softmaxes, raise_softmaxes
from hlo.ir.editor import Scope
from hlo.ir.graph import Graph
from hlo.ir.passes.narrow import narrow


class Rewrite(NamedTuple):
    """A pass of the tuner. Each takes any graph and gives an equal one, so the list may be cut off anywhere."""

    name: str  # As a warning blames it.
    apply: Callable[[Graph, Scope], Graph]
    needs_kernels: bool = True


REWRITES = [
    Rewrite("unread parts", lambda graph, _: narrow(graph), needs_kernels=False),
    Rewrite("norms", raise_norms),
    Rewrite("row order", sink_row_orders),
    Rewrite("softmax", raise_softmaxes),
    Rewrite("safe softmax", raise_safe_softmaxes),
    Rewrite("dead guards", drop_dead_guards, needs_kernels=False),
    Rewrite("layouts", sink_layouts, needs_kernels=False),
    Rewrite("attention", raise_attention),
    Rewrite("blockwise attention", raise_blockwise_attention),
    Rewrite("scales", fold_scales, needs_kernels=False),
    Rewrite("products", raise_products),
    Rewrite("experts", raise_experts),
    Rewrite("convolutions", raise_convolutions),
    Rewrite("poolings", raise_poolings),
    Rewrite("channels last", sink_layouts),
    Rewrite("epilogues", fuse_epilogues),
    Rewrite("GELU", raise_gelus),
    Rewrite("merged projections", merge_projections),
    Rewrite("prologues", fuse_prologues),
]
