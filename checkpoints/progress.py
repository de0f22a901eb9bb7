"""The progress bar of a long read."""

import sys
from collections.abc import Collection, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def with_progress(items: Collection[Item], action: str) -> Iterable[Item]:
    """Shows a bar, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console  # A server's start would wait 70 ms for it.
    from rich.progress import track

    class ConsoleWithCursor(Console):
        def show_cursor(self, show: bool = True) -> bool:
            """Leaves the cursor visible, since Ctrl-C ends a command without a chance to show it again."""
            return False

    return track(items, action, console=ConsoleWithCursor(stderr=True))
