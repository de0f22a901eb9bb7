"""Estimates decoding speed on a TPU v5e, from the bytes and operations of the real step. Nothing is timed.

The step is traced for the device's kernels, and each product and attention in it is taken to wait for whichever is
slowest: its memory traffic, its arithmetic, or expanding its weights. The bound has the data sheet's rates and nothing
else. The estimate assumes the shares of those rates, and the fixed costs, that are written below.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import typer
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from benchmarks.offline import abstract_step, plan_for
from hloserve.checkpoints.sources import open_checkpoint
from hloserve.model.paging import PAGE
from hloserve.model.spec import plain_decoder
from server.engine.plan import Plan

LLAMA3_8B = plain_decoder(
    layers=32,
    hidden_size=4096,
    heads=32,
    kv_heads=8,
    head_dim=128,
    ffn_size=14336,
    vocab_size=128256,
    max_positions=8192,
)
BANDWIDTH_SHARE, ARITHMETIC_SHARE = 0.85, 0.6


@dataclass(frozen=True)
class Device:
    name: str
    platform: str
    memory: int
    bandwidth: float  # Bytes a second.
    flops: float  # In bfloat16, dense.
    vector_rate: float  # Operations a second outside the matrix units, counting each lane.
    expansion: Mapping[str, float]  # The operations that a weight takes, by format.
    fixed_seconds: float  # For each product or attention: starting it, and the small operations around it.


DEVICES = [
    # Four vector units of 8 x 128 lanes at 1.5 GHz are assumed. The operations were counted in the kernel's source.
    Device("TPU v5e", "tpu", 16 * 10**9, 820e9, 197e12, 4 * 8 * 128 * 1.5e9, {"q4_0": 5, "q8_0": 9.5}, 2e-6),
]


class Cost(NamedTuple):
    """Of one product or attention."""

    bytes: float
    flops: float
    expanded_weights: float = 0


def step_costs(plan: Plan, streams: int, context: int) -> list[Cost]:
    """For a token of each stream, in a step without padding."""
    shape = plan.kernels.step_shapes(plan.limits)[0]._replace(tokens=streams)
    function, arguments = abstract_step(plan, shape)
    layers, costs = iter(plan.spec.attentions), []
    # What attention reads depends on data, so it is the one cost that does not come from shapes.
    for equation in _equations(function.trace(*arguments).jaxpr.jaxpr):
        kernel = equation.params["name"] if equation.primitive.name == "pallas_call" else ""
        if "paged_attention" in kernel:
            layer = next(layers)
            cached = streams * min(context, layer.window or context)
            cache_bytes = cached * plan.kernels.page_bytes(layer, plan.cache_dtype) / PAGE
            costs.append(Cost(cache_bytes, flops=4 * cached * layer.heads * layer.head_dim))
        elif kernel.endswith("_product") or equation.primitive.name == "dot_general":
            costs.append(_product_cost(equation, is_quantised=bool(kernel)))
    return costs


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def _product_cost(equation: JaxprEqn, *, is_quantised: bool) -> Cost:
    arrays: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
    tokens, columns = next(array.shape for array in arrays if array.ndim == 2)  # The input comes first.
    weights = columns * arrays[-1].shape[-1]
    moved = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return Cost(moved, flops=2 * tokens * weights, expanded_weights=weights if is_quantised else 0)


def bound_seconds(device: Device, costs: list[Cost]) -> float:
    return sum(max(cost.bytes / device.bandwidth, cost.flops / device.flops) for cost in costs)


def estimated_seconds(device: Device, costs: list[Cost], format: str) -> float:
    def seconds(cost: Cost) -> float:
        memory = cost.bytes / device.bandwidth / BANDWIDTH_SHARE
        arithmetic = cost.flops / device.flops / ARITHMETIC_SHARE
        expansion = cost.expanded_weights * device.expansion.get(format, 0) / device.vector_rate / ARITHMETIC_SHARE
        return max(memory, arithmetic, expansion) + device.fixed_seconds

    return sum(map(seconds, costs))


def main(
    source: Annotated[
        Path | None, typer.Argument(help="A folder with a dense model's config.json.", show_default="Llama-3-8B")
    ] = None,
    streams: str = "1,64",
    context: Annotated[int, typer.Option(help="The tokens that each stream has in the cache.")] = 1024,
) -> None:
    jax.config.update("jax_platforms", "cpu")
    spec = open_checkpoint(source, needs_weights=False).spec if source else LLAMA3_8B
    if any(layer.routing for layer in spec.layers):
        raise typer.BadParameter("what a mixture of experts reads depends on its router, which is not modelled")
    print("| Device | Weights | Streams | GB a step | GFLOP a step | Bound, tokens/s | Estimate, tokens/s |")
    print("|---" * 7 + "|")
    for device in DEVICES:
        for format in ("bfloat16", "q8_0", "q4_0"):
            for count in map(int, streams.split(",")):
                plan = plan_for(spec, device.platform, format, device.memory, max_batch=count, max_context=context)
                if plan.shortfall:
                    continue
                costs = step_costs(plan, count, context)
                print(
                    f"| {device.name} | {format} | {count} | {sum(cost.bytes for cost in costs) / 1e9:.1f} "
                    f"| {sum(cost.flops for cost in costs) / 1e9:,.0f} "
                    f"| {_rounded(count / bound_seconds(device, costs))} "
                    f"| {_rounded(count / estimated_seconds(device, costs, format))} |"
                )


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}"


if __name__ == "__main__":
    typer.run(main)
