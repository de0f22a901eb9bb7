"""Why a graph has no incremental step."""

from collections.abc import Iterator
from contextlib import contextmanager

from hlo.ir.graph import Node
from hlo.ir.xla import first_line
from hloserve.model.errors import InputError
from hloserve.model.machine import out_of_memory


class NotIncrementalError(InputError):
    """An operation stands in the way of computing a text one token at a time."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"line {node.line}: {reason}")


class NotCausalError(NotIncrementalError):
    """An operation lets a token depend on later ones, so the graph cannot generate at all."""


class DerivingFailedError(InputError):
    """A fault of hloserve or of the machine, which need not come again."""


@contextmanager
def failure_as_obstacle() -> Iterator[None]:
    """Makes an InputError of a fault in deriving a step, since the module can still be run as it is."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise
        raise DerivingFailedError(f"hloserve fails on it ({type(error).__name__}: {first_line(error)})") from error
