"""Decides which tokens each step computes. It counts tokens and pages, and touches no array."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from hloserve.model.paging import PAGE, Limits, pages_for
from server.engine.scheduling.pages import PagePool, page_key
from server.engine.scheduling.states import StatePool, States
from server.engine.scheduling.windows import Window, WindowPool

_DECODES_FOR_A_DRAFT_TOKEN = 4


@dataclass(eq=False)
class Sequence:
    """A request as the scheduler sees it: its tokens, and the pages that hold their keys and values."""

    tokens: list[int]  # The prompt, then the output so far.
    computed: int = 0  # How many of them are in the cache.
    reused: int | None = None  # How many of the prompt's were there already, once it has been admitted.
    preemptions: int = 0
    adapter: int = 0  # As in `Selection.chosen`. Its keys and values are its own, so no other shares its pages.
    cache_scope: bytes = b""  # As in `Request`.
    needs_all_logits: bool = False  # While its prompt is being scored.
    pages: list[int] = field(default_factory=list)
    window: Window = field(default_factory=Window)  # Its pages in the sliding-window layers, if those have their own.
    states: States = field(default_factory=States)  # Its recurrent states, if the model has any.
    is_long: bool = False  # Whether its cache is computed with LongRoPE's long factors.
    keys: list[bytes] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # Guesses at the next tokens, for one step to check.
    is_chosen_on_device: bool = False
    max_length: float = math.inf
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, page: int) -> bytes:
        for index in range(len(self.keys), page + 1):
            parent = self.keys[-1] if index else f"{self.adapter} {self.is_long} ".encode() + self.cache_scope
            self.keys.append(page_key(parent, self.tokens[index * PAGE : (index + 1) * PAGE]))
        return self.keys[page]


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]  # ~row stands for what the step before chooses in that row.
    logits: int  # How many of the last tokens need their logits.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Scheduler:
    """Continuous batching over a paged KV cache.

    Any one sequence fits in the pool, and the oldest is never preempted, so it always makes progress.
    """

    def __init__(
        self,
        pages: int,
        max_batch: int,
        step_tokens: int,
        step_logits: int,
        windows: WindowPool | None = None,
        long_after: int | None = None,
        states: StatePool | None = None,
        mixed_step_tokens: int | None = None,
    ) -> None:
        self.pool, self.windows, self.states = PagePool(pages), windows, states
        self._long_after = long_after or math.inf
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._max_batch, self._step_tokens, self._step_logits = max_batch, step_tokens, step_logits
        self._mixed_step_tokens = mixed_step_tokens or step_tokens

    @classmethod
    def within(cls, limits: Limits) -> Self:
        windows = WindowPool(limits.window, limits.window_pages, limits.step_tokens) if limits.window else None
        states = StatePool(limits.state_slots) if limits.state_slots else None
        sizes = limits.pages, limits.max_batch, limits.step_tokens, limits.step_logits
        return cls(*sizes, windows, limits.long_after, states, limits.mixed_step_tokens)

    @property
    def may_admit(self) -> bool:
        """Whether a waiting sequence has a place in the batch. It may still lack the pages."""
        return bool(self.waiting) and len(self.running) < self._max_batch

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. Whatever it held in another scheduler's cache is forgotten."""
        sequence.pages, sequence.window, sequence.states, sequence.computed = [], Window(), States(), 0
        self._switch_if_long(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """Decodes first, then chunks of prompts up to the step's budget."""
        for sequence in self.running:
            self._switch_if_long(sequence)
            if self.states:
                self.states.discard_guesses(sequence.states, sequence.computed)
        self._reserve_pages()
        chunks = []
        spare_logits = self._step_logits - self._max_batch
        for sequence in self.running:
            if sequence.uncomputed == 1:
                draft = self._fit_draft(sequence, sequence.draft[:spare_logits])
                spare_logits -= len(draft)
                chunks.append(Chunk(sequence, sequence.computed, [sequence.tokens[-1], *draft], 1 + len(draft)))
        chunks.sort(key=lambda chunk: chunk.sequence.adapter)  # The kernels read an adapter once for adjacent tokens.
        step_tokens = self._mixed_step_tokens if chunks else self._step_tokens
        budget = step_tokens - sum(len(chunk.tokens) for chunk in chunks)
        rows = self._step_logits - sum(chunk.logits for chunk in chunks)
        prefilling = [sequence for sequence in self.running if sequence.uncomputed > 1]
        oldest = prefilling[0] if prefilling else None
        if oldest:
            prefilling = sorted(prefilling + self._admit_shorter(oldest), key=lambda sequence: sequence.uncomputed)
        while budget and rows and (next_up := prefilling.pop(0) if prefilling else self._admit_first(chunks)):
            start = next_up.computed
            # Short prompts overtake a long one, but leave it a share so that it cannot starve.
            share = budget - step_tokens // 4 if oldest in prefilling else budget
            if share <= 0:
                continue
            if next_up.needs_all_logits:
                tokens = next_up.tokens[start : start + min(share, rows)]
                logits = len(tokens)
            else:
                tokens = next_up.tokens[start : start + share]
                logits = 1 if start + len(tokens) == len(next_up.tokens) else 0
            chunks.append(Chunk(next_up, start, tokens, logits))
            budget, rows = budget - len(tokens), rows - logits
        return self._with_room(chunks)

    def follow(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """The step after one that is still running, if all it would do is decode the tokens that this one chooses."""
        if self.may_admit:
            return []
        # Drafts need the newest token on the host. Waiting for it pays if they are many beside the batch.
        if _DECODES_FOR_A_DRAFT_TOKEN * sum(len(each.draft) for each in self.running) >= len(self.running):
            return []
        following, rows, left = [], 0, set(self.running)
        for chunk in chunks:
            sequence, rows = chunk.sequence, rows + chunk.logits
            if sequence in left and sequence.is_chosen_on_device and chunk.logits and chunk.end == len(sequence.tokens):
                left.remove(sequence)
                if chunk.end == self._long_after:  # Its next step starts again from the first token.
                    return []
                if chunk.end + 1 < sequence.max_length:
                    following.append(Chunk(sequence, chunk.end, [~(rows - 1)], 1))
        growing = [each.sequence for each in following if len(each.sequence.pages) < pages_for(each.end)]
        if left or not self._can_grow(growing):
            return []
        for sequence in growing:
            sequence.pages.append(self.pool.take())
        return self._with_room(following)

    def schedule_guess(self, sequence: Sequence, guesses: list[int]) -> Chunk | None:
        """The chunk that computes the last of a draft model's guesses, if there is room for it."""
        if self._fit_draft(sequence, guesses) != guesses:
            return None
        (chunk,) = self._with_room([Chunk(sequence, len(sequence.tokens) + len(guesses) - 1, guesses[-1:], 1)])
        return chunk

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records that `count` more of the sequence's tokens are in the cache."""
        before, sequence.computed = sequence.computed, sequence.computed + count
        for page in range(before // PAGE, sequence.computed // PAGE):
            self.pool.remember(sequence.pages[page], sequence.key(page))
        if self.windows:
            self.windows.slide(sequence.window, sequence.key, before, sequence.computed)
        if self.states:
            self.states.advance(sequence.states, sequence.key, before, sequence.computed, sequence.prompt_length)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        if self.windows:
            self.windows.pool.release(sequence.window.pages)
        if self.states:
            self.states.release(sequence.states, sequence.states.slots)
        sequence.pages, sequence.window, sequence.computed = [], Window(), 0

    def _switch_if_long(self, sequence: Sequence) -> None:
        """Restarts a sequence that has passed the length where LongRoPE changes the rotations of all its tokens."""
        if len(sequence.tokens) > self._long_after and not sequence.is_long:
            self._release(sequence)
            sequence.is_long, sequence.keys = True, []

    def _with_room(self, chunks: list[Chunk]) -> list[Chunk]:
        """Gives the chunks their pages in the window layers, and their slots for states."""
        for chunk in chunks:
            if self.windows:
                self.windows.extend(chunk.sequence.window, chunk.end)
            if self.states:
                self.states.extend(chunk.sequence.states, chunk.start, chunk.end, len(chunk.sequence.tokens))
        return chunks

    def _can_grow(self, growing: list[Sequence]) -> bool:
        """Whether each of these running sequences can have one more page."""
        lengths = (len(sequence.pages) + int(sequence in growing) for sequence in self.running)
        return len(growing) <= self.pool.free and (not self.windows or self.windows.can_hold(lengths))

    def _reserve_pages(self) -> None:
        """Gives every running sequence room for its newest token. The youngest make way, and are recomputed later."""
        for sequence in self.running:
            while len(sequence.pages) * PAGE < len(sequence.tokens):
                if self._can_grow([sequence]):
                    sequence.pages.append(self.pool.take())
                    continue
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                youngest.preemptions += 1
                if youngest is sequence:
                    return

    def _fit_draft(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """Takes pages for as much of the draft as there is room for, and returns that much."""
        if not sequence.is_long and self._long_after < math.inf:
            draft = draft[: int(self._long_after) - len(sequence.tokens)]
        while len(sequence.pages) * PAGE < len(sequence.tokens) + len(draft) and self._can_grow([sequence]):
            sequence.pages.append(self.pool.take())
        return draft[: len(sequence.pages) * PAGE - len(sequence.tokens)]

    def _admit_first(self, chunks: list[Chunk]) -> Sequence | None:
        first = self.waiting[0] if self.waiting else None
        return first if first and not self._would_repeat(first, chunks) and self._admit(first) else None

    def _would_repeat(self, sequence: Sequence, chunks: list[Chunk]) -> bool:
        """Whether these chunks compute the first page that the sequence lacks. After them it is in the cache."""
        page = len(self._cached_prefix(sequence))
        end = (page + 1) * PAGE
        if sequence.needs_all_logits or end >= len(sequence.tokens):
            return False
        filling = (each.sequence for each in chunks if each.start < end <= min(each.end, len(each.sequence.tokens)))
        return any(each.key(page) == sequence.key(page) for each in filling)

    def _admit_shorter(self, long: Sequence) -> list[Sequence]:
        """Admits the prompts that are much shorter than `long`. A copy of it waits, and then finds it in the cache."""
        limit = long.uncomputed - self._mixed_step_tokens
        return [
            sequence
            for sequence in list(self.waiting if limit > 0 else ())
            if len(self.running) < self._max_batch
            and len(sequence.tokens) - len(self._cached_prefix(sequence)) * PAGE < limit
            and self._admit(sequence)
        ]

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) == self._max_batch:
            return False
        shared = [] if sequence.needs_all_logits else self._cached_prefix(sequence)
        needed = pages_for(len(sequence.tokens)) - len(shared)
        # A spare page for each running sequence, or the newcomer would be the next to be preempted.
        if needed + self.pool.count_unused(shared) + len(self.running) > self.pool.free:
            return False
        if self.windows:
            if not self.windows.can_hold([len(shared) + needed, *(len(each.pages) + 1 for each in self.running)]):
                return False
            sequence.window = self.windows.share_prefix(sequence.key, len(shared))
        if self.states:
            sequence.states = self.states.share_prefix(sequence.key, len(shared))
        for page in shared:
            self.pool.share(page)
        sequence.pages = shared + [self.pool.take() for _ in range(needed)]
        sequence.computed = len(shared) * PAGE
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The cached pages that the sequence starts with. They never hold its last token, whose logits are needed."""
        pages: list[int] = []
        while len(pages) < (len(sequence.tokens) - 1) // PAGE:
            if (page := self.pool.find(sequence.key(len(pages)))) is None:
                break
            pages.append(page)
        while True:
            if self.windows:
                del pages[self.windows.usable_prefix(sequence.key, len(pages)) :]
            if not self.states or self.states.has_snapshot(sequence.key, len(pages)):
                return pages
            while not self.states.has_snapshot(sequence.key, len(pages)):
                pages.pop()
