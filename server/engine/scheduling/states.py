"""The slots that hold a model's recurrent states.

A KV cache can be cut back to any length, but a state cannot. So a step leaves the states after each token that the
text might go on from: its last, each draft token, and the end of a page, as a snapshot for the prefix cache.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hloserve.model.paging import PAGE
from server.engine.scheduling.pages import PageKeys, PagePool


def least_slots(max_batch: int, step_logits: int) -> int:
    """The most that are in use at once: for a sequence the snapshot that it reads, a new one and its newest states.

    Each draft token has one more.
    """
    return 3 * max_batch + (step_logits - max_batch)


@dataclass
class States:
    """One sequence's slots, by the length of the text whose states they hold or are about to."""

    slots: dict[int, int] = field(default_factory=dict)
    source: int | None = None  # The slot that its newest chunk starts from.
    output_snapshot: bytes | None = None  # The key of the newest past its prompt.

    def slots_from(self, start: int, end: int) -> list[int]:
        """The slot for each length from `start` to `end`. States that are not kept pass through the next that are."""
        slots = [self.slots[end]]
        for length in range(end - 1, start, -1):
            slots.append(self.slots.get(length, slots[-1]))
        # An empty text has no states, and its first token reads none.
        return [slots[-1] if self.source is None else self.source, *reversed(slots)]


class StatePool:
    """The slots of all sequences. There are at least `least_slots`, so taking one cannot fail."""

    def __init__(self, slots: int) -> None:
        self.pool = PagePool(slots)

    def has_snapshot(self, keys: PageKeys, pages: int) -> bool:
        return not pages or self.pool.find(keys(pages - 1)) is not None

    def share_prefix(self, keys: PageKeys, pages: int) -> States:
        """The states of a text whose first `pages` are skipped. It must have a snapshot there."""
        if not pages or (slot := self.pool.find(keys(pages - 1))) is None:
            return States()
        self.pool.share(slot)
        return States({pages * PAGE: slot})

    def extend(self, states: States, start: int, end: int, known: int) -> None:
        """Takes slots for a step from `start` to `end`. Tokens past the first `known` are guesses."""
        # A text that is sent again computes its last token anew, so a snapshot after that is of no use to it.
        snapshot = min(end, known - 1) // PAGE * PAGE
        kept = sorted({snapshot, *range(min(max(known, start + 1), end), end + 1)})
        states.source = states.slots.get(start)
        spent = [states.slots.pop(start)] if start % PAGE else []  # Only a snapshot is read again.
        for length in (each for each in kept if each > start):
            states.slots[length] = spent.pop() if spent else self.pool.take()

    def advance(self, states: States, keys: PageKeys, before: int, after: int, prompt_length: int) -> None:
        """Puts new snapshots in the prefix cache, and lets go of the states before `after`.

        Of an output's snapshots only the last stays, or a long one would push out all others.
        """
        for length in sorted(each for each in states.slots if before < each <= after and not each % PAGE):
            self.pool.remember(states.slots[length], key := keys(length // PAGE - 1))
            if length > prompt_length:
                if states.output_snapshot:
                    self.pool.forget(states.output_snapshot)
                states.output_snapshot = key
        self.release(states, [length for length in states.slots if length < after])

    def discard_guesses(self, states: States, computed: int) -> None:
        self.release(states, [length for length in states.slots if length > computed])

    def release(self, states: States, lengths: Iterable[int]) -> None:
        self.pool.release([states.slots.pop(length) for length in list(lengths)])
