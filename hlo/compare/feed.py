"""Gives the arguments of a graph their values in a trial."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hlo.compare.domain import Domain, domain_of
from hlo.compare.joint import JointGraph
from hlo.compare.pairing import some_of
from hlo.compare.probes import Probe, Trial
from hlo.compare.side import Source
from hlo.ir.graph import Value


class Feed:
    """Supplies the values of arguments. Random ones are drawn again from a seed each time, so none need be kept."""

    def __init__(self, joint: JointGraph) -> None:
        self._probes: dict[Source, tuple[int, Probe]] = {}
        self.domains: dict[Source, Domain] = {}  # Of the integers that are taken to hold only some of their type's.
        self.extend(joint)

    def extend(self, joint: JointGraph) -> None:
        """Gives a seed and a probe to each of the graph's sources that has none yet."""
        for argument, source in joint.sources.items():
            if source not in self._probes and not source.is_own:
                probe = Probe(joint.graph, argument, is_activation=source.is_activation, domain=source.domain)
                self._probes[source] = len(self._probes), probe
                if source.type.is_integer:  # Two modules may take it in two types, and it is then two arguments.
                    arguments = [each for each, own in joint.sources.items() if own is source]
                    domain = source.domain or domain_of(joint.graph, arguments)
                    self.domains |= {source: domain} if domain else {}

    def is_weight(self, source: Source) -> bool:
        return source.is_own or self._probes[source][1].is_weight

    def assumptions(self) -> list[str]:
        """Sentences for the report, about the inputs that are taken to hold only a part of their type's range."""
        names = defaultdict(list)
        for source, domain in self.domains.items():
            if not source.is_activation:
                names[domain.name].append(source.name)
        return [f"{kind}: {some_of(each)}" for kind, each in names.items()]

    def values(self, source: Source, trial: Trial, dtype: np.dtype, *, redraw: bool = False) -> np.ndarray:
        """A source's values in one trial.

        With `redraw`, also an input that the user gave is drawn.
        """
        if source.read and (source.is_own or not redraw):
            return np.asarray(source.read(), dtype)
        seed, probe = self._probes[source]
        narrow = [each for each in source.dtypes or [source.type.dtype] if each.itemsize < 4]
        if (values := trial.chosen.get(source)) is None:
            is_any_float = source.type.is_float and not narrow  # They are drawn in float32 whatever their type.
            values = probe.draw(seed, trial, source.type._replace(dtype=dtype) if is_any_float else source.type)
        for each in narrow:
            values = values.astype(each, copy=False)
        return values.astype(dtype, copy=False)


@dataclass(frozen=True)
class Loader:
    """The callback with which an interpreter loads one graph's arguments in one trial."""

    feed: Feed
    sources: dict[Value, Source]
    trial: Trial
    redraw: bool = False

    def __call__(self, argument: Value) -> np.ndarray:
        return self.feed.values(self.sources[argument], self.trial, argument.type.dtype, redraw=self.redraw)
