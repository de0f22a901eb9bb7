"""Works out the model that a module computes: its structure from the roles, and its constants by running it.

Nothing here is trusted. It only proposes the model that the module is then compared with.
"""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from hlo.diff.probes import uniform
from hlo.ir.graph import Value
from hlo.ir.passes.widen import wider
from hlo.verify.recognise.bench import Bench, results_of, shortest, softmax_input
from hlo.verify.recognise.bind import Binding, aimed
from hlo.verify.recognise.blocks import Block
from hlo.verify.recognise.positions import measure_rope, unreached_window, visible_window
from hlo.verify.recognise.sizes import weight_size
from hlo.verify.recognise.stages import Fingerprints
from model.spec import LayerSpec, ModelSpec, Routing, usual_score_scale

# For an epsilon that is an argument. A layer that has a usual value written into it must not pass by luck.
ODD_EPSILON = 3.7e-5
_SAMPLE = 1 << 18  # Elements that are enough to tell whether a mixture has changed.
_GELU_OF_ONE = 0.8412
_SMALL, _LARGE = 2.0**-16, 2.0**20


def measure_model(binding: Binding, *, thorough: bool) -> ModelSpec:
    """Unless `thorough`, only the constants in which one Llama differs from another are measured."""
    spec = replace(binding.sizes.config, norm_eps=ODD_EPSILON, layers=_structure(binding))
    if binding.signature.find("embedding_scale"):  # As Gemma's, which transformers keeps in a buffer.
        spec = replace(spec, embedding_scale=math.sqrt(spec.hidden_size))
    groups = binding.group(binding.stages, Fingerprints())
    precision = 2.0**-8 if binding.is_widened else 2e-7

    def bench(group: list, spec: ModelSpec) -> Bench:
        return Bench(aimed(binding, spec), group[0])

    if thorough:
        spec = replace(spec, norm_offset=_norm_offset(bench(groups[-1], spec)))
    votes = Counter[float]()
    for group in groups:
        if epsilon := _epsilon(bench(group, spec)):
            votes[shortest(epsilon, 2 * precision)] += len(group)
    spec = replace(spec, norm_eps=max(votes, key=votes.__getitem__, default=1e-5))

    layers, whole = list(spec.layers), dict[str, Any]()
    for group in groups:
        for index, block in enumerate(group[0].blocks):
            found = _measure_block(bench(group, spec), block, spec.layers[block.layer or 0], thorough)
            found = {key: _tidy(key, value, precision, spec) for key, value in found.items() if _is_valid(value)}
            if block.layer is None:
                whole |= found
            for layer in (stage.blocks[index].layer for stage in group if block.layer is not None):
                layers[layer or 0] = replace(layers[layer or 0], **found)
    return replace(spec, layers=tuple(layers), **whole)


