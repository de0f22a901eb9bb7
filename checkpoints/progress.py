from collections.abc import Collection, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """Never hidden, since Ctrl-C ends a command without a chance to show it again."""
        return False


def with_progress(items: Collection[Item], action: str) -> Iterable[Item]:
    """Shows a bar, if standard error is a terminal."""
    console = _Console(stderr=True)
    return track(items, action, console=console, disable=not console.is_terminal)
