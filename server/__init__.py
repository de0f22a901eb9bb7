"""The engine and its HTTP server.

from server import Engine
engine = Engine("HuggingFaceTB/SmolLM2-135M-Instruct")
print(engine.generate("The capital of France is", max_new_tokens=20).text)
"""

from typing import TYPE_CHECKING

import hlo  # noqa: F401 (quiets XLA before anything imports it)

if TYPE_CHECKING:
    from server.engine.engine import Engine

__all__ = ["Engine"]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `hloserve --help` does not wait for JAX."""
    if name == "Engine":
        from server.engine.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
