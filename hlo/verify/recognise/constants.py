"""Measures the constants that a module holds in itself, by running the operations that use them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from hlo.ir.graph import Value, ancestors
from hlo.ir.slice import Slice
from hlo.verify import probes
from hlo.verify.recognise.bind import ODD_EPSILON, ODD_THETA, Binding
from hlo.verify.recognise.stages import Stage
from hlo.verify.signature import ROPE_ROLES
from model import rope
from model.spec import ModelSpec, Rope

_SMALL = (2.0**-13, 2.0**-23)  # Rows whose squares are below epsilon. The first serves all usual values.
_LARGE = 16.0
_LLAMA3_FACTORS = (8.0, 32.0)


def shortest(value: float, tolerance: float) -> float:
    """The decimal with the fewest digits within a relative tolerance."""
    rounded = (float(f"{value:.{digits}e}") for digits in range(17))
    return next(each for each in rounded if abs(each - value) <= tolerance * abs(value))


def measure_constants(binding: Binding, groups: list[list[Stage]]) -> ModelSpec:
    config = binding.signature.config
    votes: Counter[float] = Counter()
    if binding.signature.find("epsilon"):
        votes[ODD_EPSILON] = 1
    else:
        for group in groups:
            if epsilon := _epsilon(binding, group[0]):
                votes[epsilon] += len(group)
    if votes:
        config = replace(config, norm_eps=votes.most_common(1)[0][0])
    if binding.signature.find(*ROPE_ROLES):
        return config.with_layers(rope=Rope(dims=config.head_dim, theta=ODD_THETA))
    attention = [group for group in groups if group[0].blocks[0].kind == "attention"]
    if attention:
        return _rotary(binding, max(attention, key=len)[0], config)
    return config


def _run(
    binding: Binding, outputs: list[Value], stream: Mapping[Value, float], trial: probes.Trial
) -> list[np.ndarray]:
    """With a constant for the stream, and ones for the norm's weight."""
    stop = list(stream)
    used = {operand for node in ancestors(outputs, stop) for operand in node.operands}
    arguments = [value for value in binding.flow.graph.arguments if value in used]
    arrays = [np.full(value.type.shape, fill, value.type.dtype) for value, fill in stream.items()]
    for port in map(binding.port, arguments):
        is_norm = str(port.role).endswith("norm")
        arrays.append(np.ones(*port.type) if is_norm else probes.argument(binding.signature, port, trial, None))
    return Slice(stop + arguments, outputs)(arrays)


def _epsilon(binding: Binding, stage: Stage) -> float | None:
    """A row of c comes out of the norm as c / sqrt(c^2 + epsilon), however the norm is written."""
    if not stage.stream:
        return None
    normed = next(operand for operand in stage.blocks[0].first.operands if operand in binding.flow.sources)
    stream = stage.stream

    def output(row: float) -> float:
        return float(_run(binding, [normed], {stream: row}, probes.Trial(0))[0].flat[0])

    # A wrong factor in the norm is a fault of its own, and must not pass for another epsilon.
    gain = output(_LARGE)
    for small in _SMALL if 0.1 < gain < 10 else ():
        if 2 * small / _LARGE < (value := output(small) / gain) < 0.9:
            precision = max(1e-5, 3 * float(jnp.finfo(binding.sizes.precision).eps))
            return shortest(small**2 * (1 - value**2) / (value**2 - (small / _LARGE) ** 2), precision)
    return None


def _rotary(binding: Binding, stage: Stage, config: ModelSpec) -> ModelSpec:
    """At position 1 the sines are those of the frequencies, and the smallest of them gives the base."""
    signature, flow = binding.signature, binding.flow
    path = flow.paths[stage.blocks[0].products["wq"]][1:]
    factors = [
        each
        for node in path
        for each in node.operands
        if each in flow.leaves and each.node and not each.type.is_integer
    ]
    # Where they are computed, the sines have not yet been rounded to a narrow type.
    factors = [node.results[0] for node in ancestors(factors) if node.name == "sine"] or factors
    if not factors or config.head_dim == 2:
        return config
    trials = (probes.Trial(index) for index in range(1, 8 * signature.slots))
    trial = next((each for each in trials if 1 in probes.positions(signature, each)), probes.Trial(1))
    outputs = [np.asarray(each, np.complex64) for each in _run(binding, factors, {}, trial)]
    seen = np.unique(np.abs(np.concatenate([part.ravel() for each in outputs for part in (each.real, each.imag)])))
    seen = seen[(seen > 0) & (seen < 1)]
    precision = max(
        float(jnp.finfo(each.type.dtype).eps) for each in factors if jnp.issubdtype(each.type.dtype, jnp.inexact)
    )

    def misfit(candidate: Rope) -> float:
        sines = np.sin(rope.frequencies(candidate))
        return float(np.abs(seen[:, None] / sines - 1).min(axis=0).max())

    candidates = []
    for sine in seen[:32].tolist():
        for factor in (1.0, *_LLAMA3_FACTORS):
            theta = (math.asin(sine) * factor) ** (-config.head_dim / (config.head_dim - 2))
            plain = Rope(dims=config.head_dim, theta=shortest(theta, max(1e-5, 2 * precision)))
            stretch = rope.llama3_stretch(plain, factor, 1, 4, 8192) if factor > 1 else ()
            candidates.append(replace(plain, stretch=stretch))
    fitting = (each for each in candidates if misfit(each) <= max(1e-5, 2 * precision))
    return config.with_layers(rope=next(fitting, min(candidates, key=misfit, default=config.ropes[0])))