def _structure(binding: Binding) -> tuple[LayerSpec, ...]:
    """All that the roles and the places of operations tell."""
    config, layers = binding.sizes.config, []
    ports = {(port.role, port.layer): port for port in binding.signature.arguments}
    norms = {(x.block.layer, x.part, bool(x.after)) for node, x in binding.places.items() if node.name == "reduce"}
    for index, block in enumerate(binding.blocks.of("feed-forward")):
        is_whole = (port := ports.get(("q_norm", index))) and port.type.size > config.head_dim
        experts = weight_size(block, "router") // config.hidden_size if block.is_routed else 0
        is_stack = experts and all(role.expert is None for role in block.products)
        layer = replace(
            config.layers[0],
            norm_before=(index, "norm", False) in norms,
            norm_after=(index, "norm", True) in norms,
            qk_norm=("whole" if is_whole else "head") if (index, "q/k norm", True) in norms else None,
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
    usual = {"score_scale": usual_score_scale(spec.head_dim), "embedding_scale": math.sqrt(spec.hidden_size)}.get(
        key, 1.0
    )
    return usual if math.isclose(value, usual, rel_tol=2 * precision) else shortest(value, 2e-7)


def _measure_block(bench: Bench, block: Block, layer: LayerSpec, thorough: bool) -> dict[str, Any]:
    """Fields of the layer's spec, or for the embedding and the head those of the model's."""
    found: dict[str, Any] = {}
    if block.kind == "attention":
        found = {"rope": measure_rope(bench, block), "window": unreached_window(bench, block)}
    if not thorough:
        return found
    output, is_last = bench.stage.output[0], block is bench.stage.blocks[-1]
    if block.kind == "embedding":
        first, *others = block["embedding"].nodes
        rows = (
            {node.result: 0 for node in others} | {first.result: 1}
            if len(bench.stage.output) == 1
            else results_of(block["embedding"], 1)
        )
        return {"embedding_scale": bench.peak(output, rows)} if is_last else {}
    if block.kind == "head":
        return dict(zip(("logit_scale", "logit_cap"), _scale_and_cap(bench, block, "head", output), strict=True))
    if block.kind == "feed-forward":
        found = {"routing": _routing(bench, block, layer.routing)} if layer.routing and is_last else {}
        ones = results_of(block["w_gate"], 1) | results_of(block["w_up"], 1)
        is_gelu = not layer.routing and math.isclose(
            bench.peak(bench.input_of(block["w_down"]), ones), _GELU_OF_ONE, rel_tol=0.01
        )
        return found | {"activation": "gelu_tanh" if is_gelu else "silu"}

    # Whatever RoPE does, a token's own q and k turn alike, and no two others meet at a larger score.
    size = 1 if not layer.qk_norm else _LARGE
    own = bench.peak(block["scores"].node.result, results_of(block["wq"], size) | results_of(block["wk"], size))
    before = own / bench.signature.config.head_dim / (found["rope"].scale ** 2 if found["rope"] else 1)
    after, cap = _scale_and_cap(bench, block, "scores", softmax_input(block))
    clip = bench.peak(bench.input_of(block["mix"], block["wv"]), results_of(block["wv"], _LARGE))
    found |= {"score_scale": before * after, "score_cap": cap, "qkv_clip": clip if clip < _LARGE / 1000 else None}
    found["window"] = visible_window(bench, block) or found["window"]
    if is_last:  # Only one device's product is set, since theirs are added up.
        result = results_of(block["wo"], 0) | {block["wo"].node.result: size if not layer.norm_after else _LARGE}
        found["residual_scale"] = bench.peak(output, result) / (1 if layer.norm_after else size)
    return found


def _scale_and_cap(bench: Bench, block: Block, role: str, output: Value) -> tuple[float, float | None]:
    small, large = (bench.peak(output, results_of(block[role], each)) for each in (_SMALL, _LARGE))
    return small / _SMALL, large if large / _LARGE < small / _SMALL / 2 else None


def _normed(bench: Bench) -> Value:
    """What the stage's first projection takes."""
    return bench.binding.flow.fed_operand(bench.stage.blocks[0].first)


def _norm_offset(bench: Bench) -> float:
    """With zeros for its weight, the final norm gives nothing, unless it adds one to them."""
    weights = [each for each in bench.stage.arguments if bench.binding.port(each).role == "final_norm"]
    if not weights or len(bench.stage.blocks) > 1:
        return 0.0
    return float(bench.peak(_normed(bench), dict.fromkeys(bench.stage.stream, 1) | {weights[0]: 0}) > 0.5)


def _epsilon(bench: Bench) -> float | None:
    """A row of c comes out of the norm as c / sqrt(c^2 + epsilon), however the norm is written."""
    if not bench.stage.stream:
        return None
    small, large = (bench.peak(_normed(bench), dict.fromkeys(bench.stage.stream, each)) for each in (_SMALL, _LARGE))
    # A wrong factor in the norm is a fault of its own, and must not pass for another epsilon.
    return _SMALL**2 * ((large / small) ** 2 - 1) if 0.1 < large < 10 and 0 < small < large else None


def _routing(bench: Bench, block: Block, routing: Routing) -> Routing:
    """Lowers the scores of the worst experts. While none of them is a chosen one, the mixture keeps its direction."""
    downs = [x for role, x in block.products.items() if role.name == "expert_down"]
    nodes = [node for role, product in block.products.items() if role.name != "router" for node in product.nodes]
    injected = {node.result: uniform(index, wider(node.result.type, np.float64), 1) for index, node in enumerate(nodes)}
    outputs = [bench.stage.output[0], bench.input_of(downs[0])]

    @cache
    def mixtures(kept: int) -> list[np.ndarray]:
        ranks = np.arange(routing.experts)
        scores = results_of(block["router"], -ranks / routing.experts - 5 * (ranks >= kept))
        return [each.ravel()[:: 1 + each.size // _SAMPLE] for each in bench.run(outputs, injected | scores)]

    def is_unchanged(kept: int, *, but_for_size: bool = True) -> bool:
        pairs = zip(mixtures(kept), mixtures(routing.experts), strict=True)
        return all(
            np.allclose(x * (np.abs(y).sum() / np.abs(x).sum() if but_for_size and x.any() else 1), y) for x, y in pairs
        )

    enough = 1  # Few are chosen, so the search starts from below.
    while enough < routing.experts and not is_unchanged(enough):
        enough *= 2
    chosen = bisect_left(range(routing.experts), True, enough // 2 + 1, min(enough, routing.experts), key=is_unchanged)
    return replace(routing, chosen=chosen, renormalise=is_unchanged(chosen, but_for_size=False))
