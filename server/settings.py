"""All that `hloserve serve` is told."""

from dataclasses import dataclass, field

from server.engine.options import Cluster, Options


@dataclass(frozen=True, kw_only=True)
class Settings:
    sources: tuple[str, ...]
    options: Options = field(default_factory=Options)
    weights: str | None = None
    tokenizer: str | None = None
    execute_module: bool = False
    batch_axes: tuple[str, ...] = ()  # Each is AXIS, or NAME=AXIS.
    inputs: tuple[str, ...] = ()  # Each is FILE, or NAME=FILE.
    cluster: Cluster | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
