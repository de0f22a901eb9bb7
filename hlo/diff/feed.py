"""Gives the arguments of a graph their values in a trial."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from hlo.diff.joint import JointGraph
from hlo.diff.pairing import some_of
from hlo.diff.probes import Probe, Trial
from hlo.diff.side import Source
from hlo.ir.graph import Value


class Feed:
    """Supplies the values of arguments. Random ones are drawn again from a seed each time, so none need be kept."""

    def __init__(self, joint: JointGraph) -> None:
        self._probes: dict[Source, tuple[int, Probe]] = {}
        self.extend(joint)

    def extend(self, joint: JointGraph) -> None:
        """Gives a seed and a probe to each of the graph's sources that has none yet."""
        for argument, source in joint.sources.items():
            if source not in self._probes and not source.is_own:
                probe = Probe(joint.graph, argument, is_activation=source.is_activation)
                self._probes[source] = len(self._probes), probe

    def assumptions(self) -> list[str]:
        """Sentences for the report, about arguments that are drawn from only a part of their type's range."""
        names = defaultdict(list)
        for source, (_, probe) in self._probes.items():
            if probe.assumption and not source.read and not source.is_activation:
                names[probe.assumption].append(source.name)
        return [f"drawn as {kind}: {some_of(each)}" for kind, each in names.items()]

    def values(self, source: Source, trial: Trial, dtype: np.dtype, *, redraw: bool = False) -> np.ndarray:
        """A source's values in one trial.

        With `redraw`, also an input that the user gave is drawn.
        """
        if source.read and (source.is_own or not redraw):
            return np.asarray(source.read(), dtype)
        seed, probe = self._probes[source]
        narrow = [each for each in source.dtypes or [source.type.dtype] if each.itemsize < 4]
        if source.type.is_float and not narrow:  # They are drawn in float32 whatever their type.
            return probe.draw(seed, trial, source.type._replace(dtype=dtype))
        values = probe.draw(seed, trial, source.type)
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
