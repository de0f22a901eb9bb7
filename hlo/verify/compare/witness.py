"""The input that shows a mismatch: one for the whole module where that can be made, and else one for the stage."""

from dataclasses import dataclass

import numpy as np

from hlo.compare.probes import TRIALS, Probe, Trial
from hlo.compare.witness import LARGEST, Witness
from hlo.formats.read import parse_module
from hlo.ir.error import relative_error
from hlo.ir.passes.widen import wider
from hlo.verify import flax_model
from hlo.verify.assumed import assumed_value
from hlo.verify.compare.constants import as_meant
from hlo.verify.compare.stages import StageComparison
from hlo.verify.layouts import module_weight
from hlo.verify.recognise.plain import straight_graph
from hlo.verify.recognise.stages import Stage
from hlo.verify.runner import Runner
from hlo.verify.signature import CACHE_ROLES

_VISIBLE = 1e-5  # An error in the module's results that the rounding of float32 constants does not explain.


@dataclass(frozen=True)
class StageWitness:
    """A trial in which a stage differs."""

    comparison: StageComparison
    trial: Trial

    @property
    def stage(self) -> Stage:
        return self.comparison.pair.stage

    def of_stage(self) -> dict[str, np.ndarray]:
        """By role. In a large stage a matrix is two factors, and there may be fewer rows than in the module."""
        return Witness(self.comparison.feed, self.trial, self.comparison.sides.sources).arrays()

    def of_module(self) -> list[np.ndarray] | None:
        """Each of the module's arguments, if its weights are all arguments and its results then differ too."""
        binding, plain = self.comparison.pair.binding, self.comparison.pair.binding.plain
        is_too_large = sum(each.type.nbytes for each in plain.flat.arguments) > LARGEST
        if plain.weights or is_too_large or self.comparison.sides is not self.comparison.whole:
            return None
        wholes = [np.zeros(*each.type) for each in plain.flat.arguments]
        for part, array in zip(plain.arguments, self._plain_arguments(), strict=True):
            wholes[part.whole][np.ix_(*part.indices(wholes[part.whole].shape)) if part.bands else ...] = array
        own = as_meant(plain.graph, binding.signature, is_widened=binding.is_widened)
        flax = straight_graph(parse_module(flax_model.lower(binding.signature), own.context))
        arrays = [part.of(wholes[part.whole]) for part in plain.arguments]
        actual, expected = (Runner(each, np.float64)(arrays) for each in (own, flax))
        errors = (relative_error(x, y, by_row=True) for x, y in zip(actual, expected, strict=True))
        return wholes if max(errors) > _VISIBLE else None

    def _plain_arguments(self) -> list[np.ndarray]:
        """The embedding gives the stage its stream, which the other blocks pass on unchanged: their weights are 0."""
        binding, drawn = self.comparison.pair.binding, self.of_stage()
        signature, config, arrays = binding.signature, binding.signature.config, []
        tokens = drawn.get("tokens", np.arange(signature.batch * signature.length) % config.vocab_size)
        for port, argument in zip(signature.arguments, binding.flow.graph.arguments, strict=True):
            array = np.zeros(port.type.shape, np.float32)
            if port.name in drawn and (port.is_weight or port.role in CACHE_ROLES):
                array = drawn[port.name]
            elif port.role == "tokens":
                array = tokens.reshape(array.shape)
            elif port.name == "embedding" and "stream" in drawn:
                table = np.zeros((config.vocab_size, config.hidden_size), np.float32)
                table[tokens.ravel()] = drawn["stream"].reshape(tokens.size, -1) / config.embedding_scale
                array = module_weight(signature, port, table)
            elif port.is_weight and port.layer is None:
                array = Probe(binding.flow.graph, argument).draw(port.name, TRIALS[0], wider(port.type, np.float32))
            elif not port.is_weight and port.role not in (None, *CACHE_ROLES):
                start = drawn.get("start", signature.starts[0])
                array = assumed_value(signature, port, start, drawn.get("choice", 0))
            arrays.append(array)
        return arrays
