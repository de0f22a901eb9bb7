"""The arguments of a lowered graph: those of the original that it still reads, and arrays that are computed at load."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hlo.ir.builder import Builder
from hlo.ir.graph import Value
from hlo.ir.tensors import TensorType

Parts = Mapping[str, Any]  # The arrays that one resident value is held as, by name.
Hold = Callable[[str, Callable[[], Parts]], Parts]  # Gives the parts that have a key, and makes them if they are new.


class Held(NamedTuple):
    """An array that was computed at load."""

    key: str
    part: str


class Arguments:
    """Adds each argument to the lowered graph when it is first asked for."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._values: dict[int | Held, Value] = {}

    def get(self, name: int | Held, type: TensorType) -> Value:
        """`name` is the index of one of the original's arguments, or a held array."""
        if name not in self._values:
            self._values[name] = self._builder.argument(type)
        return self._values[name]

    @property
    def names(self) -> list[int | Held]:
        """In the order in which the lowered graph takes them."""
        return list(self._values)
