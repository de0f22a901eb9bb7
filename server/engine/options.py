"""What an operator may choose about an engine. None leaves the choice to the memory plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from hlo.command import Dtype, Platform
from hloserve.model.errors import InputError

Quant = Literal["q8_0", "q4_0"]
KvCache = Literal["q8_0"]

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BATCH = 16
INFER_TIMEOUT = 120  # Seconds that one run of a module may take.
_CHOICES = {
    "quant": get_args(Quant),
    "dtype": get_args(Dtype),
    "kv_cache": get_args(KvCache),
    "device": get_args(Platform),
}
_LIMITS = {
    "max_batch": (1, 1024),
    "max_context": (2, 2**24),
    "threads": (1, 256),
    "max_queue": (0, 2**20),
    "tensor_parallel": (1, 1024),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    quant: Quant | None = None
    dtype: Dtype | None = None
    kv_cache: KvCache | None = None
    max_batch: int | None = None
    max_context: int | None = None
    threads: int | None = None
    max_queue: int = 256
    speculate: bool = True
    model_defaults: bool = True  # Whether what a request leaves out comes from the model's generation_config.json.
    draft: str | Path | None = None  # The source of a smaller model that proposes tokens.
    device: Platform | None = None
    tensor_parallel: int = 1
    revision: str | None = None  # A branch, tag or commit of a model on the hub.
    lora: Mapping[str, str | Path] = field(default_factory=dict)  # PEFT adapters, by the name that requests give.

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.draft is not None and not isinstance(self.draft, str | Path):
            raise InputError(f"draft must be a model's path or hub id, not {self.draft!r}")
        if not isinstance(self.lora, Mapping) or not all(isinstance(name, str) and name for name in self.lora):
            raise InputError("lora must map each adapter's name to its folder or hub id")
        for name, (low, high) in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"{name} must be between {low} and {high}, not {value}")


@dataclass(frozen=True)
class Cluster:
    """The processes that share one model, and this one's place among them."""

    coordinator: str  # HOST:PORT of the first process.
    processes: int
    process_id: int

    def __post_init__(self) -> None:
        host, _, port = self.coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"--coordinator must be HOST:PORT, not {self.coordinator}")
        if not 0 <= self.process_id < self.processes:
            raise InputError(f"--process-id must be between 0 and {self.processes - 1}, not {self.process_id}")

    @property
    def host(self) -> str:
        return self.coordinator.rpartition(":")[0].strip("[]")
