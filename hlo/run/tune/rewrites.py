"""The rewrites, in the order in which they run."""

from collections.abc import Callable
from typing import NamedTuple

from hlo.ir.graph import Graph
from hlo.run.tune.activations import fuse_gelus
from hlo.run.tune.attention import fuse_attention
from hlo.run.tune.editor import Scope
from hlo.run.tune.layouts import sink_layouts, sink_row_orders
from hlo.run.tune.neighbours import fuse_epilogues, fuse_prologues, merge_projections
from hlo.run.tune.norms import fuse_norms, fuse_softmaxes
from hlo.run.tune.products import fuse_products
from hlo.run.tune.scales import fold_scales
from hlo.run.tune.windows import fuse_convolutions, fuse_poolings


class Rewrite(NamedTuple):
    """A pass of the tuner. Each takes any graph and gives an equal one, so the list may be cut off anywhere."""

    name: str  # As a warning blames it.
    apply: Callable[[Graph, Scope], Graph]
    needs_kernels: bool = True


REWRITES = [
    Rewrite("norms", fuse_norms),
    Rewrite("row order", sink_row_orders),
    Rewrite("softmax", fuse_softmaxes),
    Rewrite("layouts", sink_layouts, needs_kernels=False),
    Rewrite("attention", fuse_attention),
    Rewrite("scales", fold_scales, needs_kernels=False),
    Rewrite("products", fuse_products),
    Rewrite("convolutions", fuse_convolutions),
    Rewrite("poolings", fuse_poolings),
    Rewrite("channels last", sink_layouts),
    Rewrite("epilogues", fuse_epilogues),
    Rewrite("GELU", fuse_gelus),
    Rewrite("merged projections", merge_projections),
    Rewrite("prologues", fuse_prologues),
]
