from collections.abc import Collection, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def with_progress(items: Collection[Item], action: str) -> Iterable[Item]:
    """Shows a bar, if standard error is a terminal."""
    console = Console(stderr=True)
    return track(items, action, console=console, disable=not console.is_terminal)
