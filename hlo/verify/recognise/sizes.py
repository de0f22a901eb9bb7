"""Reads the model's sizes off its blocks. Where layers disagree the majority wins, and the rest are findings."""

import math
from dataclasses import dataclass

import numpy as np

from hlo.ir.dimensions import fan_in
from hlo.verify.finding import Finding, MismatchError
from hlo.verify.recognise.blocks import Block, Blocks
from hloserve.model.errors import InputError
from hloserve.model.families.nearest import majority
from hloserve.model.spec import ModelSpec, plain_decoder


@dataclass(frozen=True)
class Sizes:
    """The sizes of the model, and of the inputs that the module takes."""

    config: ModelSpec  # A plain decoder of these sizes.
    batch: int
    length: int
    slots: int
    precision: np.dtype  # What most projections compute in.

    def cache_slots(self, size: int) -> int | None:
        """How many slots a cache of this many elements has."""
        slots, remainder = divmod(size, self.batch * self.config.kv_heads * self.config.head_dim)
        return None if remainder else slots

    def stream_tiles(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """How many tiles of this shape make up the residual stream, along batch, length and hidden.

        None if the stream does not divide evenly into such tiles.
        """
        whole, rows = (self.batch, self.length, self.config.hidden_size), math.prod(shape[:-1])
        has_one_row_axis = sum(size > 1 for size in shape[:-1]) < 2
        if has_one_row_axis and (len(shape) != 3 or np.mod(whole, shape).any()):  # Batch and length are merged.
            shape = (math.ceil(rows / self.length), min(rows, self.length), math.prod(shape[-1:]))
        is_even = len(shape) == 3 and rows == shape[0] * shape[1] and not np.mod(whole, shape).any()
        return tuple(np.floor_divide(whole, shape).tolist()) if is_even else None


def weight_size(block: Block, role: str) -> int:
    """The number of elements in the weight of one of the block's products."""
    weight = block[role].weight
    return weight.type.size if weight else 0


def infer_sizes(blocks: Blocks) -> Sizes:
    attention, feed_forward, (embedding, *_, last) = blocks.of("attention"), blocks.of("feed-forward"), blocks.all
    hidden = _hidden_size(blocks)
    head_dim, slots = (majority(fan_in(block[role].node) for block in attention) for role in ("scores", "mix"))
    queries, keys = (majority(weight_size(block, role) for block in attention) for role in ("wq", "wk"))
    try:
        config = plain_decoder(
            layers=max(block.layer or 0 for block in blocks.all) + 1,
            hidden_size=hidden,
            heads=queries // max(1, hidden * head_dim),
            kv_heads=keys // max(1, hidden * head_dim),
            head_dim=head_dim,
            ffn_size=majority(weight_size(block, "w_gate") for block in feed_forward) // max(1, hidden),
            vocab_size=weight_size(embedding, "embedding") // hidden,
            tied_embeddings=last.kind == "head" and last["head"].weight is embedding["embedding"].weight,
        )
    except InputError as error:
        message, line = f"the sizes are not a decoder's: {error}", attention[0]["scores"].node.line
        raise MismatchError(Finding(message=message, part="scores", layer=0, line=line)) from error

    batch, count = _batch_size(blocks, config, slots), blocks.flow.tokens.type.size
    if slots == 1:
        raise InputError("attention over one slot shows nothing of q, k or RoPE; export with a cache, or more tokens")
    if not 0 < count <= batch * slots:
        raise InputError(f"{blocks.flow.tokens.type} tokens attend to only {slots} slots, which is not supported")
    entries = [node for node, product in blocks.flow.products.items() if product.kind == "entry"]
    precision = majority(blocks.flow.activation_operand(node).type.dtype for node in entries)
    return Sizes(config, batch, count // batch, slots, precision)


def _hidden_size(blocks: Blocks) -> int:
    """The size of the embedding's table that a projection sums over, on one device or on several together."""
    table, terms = blocks.all[0]["embedding"].weight, fan_in(blocks.of("attention")[0]["wv"].node)
    sizes = [size for size in reversed(table.shape if table else ()) if size % terms == 0]
    return terms if terms in sizes or not sizes else sizes[0]


def _batch_size(blocks: Blocks, config: ModelSpec, slots: int) -> int:
    """The number of sequences. A vector of tokens is one, unless each token has values of its own to attend to."""
    tokens, block = blocks.flow.tokens, blocks.of("attention")[0]
    if len(tokens.shape) == 2 or tokens.type.size == 1:
        return tokens.shape[0] if tokens.shape else 1
    values = sum(blocks.flow.activation_operand(node, block["wv"]).type.size for node in block["mix"].nodes)
    heads, count = values // (slots * config.head_dim), tokens.type.size
    could_be_one = heads in (config.kv_heads, config.heads)
    has_caches = any(len(each.shape) > 3 and each.shape[0] == count for each in blocks.flow.graph.arguments)
    return count if heads in (count * config.kv_heads, count * config.heads) and (has_caches or not could_be_one) else 1
