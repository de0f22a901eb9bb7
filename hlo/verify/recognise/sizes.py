"""Reads the model's sizes off its blocks. Where layers disagree the majority wins, and the rest are findings."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from hlo.ir.dimensions import fan_in
from hlo.ir.tensors import TensorType
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.flow import Block, Flow
from model.errors import InputError
from model.spec import ModelSpec, plain_decoder

Item = TypeVar("Item", bound=Hashable)


def majority(items: Iterable[Item]) -> Item:
    return Counter(items).most_common(1)[0][0]


@dataclass(frozen=True)
class Sizes:
    config: ModelSpec
    batch: int
    length: int
    slots: int
    precision: np.dtype  # What most projections compute in.

    @property
    def stream_shapes(self) -> set[tuple[int, ...]]:
        hidden = self.config.hidden_size
        shapes = [(self.batch, self.length, hidden), (self.batch * self.length, hidden)]
        return {tuple(size for size in shape if size != 1) for shape in shapes}

    @property
    def cache_size(self) -> int:
        return self.batch * self.slots * self.config.kv_heads * self.config.head_dim


def weight_type(block: Block, role: str) -> TensorType:
    weight = block.products[role].weight
    assert weight is not None
    return weight.type


def infer_sizes(flow: Flow) -> Sizes:
    attention = [block for block in flow.blocks if block.kind == "attention"]
    feed_forward = [block for block in flow.blocks if block.kind == "feed-forward"]
    vocabulary, hidden = weight_type(flow.blocks[0], "embedding").shape
    looked_up = flow.blocks[0].first.results[0].type.size
    if looked_up != flow.tokens.type.size * hidden and looked_up == flow.tokens.type.size * vocabulary:
        raise InputError("the embedding is stored as [hidden, vocabulary], which is not supported")
    head_dim, slots = (majority(fan_in(b.products[role].node) for b in attention) for role in ("scores", "mix"))
    queries, keys = (majority(weight_type(block, role).size for block in attention) for role in ("wq", "wk"))
    head = flow.blocks[-1].products.get("head")
    try:
        config = plain_decoder(
            layers=max(len(attention), len(feed_forward)),
            hidden_size=hidden,
            heads=queries // max(1, hidden * head_dim),
            kv_heads=keys // max(1, hidden * head_dim),
            head_dim=head_dim,
            ffn_size=majority(weight_type(block, "w_gate").size for block in feed_forward) // max(1, hidden),
            vocab_size=vocabulary,
            tied_embeddings=bool(head and head.weight is flow.blocks[0].products["embedding"].weight),
        )
    except InputError as error:
        line = attention[0].products["scores"].node.line
        raise MismatchError(
            Finding(message=f"the sizes are not a Llama's: {error}", part="scores", layer=0, line=line)
        ) from error

    shape, count = flow.tokens.type.shape, flow.tokens.type.size
    if len(shape) == 2:
        batch = shape[0]
    else:  # One sequence, unless the caches say that this is one token of each.
        cache = count * slots * config.kv_heads * head_dim
        batch = (
            count
            if any(each.type.size == cache and each.type.shape[0] == count for each in flow.graph.arguments)
            else 1
        )
    if slots == 1:
        raise InputError("attention over one slot shows nothing of q, k or RoPE; export with a cache, or more tokens")
    if not 0 < count <= batch * slots:
        raise InputError(f"{flow.tokens.type} tokens attend to only {slots} slots, which is not supported")
    projections = [product.node for product in flow.products.values() if product.kind == "entry"]
    return Sizes(config, batch, count // batch, slots, majority(node.operands[0].type.dtype for node in projections))
