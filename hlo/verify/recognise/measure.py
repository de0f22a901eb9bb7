"""Works out the model that a module computes. Nothing here is trusted: it only proposes what to compare it with.

The structure comes from the roles, and norms and activations from the raised graph. A factor, a cap or a clip may be
spread over several operations that no raised node holds, so it is measured: by a known value before them, and the value
after them.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from hlo.compare.probes import uniform
from hlo.ir.graph import Value
from hlo.ir.passes.widen import wider
from hlo.verify.recognise.bind import Binding, with_model
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.harness import Harness, results_of, shortest_decimal, softmax_input
from hlo.verify.recognise.positions import measure_rope, unreached_window, visible_window
from hlo.verify.recognise.raised import read_activation, read_norm
from hlo.verify.recognise.sizes import weight_size
from hlo.verify.recognise.stages import Fingerprints, Stage
from hloserve.model.spec import LayerSpec, ModelSpec, Rope, Routing, usual_score_scale

# For an epsilon that is an argument. A layer that has a usual value written into it must not pass by luck.
ODD_EPSILON = 3.7e-5
_SAMPLE = 1 << 18  # Elements that are enough to tell whether a mixture has changed.
_SMALL, _LARGE = 2.0**-16, 2.0**20  # Values to inject: far below any cap or root of epsilon, and far above.

Fields = dict[str, Any]  # Measured values, by the name of their field in a LayerSpec or a ModelSpec.


class _ScaleAndCap(NamedTuple):
    scale: float
    cap: float | None


def measure_model(binding: Binding, *, thorough: bool) -> ModelSpec:
    """The model that the module seems to be. Unless `thorough`, only what varies between Llamas is measured."""
    spec = replace(binding.sizes.config, norm_eps=ODD_EPSILON, layers=_structure(binding))
    if binding.signature.find("embedding_scale"):  # As Gemma's, which transformers keeps in a buffer.
        spec = replace(spec, embedding_scale=math.sqrt(spec.hidden_size))
    groups = binding.group(binding.stages, Fingerprints())
    precision = 2.0**-8 if binding.is_widened else 2e-7

    def harness(group: list[Stage], spec: ModelSpec) -> Harness:
        return Harness(with_model(binding, spec), group[0])

    # The norms come first, since every other measurement passes through them.
    votes, with_scalars = Counter[float](), with_model(binding, spec)
    for stage, *others in (group for group in groups if group[0].stream):
        norm = read_norm(with_scalars, stage)
        if norm.epsilon and norm.epsilon > 0:
            votes[shortest_decimal(norm.epsilon, 2 * precision)] += 1 + len(others)
        if thorough and stage.name == "head":
            spec = replace(spec, norm_offset=norm.offset)
    spec = replace(spec, norm_eps=votes.most_common(1)[0][0] if votes else 1e-5)

    layers = list(spec.layers)
    model_fields: Fields = {}
    for group in groups:
        for index, block in enumerate(group[0].blocks):
            found = _measure_block(harness(group, spec), block, spec.layers[block.layer or 0], thorough)
            found = {key: _tidy(key, value, precision, spec) for key, value in found.items() if _is_valid(value)}
            if block.layer is None:
                model_fields |= found
                continue
            for stage in group:
                layer = stage.blocks[index].layer or 0
                layers[layer] = replace(layers[layer], **found)
    return replace(spec, layers=tuple(layers), **model_fields)


def _structure(binding: Binding) -> tuple[LayerSpec, ...]:
    """Each layer's spec, as far as it can be told without running anything: its norms, biases and experts."""
    config, layers = binding.sizes.config, []
    ports = {(port.role, port.layer): port for port in binding.signature.arguments}
    sums = [place for node, place in binding.places.items() if node.name == "reduce"]  # Every norm has one.
    for index, block in enumerate(binding.blocks.of("feed-forward")):
        norms = [place for place in sums if place.block.layer == index and place.part == "norm"]
        qk_norm: Literal["head", "whole"] | None = None
        if any(place.block.layer == index and place.part == "q/k norm" for place in sums):
            weight = ports.get(("q_norm", index))
            qk_norm = "whole" if weight and weight.type.size > config.head_dim else "head"
        experts = weight_size(block, "router") // config.hidden_size if block.is_routed else 0
        is_stack = experts and all(role.expert is None for role in block.products)
        layer = replace(
            config.layers[0],
            norm_before=any(not place.after for place in norms),
            norm_after=any(place.after for place in norms),
            qk_norm=qk_norm,
            qkv_bias=sum((role, index) in ports for role in ("bq", "bk", "bv")) > 1,
            output_bias=("bo", index) in ports,
            ffn_bias=("b_up", index) in ports and not experts,
            ffn_size=max(1, weight_size(block, "w_gate") // config.hidden_size // (experts if is_stack else 1)),
            routing=Routing(experts=experts, chosen=1) if experts else None,
        )
        layers.append(layer)
    return tuple(layers)


def _is_valid(value: object) -> bool:
    return not isinstance(value, float) or 0 < value < math.inf


def _tidy(key: str, value: Any, precision: float, spec: ModelSpec) -> Any:
    """A constant as its author would have written it. The usual ones are known even after rounding to 16 bits."""
    if not isinstance(value, float):
        return value
    usual_values = {"score_scale": usual_score_scale(spec.head_dim), "embedding_scale": math.sqrt(spec.hidden_size)}
    usual = usual_values.get(key, 1.0)
    return usual if math.isclose(value, usual, rel_tol=2 * precision) else shortest_decimal(value, 2e-7)


def _measure_block(harness: Harness, block: Block, layer: LayerSpec, thorough: bool) -> Fields:
    """The fields of its layer's spec that a block determines, or for the embedding and the head those of the model."""
    if block.kind == "attention":
        # At position 1 an angle is its frequency. Further on, a fault in the positions would pass for a scaled RoPE.
        early = replace(harness.binding.signature, starts=harness.binding.signature.starts[:2])
        rope = measure_rope(Harness(replace(harness.binding, signature=early), harness.stage), block)
        window = unreached_window(harness, block)
        if not thorough:
            return {"rope": rope, "window": window}
        found = _measure_attention(harness, block, layer, rope)
        return found | {"rope": rope, "window": visible_window(harness, block) or window}
    if not thorough:
        return {}
    if block.kind == "embedding":
        return _measure_embedding(harness, block)
    if block.kind == "feed-forward":
        return _measure_feed_forward(harness, block, layer)
    logits = _scale_and_cap(harness, block, "head", harness.stage.output[0])
    return {"logit_scale": logits.scale, "logit_cap": logits.cap}


def _ends_stage(harness: Harness, block: Block) -> bool:
    """Whether the stage's output is this block's, so that what the block adds to the stream can be read there."""
    return block is harness.stage.blocks[-1]


def _measure_embedding(harness: Harness, block: Block) -> Fields:
    if not _ends_stage(harness, block):
        return {}
    lookup, output = block["embedding"], harness.stage.output
    rows = results_of(lookup, 1)
    if len(output) == 1:  # The devices' lookups are added up, so only one of them is set.
        rows = results_of(lookup, 0) | {lookup.node.result: 1}
    return {"embedding_scale": harness.peak(output[0], rows)}


def _measure_feed_forward(harness: Harness, block: Block, layer: LayerSpec) -> Fields:
    if layer.routing:
        routing = _routing(harness, block, layer.routing) if _ends_stage(harness, block) else layer.routing
        return {"routing": routing, "activation": "silu"}
    return {"activation": read_activation(harness.binding, block)}


def _measure_attention(harness: Harness, block: Block, layer: LayerSpec, rope: Rope | None) -> Fields:
    """The scale and the cap of the scores, the clip on q, k and v, and the residual multiplier."""
    # With q and k all ones, the largest score is that of a token with itself, which RoPE's rotation does not change.
    # A norm on q and k makes ones of any value far above its epsilon.
    size = _LARGE if layer.qk_norm else 1
    queries_and_keys = results_of(block["wq"], size) | results_of(block["wk"], size)
    own_score = harness.peak(block["scores"].node.result, queries_and_keys)
    scale_before = own_score / harness.signature.config.head_dim / (rope.scale**2 if rope else 1)
    after = _scale_and_cap(harness, block, "scores", softmax_input(block))

    clip = harness.peak(harness.input_of(block["mix"], block["wv"]), results_of(block["wv"], _LARGE))
    found: Fields = {
        "score_scale": scale_before * after.scale,
        "score_cap": after.cap,
        "qkv_clip": clip if clip < _LARGE / 1000 else None,
    }
    if _ends_stage(harness, block):
        # The devices' products are added up, so only one of them is set.
        injected = results_of(block["wo"], 0) | {block["wo"].node.result: _LARGE if layer.norm_after else size}
        added = harness.peak(harness.stage.output[0], injected)
        found["residual_scale"] = added if layer.norm_after else added / size
    return found


def _scale_and_cap(harness: Harness, block: Block, role: str, output: Value) -> _ScaleAndCap:
    """What lies between a product and `output`. A small value shows the factor, and a large one stops at the cap."""
    small, large = (harness.peak(output, results_of(block[role], each)) for each in (_SMALL, _LARGE))
    scale = small / _SMALL
    is_capped = large / _LARGE < scale / 2
    return _ScaleAndCap(scale, large if is_capped else None)


def _routing(harness: Harness, block: Block, routing: Routing) -> Routing:
    """How many experts a token goes through, and whether their weights are renormalised.

    The router's scores are injected, with all but the best few lowered further. As long as no chosen expert is among
    those lowered, the mixture changes only by a factor, and with renormalised weights not at all.
    """
    down = next(product for role, product in block.products.items() if role.name == "expert_down")
    nodes = [node for role, product in block.products.items() if role.name != "router" for node in product.nodes]
    injected = {node.result: uniform(index, wider(node.result.type, np.float64), 1) for index, node in enumerate(nodes)}
    outputs = [harness.stage.output[0], harness.input_of(down)]  # The weights may be applied after `down` or before.

    @cache
    def mixtures(kept: int) -> list[np.ndarray]:
        ranks = np.arange(routing.experts)
        scores = results_of(block["router"], -ranks / routing.experts - 5 * (ranks >= kept))
        return [each.ravel()[:: 1 + each.size // _SAMPLE] for each in harness.run(outputs, injected | scores)]

    def is_proportional(kept: int) -> bool:
        for lowered, original in zip(mixtures(kept), mixtures(routing.experts), strict=True):
            factor = np.abs(original).sum() / np.abs(lowered).sum() if lowered.any() else 1
            if not np.allclose(lowered * factor, original):
                return False
        return True

    upper = 1  # Few are chosen, so the search doubles from below before it bisects.
    while upper < routing.experts and not is_proportional(upper):
        upper *= 2
    counts = range(routing.experts)
    chosen = bisect_left(counts, True, lo=upper // 2 + 1, hi=min(upper, routing.experts), key=is_proportional)
    is_unchanged = all(map(np.allclose, mixtures(chosen), mixtures(routing.experts)))
    return replace(routing, chosen=chosen, renormalise=is_unchanged)
