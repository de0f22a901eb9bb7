"""Signatures of well-known models, for modules that take their weights as arguments."""

import numpy as np

from hlo.verify.signature import Port, Signature
from hloserve.model.spec import ModelSpec, plain_decoder


def prefill_signature(config: ModelSpec, batch: int, length: int, slots: int) -> Signature:
    """Tokens, positions, the RoPE table and the mask; the weights; each layer's keys and values."""
    arguments = (
        Port.named("tokens", (batch, length), np.int64),
        Port.named("positions", (length,), np.int64),
        Port.named("rope_table", (config.max_positions, config.head_dim // 2), np.complex64),
        Port.named("mask", (1, 1, slots, slots)),
        *(Port.named(name, weight.shape) for name, weight in config.weights.items()),
        *cache_ports(config, batch, slots),
    )
    results = (Port.named("logits", (batch, length, config.vocab_size)),)
    return Signature(config=config, batch=batch, length=length, slots=slots, arguments=arguments, results=results)


def cache_ports(config: ModelSpec, batch: int, slots: int) -> list[Port]:
    shape = (batch, slots, config.kv_heads, config.head_dim)
    return [
        Port.named(f"layers.{layer}.{role}", shape)
        for layer in range(len(config.layers))
        for role in ("keys", "values")
    ]


PRESETS = {
    "llama2-7b": prefill_signature(
        plain_decoder(
            layers=32, hidden_size=4096, heads=32, kv_heads=32, head_dim=128, ffn_size=11008, vocab_size=32000
        ),
        batch=8,
        length=100,
        slots=1024,
    ),
}
