"""The pages of the sliding-window layers. A sequence holds only those that its next tokens can still see."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from hloserve.model.paging import PAGE, pages_behind, pages_for, window_span
from server.engine.scheduling.pages import PageKeys, PagePool


@dataclass
class Window:
    """One sequence's pages: those after the first `dropped` of its text."""

    dropped: int = 0
    pages: list[int] = field(default_factory=list)


class WindowPool:
    """The window layers' pool. Taking pages for a step cannot fail, since the scheduler first asks `can_hold`."""

    def __init__(self, size: int, pages: int, step_tokens: int) -> None:
        self.pool = PagePool(pages)
        self._size, self._span = size, window_span(size, step_tokens)

    def can_hold(self, lengths: Iterable[int]) -> bool:
        """Whether texts of these many pages could all have their windows at their widest."""
        return sum(min(length, self._span) for length in lengths) <= self.pool.total

    def usable_prefix(self, keys: PageKeys, pages: int) -> int:
        """The most of a text's first `pages` that can be skipped: the window before the next token must be cached."""
        usable = run = 0
        for end in range(1, pages + 1):
            run = 0 if self.pool.find(keys(end - 1)) is None else run + 1
            if run >= end - pages_behind(end * PAGE, self._size):
                usable = end
        return usable

    def share_prefix(self, keys: PageKeys, pages: int) -> Window:
        """The window of a text whose first `pages` are skipped. `usable_prefix` gives that count."""
        window = Window(pages_behind(pages * PAGE, self._size))
        for index in range(window.dropped, pages):
            page = self.pool.find(keys(index))
            assert page is not None
            self.pool.share(page)
            window.pages.append(page)
        return window

    def extend(self, window: Window, tokens: int) -> None:
        """Makes room for a text's first `tokens`."""
        while window.dropped + len(window.pages) < pages_for(tokens):
            window.pages.append(self.pool.take())

    def slide(self, window: Window, keys: PageKeys, before: int, after: int) -> None:
        """Moves the window as the cached tokens grow from `before` to `after`. Dropped pages remain findable."""
        for index in range(before // PAGE, after // PAGE):
            self.pool.remember(window.pages[index - window.dropped], keys(index))
        while window.dropped < pages_behind(after, self._size):
            self.pool.release([window.pages.pop(0)])
            window.dropped += 1
