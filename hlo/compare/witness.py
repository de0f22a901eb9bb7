"""The input that shows a difference."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from hlo.compare.feed import Feed
from hlo.compare.probes import Trial
from hlo.compare.side import Source

LARGEST = 1 << 30  # Bytes. Past this the weights are left out, since `diff` draws such ones again.


class Witness:
    """The values of some sources in one trial. They are drawn only when they are asked for."""

    def __init__(self, feed: Feed, trial: Trial, sources: Iterable[Source]) -> None:
        self._feed, self._trial = feed, trial
        self._sources = [each for each in dict.fromkeys(sources) if each.is_input or each.is_activation]

    def arrays(self) -> dict[str, np.ndarray]:
        """By the names that `--inputs` takes. The result of a product that was not computed is named by its line."""
        sources, arrays, counts = self._sources, {}, Counter[str]()
        if sum(each.type.nbytes for each in sources) > LARGEST:
            sources = [each for each in sources if each in self._trial.chosen or not self._feed.is_weight(each)]
        for source in sources:
            name = f"{source.name}.{counts[source.name]}" if counts[source.name] else source.name
            arrays[name] = self._feed.values(source, self._trial, source.type.dtype)
            counts[source.name] += 1
        return arrays
